"""Finds the servers that died, and closes the entries that they left open."""

import asyncio
import fcntl
from datetime import timedelta
from pathlib import Path
from typing import IO

from django.conf import settings
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.registry.models import Replica
from tokenloft_apps.usage import batching
from tokenloft_apps.usage.ledger import Closing, EntryRef
from tokenloft_apps.usage.models import IS_OPEN, Entry

LEASE = timedelta(seconds=settings.LEASE_SECONDS)


def hold_life_lock(server_id: str) -> IO[str]:
    """The system frees this lock when the process dies, so a restart need not wait for the lease to run out."""
    path = _lock_path(server_id)
    path.parent.mkdir(exist_ok=True)
    lock = path.open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def has_another_home(server_id: str) -> bool:
    return not _lock_path(server_id).exists()


def dead_servers(trust_leases: bool) -> set[str]:
    # Entries first: a server beats before it admits, so none that is alive can be missed by the next query.
    with_entries = set(Entry.objects.filter(IS_OPEN).values_list("server_id", flat=True))
    seen = dict(Replica.objects.values_list("id", "seen_at"))
    expired = timezone.now() - LEASE
    return {
        server_id
        for server_id in with_entries | seen.keys()
        if server_id and (_lock_is_free(server_id) or (trust_leases and seen.get(server_id, expired) <= expired))
    }


async def reap(server_id: str) -> int:
    """Close a server's open entries as interrupted, and forget it. Returns how many there were."""
    left_open = Entry.objects.filter(IS_OPEN, server_id=server_id).values_list("project_id", "key_id", "id")
    entries = await database.read(lambda: [EntryRef(*row) for row in left_open])
    await asyncio.gather(*(batching.submit(entry.project_id, Closing(entry, "interrupted")) for entry in entries))
    await database.write(_forget, server_id)
    return len(entries)


def _forget(server_id: str) -> None:
    Replica.objects.filter(id=server_id).delete()
    _lock_path(server_id).unlink(missing_ok=True)


def _lock_path(server_id: str) -> Path:
    return Path(settings.HOME, "servers", f"{server_id}.lock")


def _lock_is_free(server_id: str) -> bool:
    try:
        with _lock_path(server_id).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # held, or the server has another home folder
        return False
    return True
