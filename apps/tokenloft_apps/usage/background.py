"""What a server does between requests: its heartbeat, recovery after others' crashes, and the schedule."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress

from django.conf import settings
from django.db import Error, connection
from django.utils.module_loading import import_string

from tokenloft_apps import database
from tokenloft_apps.usage import metering, recovery

logger = logging.getLogger(__name__)

BEAT_SECONDS = 3.0

_loops: list[asyncio.Task[None]] = []
_held = ExitStack()


async def start() -> None:
    """When this returns, the slots of a crashed run from this home folder are free again."""
    _held.enter_context(recovery.hold_life_lock(metering.SERVER_ID))
    await _beat(trust_leases=False)
    _loops.append(asyncio.create_task(_keep_beating()))
    if not settings.CELERY_BROKER_URL:
        for job in settings.CELERY_BEAT_SCHEDULE.values():
            _loops.append(asyncio.create_task(_keep_running(job["task"], job["schedule"])))


async def stop() -> None:
    """Call it once the requests are settled: any that are not are closed as interrupted."""
    for loop in _loops:
        loop.cancel()
    await asyncio.gather(*_loops, return_exceptions=True)
    _loops.clear()
    with _held, suppress(Error):  # without a database, the next server to start does the same
        await metering.settle_leftovers()
        await database.write(lambda: None)  # settlements that are still queued come first
        await recovery.bury(metering.SERVER_ID)


async def _beat(trust_leases: bool) -> None:
    await database.write(recovery.beat, metering.SERVER_ID)
    await metering.settle_leftovers()
    for server_id in await database.read(recovery.dead_servers, trust_leases) - {metering.SERVER_ID}:
        if count := await recovery.bury(server_id):
            logger.warning("Closed %d requests as interrupted: their server is gone", count)


async def _keep_beating() -> None:
    lease = recovery.LEASE.total_seconds()
    last_beat = unbroken_since = time.time()  # the wall clock, which also runs while a machine sleeps
    while True:
        await asyncio.sleep(BEAT_SECONDS)
        # After an outage every heartbeat is old. The others get a whole lease to show that they are alive.
        if time.time() - last_beat > lease / 2:
            unbroken_since = time.time()
        try:
            await _beat(trust_leases=time.time() - unbroken_since > lease)
            last_beat = time.time()
        except Exception as error:
            logger.error("The heartbeat failed: %r", error)
            unbroken_since = time.time()


async def _keep_running(task_name: str, seconds: float) -> None:
    while True:
        try:
            await asyncio.to_thread(_run_task, task_name)
        except Exception:
            logger.exception("The task %s failed", task_name)
        await asyncio.sleep(seconds)


def _run_task(name: str) -> None:
    try:
        import_string(name)()
    finally:
        connection.close()
