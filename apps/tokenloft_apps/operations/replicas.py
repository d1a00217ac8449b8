"""Each replica's record of itself, for the dashboard on any of them."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import psutil
from channels.layers import get_channel_layer
from django.conf import settings
from django.db import Error
from django.utils import timezone

from tokenloft_apps import __version__, database
from tokenloft_apps.inference.runtime import runtime
from tokenloft_apps.operations.models import Replica
from tokenloft_apps.usage import recovery
from tokenloft_apps.usage.metering import SERVER_ID
from tokenloft_apps.usage.sharing import TIMEOUT_SECONDS

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0


def alive() -> list[Replica]:
    return list(Replica.objects.filter(seen_at__gt=timezone.now() - _lease()).order_by("started_at"))


def engine_figures() -> list[dict[str, Any]]:
    """For each loaded model: its name, device and back end, and the fields of the engine's `Stats`."""
    figures = []
    for model in runtime.models:
        backend = model.engine.model.backend
        where = {"name": model.name, "device": str(backend.device), "backend": backend.name}
        figures.append(where | asdict(model.engine.stats()))
    return figures


async def keep_reporting(port: int) -> None:
    address, started_at, speed = f"{socket.gethostname()}:{port}", timezone.now(), _Speed()
    while True:
        replica = Replica(
            id=SERVER_ID,
            address=address,
            version=__version__,
            state=_state(),
            started_at=started_at,
            seen_at=timezone.now(),
            memory_bytes=psutil.Process().memory_info().rss,
            engines=speed.added_to(engine_figures()),
            models=dict(runtime.statuses),
        )
        with suppress(Error):  # the heartbeat reports an outage
            await database.write(_store, replica)
            await _announce()
        await asyncio.sleep(REPORT_SECONDS)


async def withdraw() -> None:
    await database.write(lambda: Replica.objects.filter(id=SERVER_ID).delete())
    await _announce()


def warn_of_what_is_not_shared() -> None:
    """A replica with a home folder of its own seems to work, until a login or an adapter crosses to another."""
    unset = [name for name in ("TOKENLOFT_SECRET_KEY", "TOKENLOFT_STORAGE") if not os.environ.get(name)]
    if unset and (others := [each.address for each in alive() if recovery.has_another_home(each.id)]):
        message = "The replica %s has another home folder. Set the same %s on all, or logins and files are not shared."
        logger.warning(message, others[0], " and ".join(unset))


class _Speed:
    def __init__(self) -> None:
        self._since = 0.0
        self._generated: dict[str, int] = {}

    def added_to(self, engines: list[dict[str, Any]]) -> list[dict[str, Any]]:
        now = time.monotonic()
        for each in engines:
            made = each["generated_tokens"] - self._generated.get(each["name"], each["generated_tokens"])
            each["tokens_per_second"] = round(max(made, 0) / (now - self._since), 1)
        self._since, self._generated = now, {each["name"]: each["generated_tokens"] for each in engines}
        return engines


def _state() -> str:
    if runtime.draining:
        return "draining"
    if not runtime.alive:
        return "failed"
    return "ready" if runtime.started else "loading"


def _store(replica: Replica) -> None:
    replica.save()
    Replica.objects.filter(seen_at__lt=replica.seen_at - 4 * _lease()).delete()


async def _announce() -> None:
    """Pages also ask by themselves, so a message that Redis does not take is only a delay."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await get_channel_layer().group_send("replicas", {"type": "replica.changed"})
    except Exception as error:
        logger.debug("The channel layer failed: %r", error)


def _lease() -> timedelta:
    return timedelta(seconds=settings.LEASE_SECONDS)
