"""Django's `migrate`, one process at a time, so that replicas can start together."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.core.management.commands import migrate
from django.db import OperationalError, connection

_ADVISORY_LOCK = int.from_bytes(b"tokenlof")


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        _require_database()
        with _advisory_lock() if connection.vendor == "postgresql" else _file_lock():
            super().handle(*args, **options)


def _require_database() -> None:
    """Connects past the pool, which would only say that it timed out."""
    try:
        with connection.wrap_database_errors:
            connection.Database.connect(**connection.get_connection_params()).close()  # type: ignore[attr-defined]
    except OperationalError as error:
        raise CommandError(f"Cannot open the database: {error}") from None


@contextmanager
def _advisory_lock() -> Iterator[None]:
    with connection.cursor() as cursor:
        # Asked for again and again: a wait would run into `lock_timeout` behind a long migration.
        while not cursor.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_LOCK]).fetchone()[0]:
            time.sleep(0.1)
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_ADVISORY_LOCK])


@contextmanager
def _file_lock() -> Iterator[None]:
    (path := settings.HOME / "migration.lock").touch(mode=0o600)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
