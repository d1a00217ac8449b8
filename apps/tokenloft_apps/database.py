"""The database from async code. The threads here hold the connections, so a stream never holds one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from django.db import Error, connection, transaction

from tokenloft_apps.errors import ApiError

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

# SQLite has one write lock, and its waiters poll. A single thread is a fair queue for it.
_writer = ThreadPoolExecutor(1, thread_name_prefix="database-writer")
_readers = ThreadPoolExecutor(4, thread_name_prefix="database-reader")


async def read(function: Callable[[*Args], Result], *args: *Args) -> Result:
    return await asyncio.wrap_future(_readers.submit(_call, lambda: function(*args)))


async def write(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Run `function` as one transaction. It runs to its end even if the caller is cancelled."""
    return await asyncio.shield(asyncio.wrap_future(queue_write(function, *args)))


def queue_write(function: Callable[[*Args], Result], *args: *Args) -> Future[Result]:
    """`write` for synchronous code: a long job that takes its turn batch by batch holds up no request."""
    return _writer.submit(_call, transaction.atomic(lambda: function(*args)))


def unavailable() -> ApiError:
    message = "The database is unavailable. Try again shortly."
    return ApiError(503, message, code="database_unavailable", headers={"retry-after": "1"})


def _call(function: Callable[[], Result]) -> Result:
    try:
        return function()
    except Error:
        connection.close()  # it may be broken; the next call opens another
        raise
    finally:
        if getattr(connection, "pool", None):
            connection.close()  # back to the pool
