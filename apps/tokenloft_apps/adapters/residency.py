"""Frees the memory and the storage of versions that no name points at, once no request needs them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from django.core.files.storage import default_storage
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.adapters import lookup
from tokenloft_apps.adapters.lookup import ResolvedAdapter
from tokenloft_apps.adapters.models import AdapterVersion
from tokenloft_apps.registry.runtime import Runtime
from tokenloft_apps.usage.models import IS_OPEN, Entry

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 1.0

_open_requests: Counter[str] = Counter()  # of this process, by digest


@contextmanager
def in_use(adapter: ResolvedAdapter) -> Iterator[None]:
    _open_requests[adapter.digest] += 1
    try:
        yield
    finally:
        _open_requests[adapter.digest] -= 1
        if not _open_requests[adapter.digest]:
            del _open_requests[adapter.digest]


async def keep_sweeping(runtime: Runtime) -> None:
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        try:
            await _free_memory(runtime)
            await _free_storage()
        except Exception as error:
            logger.error("Cannot erase discarded adapters: %r", error)


def erase(version: AdapterVersion) -> None:
    """The file is deleted first. If that fails, the row is still there, and the sweep tries again."""
    default_storage.delete(version.weights_path)
    AdapterVersion.objects.filter(id=version.id).delete()


async def _free_memory(runtime: Runtime) -> None:
    for model in runtime.models:
        if held := model.engine.adapters.digests() - _open_requests.keys():
            for digest in held - await database.read(lookup.current_digests, held):
                runtime.loop.call(partial(model.engine.retire_adapter, digest))


async def _free_storage() -> None:
    """Storage can hang for long, so it is not called on the database's threads, which authentication needs."""
    for version in await database.read(_unused_versions, set(_open_requests)):
        await asyncio.to_thread(default_storage.delete, version.weights_path)
        await database.write(AdapterVersion.objects.filter(id=version.id).delete)


def _unused_versions(in_use_here: set[str]) -> list[AdapterVersion]:
    """The discarded versions that no request can be using. The ledger lists the open requests of every replica."""
    discarded = AdapterVersion.objects.filter(discard_after__lt=timezone.now()).exclude(digest__in=in_use_here)
    return [
        version
        for version in discarded
        if not Entry.objects.filter(IS_OPEN, adapter=version.name, started_at__lt=version.discard_after).exists()
    ]
