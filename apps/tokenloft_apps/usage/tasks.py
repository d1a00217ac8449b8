"""The scheduled tasks. Each may run twice, at the same time, or be killed half-way, and leave the same totals."""

import threading
from collections.abc import Callable
from datetime import timedelta

from celery import shared_task
from django.conf import settings
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.usage import alerts, deliveries, rollups


@shared_task  # type: ignore[untyped-decorator]
def roll_up() -> None:
    _repeat(rollups.roll_up_batch)


@shared_task  # type: ignore[untyped-decorator]
def apply_retention() -> None:
    _repeat(rollups.expire_latency_batch)
    if settings.LEDGER_RETENTION_DAYS > 0:
        cutoff = timezone.now() - timedelta(days=settings.LEDGER_RETENTION_DAYS)
        _repeat(lambda: rollups.expire_batch(cutoff))


@shared_task  # type: ignore[untyped-decorator]
def send_alerts() -> None:
    """Retries are kept in the database, not in the broker, so they outlast both it and the worker."""
    for alert in alerts.find_new():
        database.queue_write(alerts.raise_alert, alert).result()
    deliveries.send_due()


def _repeat(batch: Callable[[], int]) -> None:
    """Until a batch is not full. The rest of a backlog is left for the next run if the process is exiting."""
    while threading.main_thread().is_alive() and database.queue_write(batch).result() >= rollups.BATCH_ROWS:
        pass
