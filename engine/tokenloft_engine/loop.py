"""Engines for asyncio: one thread owns them all, and hands results over once a step."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from tokenloft_engine.engine import POLL_SECONDS, Engine
from tokenloft_engine.errors import EngineStoppedError, RequestError
from tokenloft_engine.request import Delta, Request

logger = logging.getLogger(__name__)
_STOPPED = "The engine has stopped."


class Job:
    """Requests that were submitted together. Iterating gives lists of (index, delta) until all have finished."""

    def __init__(self, owner: "EngineLoop", engine: Engine, requests: Sequence[Request]) -> None:
        self._owner, self._engine = owner, engine
        self._ids = [request.id for request in requests]
        self._unfinished = {request_id: index for index, request_id in enumerate(self._ids)}
        self._pending: list[tuple[int, Delta]] = []
        self._arrived = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        while self._unfinished or self._pending:
            await self._arrived.wait()
            self._arrived.clear()
            deltas, self._pending = self._pending, []
            yield deltas

    def abort(self) -> None:
        """Iteration still ends in the usual way, so every token that was made is seen."""
        for request_id in list(self._unfinished):
            self._owner.call(partial(self._engine.abort, request_id))

    def extend(self, index: int, tokens: int) -> None:
        self._owner.call(partial(self._engine.extend, self._ids[index], tokens))

    def cap(self, index: int) -> None:
        self._owner.call(partial(self._engine.cap, self._ids[index]))

    def fail(self, index: int, message: str) -> None:
        self._owner.call(partial(self._engine.cap, self._ids[index], message))

    def deliver(self, delta: Delta) -> None:
        self._pending.append((self._unfinished[delta.request_id], delta))
        if delta.finish_reason:
            del self._unfinished[delta.request_id]
        self._arrived.set()


class EngineLoop:
    """Create it inside the event loop that will use it. Busy engines get equal shares of the thread's time."""

    def __init__(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._jobs: dict[str, Job] = {}  # by request id; touched only on the event loop
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._seconds_used: dict[Engine, float] = {}  # of the busy engines; touched only on the thread
        self.alive = True
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, engine: Engine, requests: Sequence[Request]) -> Job:
        if not self.alive:
            raise EngineStoppedError(_STOPPED)
        ids = {request.id for request in requests}
        if len(ids) < len(requests) or not ids.isdisjoint(self._jobs):
            raise RequestError("Running requests must have different ids.", "id")
        job = Job(self, engine, requests)
        self._jobs.update(dict.fromkeys(ids, job))
        self.call(partial(self._add, engine, requests))
        return job

    def call(self, command: Callable[[], None]) -> None:
        """Runs `command` on the engines' thread, between two steps."""
        self._inbox.put(command)

    async def stop(self) -> None:
        """Requests that are still running end with an error."""
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    def _add(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._seconds_used.setdefault(engine, min(self._seconds_used.values(), default=0.0))
        for request in requests:
            try:
                engine.add(request)
            except Exception as error:
                self._hand_over([Delta(request.id, finish_reason="error", error=str(error))])

    def _run(self) -> None:
        try:
            progressed = False
            while self._take_commands(0 if progressed else POLL_SECONDS if self._seconds_used else None):
                progressed = any(map(self._step, sorted(self._seconds_used, key=self._seconds_used.__getitem__)))
        except BaseException:
            logger.critical("The engine's thread has died", exc_info=True)
        finally:
            self.alive = False
            with contextlib.suppress(RuntimeError):  # the event loop has closed, so nobody is waiting
                self._event_loop.call_soon_threadsafe(self._fail_all)

    def _take_commands(self, timeout: float | None) -> bool:
        """Returns false when told to stop."""
        try:
            while command := self._inbox.get(timeout=timeout):
                command()
                timeout = 0
        except queue.Empty:
            return True
        return False

    def _step(self, engine: Engine) -> bool:
        started, computed = time.perf_counter(), engine.computed_tokens
        if deltas := engine.step():
            self._hand_over(deltas)
        self._seconds_used[engine] += time.perf_counter() - started
        if not engine.busy:
            del self._seconds_used[engine]
        return engine.computed_tokens > computed

    def _hand_over(self, deltas: list[Delta]) -> None:
        self._event_loop.call_soon_threadsafe(self._deliver, deltas)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            (self._jobs.pop(delta.request_id) if delta.finish_reason else self._jobs[delta.request_id]).deliver(delta)

    def _fail_all(self) -> None:
        self._deliver([Delta(request_id, finish_reason="error", error=_STOPPED) for request_id in self._jobs])
