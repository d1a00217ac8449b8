"""All that a server does between requests."""

import asyncio
from contextlib import suppress

from django.conf import settings
from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.operations import replicas, schedule
from tokenloft_apps.usage import background

_loops: list[asyncio.Task[None]] = []


async def start(port: int) -> None:
    database.patience_seconds = settings.DATABASE_TIMEOUT_SECONDS
    await background.start()
    await database.read(replicas.warn_of_what_is_not_shared)
    _loops.extend(map(asyncio.create_task, [replicas.keep_reporting(port), *schedule.loops()]))


async def stop() -> None:
    """Call it once the requests are settled."""
    for loop in _loops:
        loop.cancel()
    await asyncio.gather(*_loops, return_exceptions=True)
    _loops.clear()
    await background.stop()
    with suppress(Error):
        await replicas.withdraw()
