"""Folds closed entries into sums by minute, hour and day, and drops what is past retention. One batch a call."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from django.db import connection
from django.db.models import QuerySet

from tokenloft_apps.usage.budgets import MONTH
from tokenloft_apps.usage.models import (
    DIMENSIONS,
    IS_CLOSED,
    SUM_COLUMNS,
    TIME_COLUMNS,
    TOKEN_COLUMNS,
    Entry,
    Rollup,
    Tally,
)

MINUTE, HOUR, DAY = WIDTHS = (60, 3600, 86400)
BATCH_ROWS = 250  # few enough that a request queued behind a batch hardly notices

_KEY = ("seconds", "started_at", *DIMENSIONS)
# The ORM's upsert can only overwrite. This form means the same to SQLite and PostgreSQL.
_ADD_TO_ROLLUP = f"""
    INSERT INTO {Rollup._meta.db_table} AS old ({", ".join(_KEY + SUM_COLUMNS)})
    VALUES ({", ".join(["%s"] * len(_KEY + SUM_COLUMNS))})
    ON CONFLICT ({", ".join(_KEY)})
    DO UPDATE SET {", ".join(f"{name} = old.{name} + excluded.{name}" for name in SUM_COLUMNS)}
"""


def roll_up_batch(size: int = BATCH_ROWS) -> int:
    """Marks and adds in the caller's one transaction, so that an entry counts once however often this runs."""
    pending = Entry.objects.filter(IS_CLOSED, rolled_up=False).select_for_update(skip_locked=True)
    columns = ("id", "started_at", *TOKEN_COLUMNS, *TIME_COLUMNS, *DIMENSIONS)
    rows = list(pending.order_by("started_at").values_list(*columns)[:size])
    sums: dict[tuple[Any, ...], list[int]] = defaultdict(lambda: [0] * len(SUM_COLUMNS))
    for _, started_at, prompt, cached, generated, first_token_ms, duration_ms, *dimensions in rows:
        times = (0, 0, 0) if first_token_ms is None else (1, first_token_ms, duration_ms or 0)
        second = int(started_at.timestamp())
        for width in WIDTHS:
            total = sums[width, second - second % width, *dimensions]
            for position, amount in enumerate((1, prompt, cached, generated, *times)):
                total[position] += amount
    additions = [
        (width, connection.ops.adapt_datetimefield_value(datetime.fromtimestamp(start, UTC)), *dimensions, *total)
        for (width, start, *dimensions), total in sorted(sums.items())  # in one order, or two workers could deadlock
    ]
    with connection.cursor() as cursor:
        cursor.executemany(_ADD_TO_ROLLUP, additions)
    Entry.objects.filter(id__in=[row[0] for row in rows]).update(rolled_up=True)
    return len(rows)


def expire_batch(cutoff: datetime) -> int:
    """Hours and days are kept for good."""
    expired: list[QuerySet[Any]] = [
        Entry.objects.filter(rolled_up=True, started_at__lt=cutoff),
        Rollup.objects.filter(seconds=MINUTE, started_at__lt=cutoff),
        Tally.objects.filter(id__lt=f"{cutoff:{MONTH}}"),
    ]
    return sum(rows.model.objects.filter(pk__in=rows.values("pk")[:BATCH_ROWS]).delete()[0] for rows in expired)
