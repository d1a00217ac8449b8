"""Files: a row in the database, and the content in Django's storage."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO

from django.conf import settings
from django.core import files as django_files
from django.core.files.storage import default_storage
from django.db.models import QuerySet, Sum
from django.utils import timezone

from tokenloft_apps.batches import jsonl
from tokenloft_apps.batches.models import Batch, File
from tokenloft_apps.errors import ApiError

logger = logging.getLogger(__name__)

_TIME_TO_WRITE = timedelta(hours=6)  # after which an unfinished file counts as abandoned
_LINES_A_REQUEST = 10  # blank lines cost time too


def visible_to(project_id: str | None) -> QuerySet[File]:
    return File.objects.filter(project_id=project_id or "", ready=True, expires_at__gt=timezone.now())


def find(project_id: str | None, file_id: str, param: str = "file_id") -> File:
    if (file := visible_to(project_id).filter(id=file_id).first()) is None:
        raise ApiError(404, f"There is no file {file_id[:80]!r}.", param=param)
    return file


def upload(project_id: str, filename: str, content: IO[bytes], life_seconds: int) -> File:
    if (size := content.seek(0, io.SEEK_END)) > settings.MAX_FILE_BYTES:
        message = f"The file has {size:,} bytes, and the limit is {settings.MAX_FILE_BYTES:,}. Split it."
        raise ApiError(413, message, param="file", code="body_too_large")
    held = visible_to(project_id).aggregate(size=Sum("size", default=0))["size"]
    if held + size > settings.MAX_FILE_BYTES_PER_PROJECT:
        message = f"This project's files may take {settings.MAX_FILE_BYTES_PER_PROJECT:,} bytes. Delete some first."
        raise ApiError(400, message, param="file", code="storage_limit_exceeded")
    _require_few_enough_lines(content)
    with _storage_failures():
        file = write(project_id, "batch", filename, content)
    publish(file, life_seconds)
    return file


def write(project_id: str, purpose: str, filename: str, content: IO[bytes]) -> File:
    """Nobody sees the file until it is published. If it never is, it expires."""
    size, expires_at = content.seek(0, io.SEEK_END), timezone.now() + _TIME_TO_WRITE
    file = File.objects.create(
        project_id=project_id, purpose=purpose, filename=filename, size=size, expires_at=expires_at
    )
    content.seek(0)
    default_storage.save(file.path, django_files.File(content))
    return file


def publish(file: File, life_seconds: int) -> None:
    file.ready, file.expires_at = True, file.created_at + timedelta(seconds=life_seconds)
    file.save()


def open_content(file: File) -> IO[bytes]:
    with _storage_failures():
        return default_storage.open(file.path)


def delete(file: File) -> None:
    """The row stays until the sweep, so that a client can delete as it pages through the list."""
    File.objects.filter(id=file.id).update(expires_at=timezone.now())
    with suppress(OSError):  # the sweep tries again
        _erase(file)


def delete_expired() -> None:
    for file in File.objects.filter(expires_at__lte=timezone.now()):
        if _erase(file):
            file.delete()


def _erase(file: File) -> bool:
    """Unless a batch has yet to read it."""
    if Batch.objects.filter(is_open=True, status=Batch.Status.VALIDATING, input_file_id=file.id).exists():
        return False
    default_storage.delete(file.path)
    return True


def _require_few_enough_lines(content: IO[bytes]) -> None:
    requests, most = 0, settings.MAX_BATCH_LINES
    for number, line in jsonl.numbered_lines(content):
        requests += bool(line)
        if requests > most or number > most * _LINES_A_REQUEST:
            message = f"The file has more than the {most:,} lines that a batch may have. Split it."
            raise ApiError(400, message, param="file", code="too_many_lines")


@contextmanager
def _storage_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.error("The file storage failed: %s", error)
        message = "The file storage is unavailable. Try again shortly."
        raise ApiError(503, message, code="storage_unavailable", headers={"retry-after": "2"}) from error
