"""A server's heartbeat, and with each beat the recovery after outages and others' crashes."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.registry import replicas
from tokenloft_apps.usage import metering, recovery, refusals
from tokenloft_apps.usage.sharing import shared_state

logger = logging.getLogger(__name__)

BEAT_SECONDS = recovery.LEASE.total_seconds() / 5


class Heartbeat:
    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._held = ExitStack()

    async def start(self) -> None:
        """When this returns, the slots of a crashed run from this home folder are free again."""
        self._held.enter_context(recovery.hold_life_lock(replicas.SERVER_ID))
        await self._beat(trust_leases=False)
        self._task = asyncio.create_task(self._keep_beating())

    async def stop(self) -> None:
        """Call it once the requests are settled: any that are not are closed as interrupted."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        with self._held, suppress(Error):  # without a database, the next server to start does the same
            await database.wait_for_writes()  # settlements that are still queued come first
            await metering.settle_leftovers()
            await refusals.flush()
            await recovery.reap(replicas.SERVER_ID)

    async def _beat(self, trust_leases: bool) -> None:
        await database.write(replicas.renew_lease, replicas.SERVER_ID)
        await metering.settle_leftovers()
        await refusals.flush()
        if redis := shared_state():  # so that its failure and its return are noticed with no request waiting
            await asyncio.to_thread(redis.exchange, lambda commands: commands.ping())
        for server_id in await database.read(recovery.dead_servers, trust_leases) - {replicas.SERVER_ID}:
            if count := await recovery.reap(server_id):
                logger.warning("Closed %d requests as interrupted: their server is gone", count)

    async def _keep_beating(self) -> None:
        lease = recovery.LEASE.total_seconds()
        last_beat = unbroken_since = time.time()  # the wall clock, which also runs while a machine sleeps
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            # After an outage every heartbeat is old. The others get a whole lease to show that they are alive.
            if time.time() - last_beat > lease / 2:
                unbroken_since = time.time()
            try:
                await self._beat(trust_leases=time.time() - unbroken_since > lease)
                last_beat = time.time()
            except Exception as error:
                logger.error("The heartbeat failed: %r", error)
                unbroken_since = time.time()
