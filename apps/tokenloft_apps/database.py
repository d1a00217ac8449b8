"""The database from async code. The threads here hold the connections, so a stream never holds one."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar, TypeVarTuple

from django.conf import settings
from django.db import Error, OperationalError, connection, transaction

from tokenloft_apps.errors import ApiError

logger = logging.getLogger(__name__)

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

patience_seconds: float | None = None  # for one answer from PostgreSQL. Servers set it; migrations and backups wait.

_readers = ThreadPoolExecutor(4, thread_name_prefix="database-reader")
_unfinished_writes: set[Future[Any]] = set()


async def read(function: Callable[[*Args], Result], *args: *Args) -> Result:
    return await asyncio.wrap_future(_readers.submit(_call, lambda: function(*args)))


async def write(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Run `function` as one transaction. It runs to its end even if the caller is cancelled."""
    return await asyncio.shield(asyncio.wrap_future(queue_write(function, *args)))


def queue_write(function: Callable[[*Args], Result], *args: *Args) -> Future[Result]:
    """`write` for synchronous code: a long job that takes its turn batch by batch holds up no request."""

    def run() -> Result:
        if patience_seconds and connection.vendor == "postgresql":
            # A wait for a lock must end before the patience does, or it would look like a server that is gone.
            with connection.cursor() as cursor:
                cursor.execute(f"SET LOCAL lock_timeout = {round(patience_seconds * 500)}")
        return function(*args)

    return _queue(_writers("usual"), run)


async def write_briefly(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """`write` for what never waits long for a lock. On PostgreSQL it has threads that other writes cannot fill."""
    return await asyncio.shield(asyncio.wrap_future(_queue(_writers("brief"), lambda: function(*args))))


async def write_again(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """`write` for what has already missed its lock once. On PostgreSQL all of these take turns on one thread."""
    return await asyncio.shield(asyncio.wrap_future(_queue(_writers("waiting"), lambda: function(*args))))


def is_lock_timeout(error: Error) -> bool:
    return getattr(error.__cause__, "sqlstate", None) == "55P03"


async def wait_for_writes() -> None:
    """Until those that are queued now have ended, well or badly."""
    writes = map(asyncio.wrap_future, _unfinished_writes.copy())
    await asyncio.shield(asyncio.gather(*writes, return_exceptions=True))


def unavailable() -> ApiError:
    message = "The database is unavailable. Try again shortly."
    return ApiError(503, message, code="database_unavailable", headers={"retry-after": "1"})


@cache
def _writers(kind: Literal["usual", "brief", "waiting"]) -> ThreadPoolExecutor:
    if kind != "usual" and connection.vendor == "sqlite":
        return _writers("usual")
    return ThreadPoolExecutor(1 if kind == "waiting" else settings.DATABASE_WRITERS, f"database-{kind}-writer")


def _queue(threads: ThreadPoolExecutor, function: Callable[[], Result]) -> Future[Result]:
    future = threads.submit(_call, transaction.atomic(function))
    _unfinished_writes.add(future)
    future.add_done_callback(_unfinished_writes.discard)
    return future


class _Outage:
    """While PostgreSQL cannot be reached, one thread keeps trying, and every call fails at once."""

    def __init__(self) -> None:
        self._probing = threading.Lock()

    def __bool__(self) -> bool:
        return self._probing.locked()

    def begin(self, error: Error) -> None:
        if self._probing.acquire(blocking=False):
            logger.error("The database cannot be reached, so requests are refused until it is back: %s", error)
            threading.Thread(target=self._probe, name="database-probe", daemon=True).start()

    def _probe(self) -> None:
        connection.pool.drain()  # type: ignore[attr-defined]
        while connection.connection is None:
            try:
                connection.ensure_connection()
            except Error:
                time.sleep(0.1)
        with suppress(Error):
            connection.close()
        logger.info("The database is back")
        self._probing.release()


outage = _Outage()


def _call(function: Callable[[], Result]) -> Result:
    if outage:
        raise OperationalError("The database cannot be reached.")
    is_pooled = bool(getattr(connection, "pool", None))
    try:
        return function()
    except Error as error:
        # An error that PostgreSQL itself sent, such as a lock timeout, has a state code: the server is there.
        if is_pooled and isinstance(error, OperationalError) and not getattr(error.__cause__, "sqlstate", True):
            outage.begin(error)
        connection.close()  # it may be broken; the next call opens another
        raise
    finally:
        if is_pooled:
            connection.close()  # back to the pool
