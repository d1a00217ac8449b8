"""A server's heartbeat, and beside it the recovery after outages and other servers' crashes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.registry import replicas
from tokenloft_apps.usage import batching, metering, recovery, refusals
from tokenloft_apps.usage.redis_health import redis_health

logger = logging.getLogger(__name__)

BEAT_SECONDS = recovery.LEASE.total_seconds() / 5
REFUSALS_SECONDS = 0.5


class Heartbeat:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._held = ExitStack()
        self._last_beat = self._unbroken_since = time.time()  # the wall clock, which also runs while a machine sleeps

    async def start(self) -> None:
        """When this returns, the slots of a crashed run from this home folder are free again."""
        self._held.enter_context(recovery.hold_life_lock(replicas.SERVER_ID))
        await self._beat()
        self._unbroken_since = time.time()
        # Separate tasks, because the others may wait for a lock, and a server that misses its beats is taken for dead.
        self._repeat("The heartbeat", self._beat, BEAT_SECONDS)
        await self._recover()
        self._repeat("Recovery", self._recover, BEAT_SECONDS)
        self._repeat("Storing refusals", refusals.flush, REFUSALS_SECONDS)
        if redis := redis_health():
            self._repeat("Checking Redis", partial(asyncio.to_thread, redis.check), BEAT_SECONDS)

    async def stop(self) -> None:
        """Call it once the requests are settled: any that are not are closed as interrupted."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with self._held, suppress(Error):  # without a database, the next server to start does the same
            await batching.wait_until_idle()  # settlements that are still queued come first
            await database.wait_for_writes()
            await metering.settle_leftovers()
            await recovery.reap(replicas.SERVER_ID)
            await refusals.flush()

    def _repeat(self, name: str, work: Callable[[], Awaitable[None]], seconds: float) -> None:
        async def keep_working() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except Exception as error:
                    logger.error("%s failed: %r", name, error)

        self._tasks.append(asyncio.create_task(keep_working()))

    async def _beat(self) -> None:
        await database.write_briefly(replicas.renew_lease, replicas.SERVER_ID)
        if not self._is_beating():
            self._unbroken_since = time.time()
        self._last_beat = time.time()

    def _is_beating(self) -> bool:
        return time.time() - self._last_beat <= recovery.LEASE.total_seconds() / 2

    async def _recover(self) -> None:
        await metering.settle_leftovers()
        # After an outage every heartbeat is old. The others get a whole lease to show that they are alive.
        trust_leases = self._is_beating() and time.time() - self._unbroken_since > recovery.LEASE.total_seconds()
        for server_id in await database.read(recovery.dead_servers, trust_leases) - {replicas.SERVER_ID}:
            if count := await recovery.reap(server_id):
                logger.warning("Closed %d requests as interrupted: their server is gone", count)
