"""The pages of the layers that attend only to a window. A sequence gives back those that have left it.

They come from a pool of their own, under the same hashes as the other layers' pages. A page that is given back stays
cached until it is needed, and a cached prefix can be reused only where the whole window before its end is there.
"""

from array import array

from tokenloft_engine.scheduling.page_pool import PagePool
from tokenloft_engine.scheduling.sequence import Sequence


def pages_for_window(window: int, chunk: int, page_size: int) -> int:
    """The most that one sequence holds while `chunk` tokens are computed. Neither end need be on a page's edge."""
    return -(-window // page_size) + -(-chunk // page_size) + 1


class WindowPages:
    def __init__(self, pool: PagePool, window: int) -> None:
        """`window` is the widest of the layers' windows."""
        self.pool, self._behind = pool, max(1, pool.pages_for(window - 1))

    def first_needed(self, position: int) -> int:
        """The first page that is visible from the page of `position`. After page 0, that is always a full page."""
        return max(0, position // self.pool.page_size - self._behind)

    def reach(self, position: int) -> int:
        """The last position that needs no more pages behind it than a whole window from `first_needed(position)`."""
        return (self.first_needed(position) + self._behind + 1) * self.pool.page_size - 1

    def resumable(self, hashes: list[bytes]) -> list[bool]:
        """For each number of cached pages from 1 on, whether the window before their end is cached too."""
        run, answers = 0, []
        for count, page_hash in enumerate(hashes, 1):
            run = 0 if self.pool.find(page_hash) is None else run + 1
            answers.append(run >= min(count, self._behind))
        return answers

    def find(self, hashes: list[bytes]) -> list[int]:
        """The window before the end of a prefix that is resumable."""
        return [page for page in map(self.pool.find, hashes[-self._behind :]) if page is not None]

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.share(cached)
        sequence.window_pages, sequence.window_start = array("i", cached), self.first_needed(sequence.computed)

    def missing(self, sequence: Sequence, end: int) -> int:
        return self.pool.pages_for(end) - sequence.window_start - len(sequence.window_pages)

    def publish(self, sequence: Sequence, index: int, page_hash: bytes) -> None:
        self.pool.publish(sequence.window_pages[index - sequence.window_start], page_hash)

    def advance(self, sequence: Sequence) -> None:
        gone = self.first_needed(sequence.computed) - sequence.window_start
        self.pool.release(sequence.window_pages[:gone][::-1])  # so that the oldest is evicted first
        sequence.window_pages, sequence.window_start = sequence.window_pages[gone:], sequence.window_start + gone

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_pages)
        sequence.window_pages, sequence.window_start = array("i"), 0
