"""Which replicas are alive."""

import secrets
import socket
from collections.abc import Mapping
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from tokenloft_apps import __version__
from tokenloft_apps.registry.catalog import Peer
from tokenloft_apps.registry.models import Replica
from tokenloft_apps.registry.statuses import ModelStatus

SERVER_ID = secrets.token_hex(16)  # the id of this process's Replica, by which the ledger knows its open entries


def alive() -> list[Replica]:
    expired = timezone.now() - timedelta(seconds=settings.LEASE_SECONDS)
    return list(Replica.objects.filter(seen_at__gt=expired).order_by("started_at"))


def peers() -> tuple[Peer, ...]:
    return tuple(
        Peer(
            each.id, each.url, each.state == "ready", each.models, frozenset(engine["name"] for engine in each.engines)
        )
        for each in alive()
        if each.id != SERVER_ID
    )


def store_statuses(statuses: Mapping[str, ModelStatus]) -> None:
    """Other replicas read these to learn of the models that only this replica's flags name."""
    Replica.objects.filter(id=SERVER_ID).update(models=dict(statuses))


def renew_lease(server_id: str) -> None:
    """Makes the replica's record if it has none, as at its start or after it was wrongly taken for dead."""
    now = timezone.now()
    new = {"address": socket.gethostname(), "version": __version__, "state": "loading", "memory_bytes": 0}
    Replica.objects.update_or_create(
        id=server_id, defaults={"seen_at": now}, create_defaults={**new, "started_at": now, "seen_at": now}
    )
