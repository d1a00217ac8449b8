"""Each project's steps wait here for their turn, and all that wait together share one transaction.

A project has at most one such transaction under way in a process. If its lock is taken, the transaction gives up after
a moment, and is tried again on a thread that only such retries use. So a project that waits delays none that does not.
"""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

from django.conf import settings
from django.db import Error, OperationalError

from tokenloft_apps import database
from tokenloft_apps.usage import ledger

Result = TypeVar("Result")

MOST_STEPS = 256  # in one transaction
# How long PostgreSQL waits for a lock. A retry waits longer, or it could starve behind other replicas' first attempts.
FIRST_WAIT_MS, LATER_WAIT_MS = 50, 250
PATIENCE_SECONDS = 20.0  # longer than PostgreSQL lets any frozen process of ours keep a lock


class ProjectBusyError(OperationalError):
    """The database is well, but something has held this project's lock for too long."""


class _Waiting(NamedTuple):
    step: ledger.Step[Any]
    result: asyncio.Future[Any]
    deadline: float


_queues: dict[tuple[asyncio.AbstractEventLoop, str], deque[_Waiting]] = {}
_tasks: set[asyncio.Task[Any]] = set()


def submit(project_id: str, step: ledger.Step[Result]) -> asyncio.Future[Result]:
    """The step is applied even if its future is cancelled."""
    loop = asyncio.get_running_loop()
    if (queue := _queues.get((loop, project_id))) is None:
        queue = _queues[loop, project_id] = deque()
        _start(_work_off(project_id, queue))
    queue.append(waiting := _Waiting(step, loop.create_future(), time.monotonic() + PATIENCE_SECONDS))
    return waiting.result


def deliver(closing: ledger.Closing, store: Callable[[], bool]) -> asyncio.Future[bool]:
    """`ledger.deliver` in a transaction of its own, since `store` may fail, or wait for locks of its own."""
    return _start(_until_unlocked(partial(ledger.deliver, closing, store), time.monotonic() + PATIENCE_SECONDS))


async def wait_until_idle() -> None:
    while tasks := [task for task in _tasks if task.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(tasks)


def _start(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    # An empty context, or the log would name the request that happened to come first.
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _work_off(project_id: str, queue: deque[_Waiting]) -> None:
    loop = asyncio.get_running_loop()
    try:
        while queue:
            batch = [queue.popleft() for _ in range(min(len(queue), MOST_STEPS))]
            attempt = partial(ledger.transact, project_id, [each.step for each in batch])
            try:
                results = await _until_unlocked(attempt, batch[0].deadline)
            except Exception as error:
                if isinstance(error, ProjectBusyError):  # those that came later may wait on
                    while batch[-1].deadline > time.monotonic():
                        queue.appendleft(batch.pop())
                for each in batch:
                    if not each.result.done():
                        each.result.set_exception(error)
            else:
                for each, result in zip(batch, results, strict=True):
                    if not each.result.done():
                        each.result.set_result(result)
    finally:
        del _queues[loop, project_id]


async def _until_unlocked(transaction: Callable[[list[str]], Result], deadline: float) -> Result:
    write, wait_ms = database.write_briefly, FIRST_WAIT_MS
    # If this process freezes while it has the lock, PostgreSQL ends its session and so frees the lock.
    frozen_ms = round(settings.DATABASE_TIMEOUT_SECONDS * 1000)
    while True:
        timeouts = {"lock_timeout": wait_ms, "idle_in_transaction_session_timeout": frozen_ms}
        try:
            return await write(transaction, [f"SET LOCAL {name} = {ms}" for name, ms in timeouts.items()])
        except Error as error:
            if not database.is_lock_timeout(error):
                raise
            if time.monotonic() >= deadline:
                raise ProjectBusyError(f"The project's lock was not free within {PATIENCE_SECONDS:g} s.") from error
        write, wait_ms = database.write_again, LATER_WAIT_MS
