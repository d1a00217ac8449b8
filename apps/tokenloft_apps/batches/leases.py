"""Keeps a second task away from a batch while one validates or finalizes it."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.batches.models import Batch

LEASE = timedelta(seconds=15)


def take(batch: Batch) -> bool:
    return _extend(batch, Q(busy_until=None) | Q(busy_until__lt=timezone.now()))


def renew(batch: Batch) -> bool:
    """False if the batch has moved on, and the work is no longer wanted."""
    return _extend(batch, Q())


def _extend(batch: Batch, condition: Q) -> bool:
    unchanged = Batch.objects.filter(condition, id=batch.id, status=batch.status)
    return database.queue_write(lambda: unchanged.update(busy_until=timezone.now() + LEASE)).result() > 0
