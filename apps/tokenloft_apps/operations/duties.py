"""All that a server does between requests."""

import asyncio

from django.conf import settings

from tokenloft_apps import database
from tokenloft_apps.operations import reporter, schedule
from tokenloft_apps.registry.runtime import Runtime
from tokenloft_apps.usage.heartbeat import Heartbeat


class Duties:
    def __init__(self, runtime: Runtime, port: int, url: str = "", group: str = "") -> None:
        self._runtime, self._port, self._url, self._group = runtime, port, url, group
        self._heartbeat = Heartbeat()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        database.patience_seconds = settings.DATABASE_TIMEOUT_SECONDS
        await self._heartbeat.start()
        await database.read(reporter.warn_of_what_is_not_shared)
        loops = [reporter.keep_reporting(self._runtime, self._port, self._url, self._group), *schedule.loops()]
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def stop(self) -> None:
        """Call it once the requests are settled."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._heartbeat.stop()
        await reporter.announce()
