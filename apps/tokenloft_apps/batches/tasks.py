"""Validates, finalizes and expires batches. Each task is safe to run twice at once, or to kill half-way."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from celery import Celery, shared_task
from django.conf import settings
from django.db import connection
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.batches import files, finalization, leases, lines
from tokenloft_apps.batches.models import Batch, Line
from tokenloft_apps.batches.validation import Validation
from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.runtime import get_runtime

logger = logging.getLogger(__name__)

_threads = ThreadPoolExecutor(2, thread_name_prefix="batches")


@shared_task  # type: ignore[untyped-decorator]
def advance_batch(batch_id: str) -> None:
    """Takes the batch through each stage that is due: ending, validation, finalization and deleting its lines."""
    batch = Batch.objects.get(id=batch_id)
    if batch.status in (Batch.Status.VALIDATING, Batch.Status.IN_PROGRESS):
        database.queue_write(_end_if_due, batch_id).result()
        batch.refresh_from_db()
    if batch.status == Batch.Status.VALIDATING and leases.take(batch):
        Validation(batch).run()
        batch.refresh_from_db()
    if batch.status in (Batch.Status.FINALIZING, Batch.Status.CANCELLING) and leases.take(batch):
        finalization.finalize(batch)
        batch.refresh_from_db()
    if batch.status == batch.ending and batch.is_open:
        finalization.delete_lines(batch)


@shared_task  # type: ignore[untyped-decorator]
def advance_batches() -> None:
    for batch_id in Batch.objects.filter(is_open=True).order_by("created_at").values_list("id", flat=True):
        try:
            advance_batch(batch_id)
        except Exception:
            logger.exception("The batch %s could not be advanced", batch_id)


@shared_task  # type: ignore[untyped-decorator]
def delete_expired_files() -> None:
    files.delete_expired()


def advance_soon(batch_id: str) -> None:
    """Returns at once. It only saves waiting for `advance_batches`, so it does no harm if it is lost."""
    _threads.submit(_advance_or_send, batch_id)


def _advance_or_send(batch_id: str) -> None:
    if get_runtime().draining:  # the process could not exit until this thread had finished
        return
    try:
        if settings.CELERY_BROKER_URL:
            _sender().send_task(f"{__name__}.advance_batch", [batch_id], retry=False, expires=60, ignore_result=True)
        else:
            advance_batch(batch_id)
    except Exception as error:
        logger.warning("The batch %s waits for the next sweep: %r", batch_id, error)
    finally:
        connection.close()


@cache
def _sender() -> Celery:
    """A server loads no Celery application, and Celery's default one would not know the broker."""
    sender = Celery(set_as_current=False)
    sender.config_from_object("django.conf:settings", namespace="CELERY")
    return sender


def _end_if_due(batch_id: str) -> None:
    if (batch := Batch.locked(batch_id, Batch.Status.VALIDATING, Batch.Status.IN_PROGRESS)) is None:
        return
    lines.release_from_dead_servers(batch_id)
    try:
        files.require_room(batch.project_id, batch.answers_size, is_counted=True)
    except ApiError as full:  # the size of a batch's answers cannot be known before it runs
        lines.stop(batch_id, full)
        batch.refresh_from_db()
    if batch.expires_at <= timezone.now():
        batch.move_to(Batch.Status.FINALIZING, ending=batch.ending or Batch.Status.EXPIRED)
    elif batch.ending and not batch.lines.filter(state=Line.State.RUNNING).exists():
        batch.move_to(Batch.Status.FINALIZING)
