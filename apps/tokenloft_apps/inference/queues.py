"""Each project's open requests. The bounds are a project's own, so only the one that floods is refused."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.runtime import get_runtime

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

MAX_SEQUENCES = 65_536  # the prompts and choices of all of a project's open requests
_THREADS_A_PROJECT = 2

_threads = ThreadPoolExecutor(8, thread_name_prefix="tokenizer")
_queues: dict[str, "Queue"] = {}


class Queue:
    def __init__(self) -> None:
        self.requests = self._sequences = 0
        self._turns = asyncio.Semaphore(_THREADS_A_PROJECT)

    async def off_the_loop(self, work: Callable[[*Args], Result], *args: *Args) -> Result:
        """For tokenizing and compiling grammars. One project's slow work cannot take all the threads."""
        async with self._turns:
            running = asyncio.wrap_future(_threads.submit(work, *args))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                await asyncio.gather(running, return_exceptions=True)  # hanging up does not free the thread
                raise

    @contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        if self._sequences + sequences > MAX_SEQUENCES:
            raise _full(f"{MAX_SEQUENCES} prompts and choices")
        self._sequences += sequences
        try:
            yield
        finally:
            self._sequences -= sequences


@contextmanager
def place_in_queue(project_id: str) -> Iterator[Queue]:
    queue = _queues.setdefault(project_id, Queue())
    if queue.requests >= get_runtime().options.max_queued_requests:
        raise _full(f"{get_runtime().options.max_queued_requests} requests")
    queue.requests += 1
    try:
        yield queue
    finally:
        queue.requests -= 1
        if not queue.requests:
            del _queues[project_id]


def _full(limit: str) -> ApiError:
    message = f"This project's queue is full: it may have {limit} open at a time."
    return ApiError(503, message, code="queue_full", headers={"retry-after": "1"})
