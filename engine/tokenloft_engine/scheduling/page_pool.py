"""The KV cache's pages: who holds them, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """A page is in use (it has references), cached (it has only a hash) or blank. The last two are free.

    Layers with a window have a pool of their own. So do recurrent layers, where a page holds one sequence's state.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.untouched = pages  # how many have never been allocated
        self.references = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that memory already touched is used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hashes_of: dict[int, tuple[bytes, ...]] = {}  # of the whole page, or of its first tokens, or both

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
            self.untouched = min(self.untouched, self.pages - 1 - page)
        else:
            page, _ = self._cached.popitem(last=False)
            for page_hash in self._hashes_of.pop(page):
                del self._page_of[page_hash]
        self.references[page] = 1
        return page

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self.references[page] += 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offers a page to later sequences. The positions that the hash covers are never written again."""
        if page_hash not in self._page_of:
            self._page_of[page_hash], self._hashes_of[page] = page, (*self._hashes_of.get(page, ()), page_hash)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a sequence's tail is evicted before its head, which more prompts share
            self.references[page] -= 1
            if self.references[page]:
                continue
            if page in self._hashes_of:
                self._cached[page] = None
            else:
                self._blank.append(page)


class Shortfall:
    """How many pages a sequence lacks in one pool, as the running sequences that would make way are counted off."""

    def __init__(self, pool: PagePool, fresh: int, shared: list[int]) -> None:
        """The sequence needs `fresh` pages of its own, and takes a reference to each of `shared`."""
        self._references, self._change = pool.references, Counter(shared)
        self.already_held = sum(map(bool, map(pool.references.__getitem__, shared)))  # by other sequences
        self.pages = fresh + len(shared) - self.already_held - pool.free

    def freed_by(self, pages: Iterable[int]) -> int:
        return sum(self._references[page] + self._change[page] == 1 for page in pages)

    def release(self, pages: Sequence[int]) -> None:
        self.pages -= self.freed_by(pages)
        self._change.subtract(pages)
