"""For a cache in front of the database: the requests of a burst that all miss it wait for one read."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from tokenloft_apps import database

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class _Read(NamedTuple):
    task: asyncio.Task[Any]
    started_at: float


class SharedReads:
    """Replace it with a new one when the cache is emptied, since a read under way may have seen the old state."""

    def __init__(self) -> None:
        self._under_way: dict[Hashable, _Read] = {}

    async def read(self, fresh_seconds: float, function: Callable[[*Args], Result], *args: *Args) -> Result:
        """`database.read`, or the result of the same call if it began less than `fresh_seconds` ago."""
        key, now, loop = (function, args), time.monotonic(), asyncio.get_running_loop()
        read = self._under_way.get(key)
        if read is None or now - read.started_at >= fresh_seconds or read.task.get_loop() is not loop:
            read = self._under_way[key] = _Read(loop.create_task(database.read(function, *args)), now)
            read.task.add_done_callback(lambda task: self._forget(key, task))
        result: Result = await asyncio.shield(read.task)
        return result

    def _forget(self, key: Hashable, task: asyncio.Task[Any]) -> None:
        if (read := self._under_way.get(key)) and read.task is task:
            self._under_way.pop(key, None)
        if not task.cancelled():
            task.exception()  # or asyncio would log it, when all who waited for it have hung up
