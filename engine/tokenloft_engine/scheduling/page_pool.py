"""The KV cache's pages: who holds them, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is in use (it has references), cached (it has only a hash) or blank. The last two are free.

    A model with recurrent layers has a second pool, whose pages each hold one sequence's state.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.untouched = pages  # how many have never been allocated
        self._references = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that memory already touched is used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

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
            del self._page_of[self._hash_of.pop(page)]
        self._references[page] = 1
        return page

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._references[page] += 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offers a full, computed page to later sequences. It is never written again."""
        if page_hash not in self._page_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's tail is evicted before its head, which more prompts share
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_of:
                self._cached[page] = None
            else:
                self._blank.append(page)

    def free_after(self, released: Iterable[int], shared: Iterable[int]) -> int:
        """How many pages would be free after releasing some references and taking others."""
        change = Counter(shared)
        change.subtract(released)
        before = self._references
        return self.free + sum((before[page] + more == 0) - (before[page] == 0) for page, more in change.items())
