"""django-storages' S3 back end, made to fail as a disk does: with OSError, and when a file is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from storages.backends import s3


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise OSError(f"S3 failed: {error}") from error


class S3Storage(s3.S3Storage):  # type: ignore[misc]
    @_as_os_error()
    def _open(self, name: str, mode: str = "rb") -> Any:
        opened = super()._open(name, mode)
        opened.file  # noqa: B018 (downloads it)
        return opened

    _save = _as_os_error()(s3.S3Storage._save)
    delete = _as_os_error()(s3.S3Storage.delete)
    exists = _as_os_error()(s3.S3Storage.exists)
    listdir = _as_os_error()(s3.S3Storage.listdir)
    size = _as_os_error()(s3.S3Storage.size)
