"""Writes this replica's state and figures into its record, for the dashboard on any replica."""

import asyncio
import logging
import os
import socket
import time
from dataclasses import asdict
from typing import Any

import psutil
from channels.layers import get_channel_layer
from django.db import Error
from django.utils import timezone

from tokenloft_apps import __version__, database
from tokenloft_apps.registry.models import Replica
from tokenloft_apps.registry.replicas import SERVER_ID, alive
from tokenloft_apps.registry.runtime import Runtime
from tokenloft_apps.usage import recovery
from tokenloft_apps.usage.redis_health import TIMEOUT_SECONDS

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0


def engine_figures(runtime: Runtime) -> list[dict[str, Any]]:
    """For each loaded model: its name, device and back end, and the fields of the engine's `Stats`."""
    figures = []
    for model in runtime.models:
        where = {"name": model.name, "device": str(model.engine.device), "backend": model.engine.backend_name}
        figures.append(where | asdict(model.engine.stats()))
    return figures


async def keep_reporting(runtime: Runtime, port: int, url: str = "", group: str = "") -> None:
    """Runs until it is cancelled. A report that fails is logged, and the next one is tried as usual."""
    address, started_at, speed = f"{socket.gethostname()}:{port}", timezone.now(), _Speed()
    while True:
        try:
            replica = Replica(
                id=SERVER_ID,
                address=address,
                url=url,
                group=group,
                version=__version__,
                state=_state(runtime),
                started_at=started_at,
                seen_at=timezone.now(),
                memory_bytes=psutil.Process().memory_info().rss,
                engines=speed.added_to(engine_figures(runtime)),
                models=dict(runtime.statuses),
            )
            await database.write(replica.save)
            await announce()
        except Error as error:  # the heartbeat reports an outage
            logger.debug("Cannot store this replica's figures: %r", error)
        except Exception:
            logger.exception("Cannot report this replica's figures")
        await asyncio.sleep(REPORT_SECONDS)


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


def _state(runtime: Runtime) -> str:
    if runtime.draining:
        return "draining"
    if not runtime.alive:
        return "failed"
    return "ready" if runtime.started else "loading"


async def announce() -> None:
    """Pages also ask by themselves, so a message that Redis does not take is only a delay."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await get_channel_layer().group_send("replicas", {"type": "replica.changed"})
    except Exception as error:
        logger.debug("The channel layer failed: %r", error)
