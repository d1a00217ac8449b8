"""Sums over a range of time, exact to the second and up to the last finished request.

The range is covered by as few roll-ups as possible. Only its ragged ends, and the entries that are not yet rolled
up, are read from the ledger, so a report takes no longer as the ledger grows.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from django.db.models import Count, Q, QuerySet, Sum
from django.db.models.functions import Trunc

from tokenloft_apps.usage.models import IS_CLOSED, TOKEN_COLUMNS, Entry, Rollup
from tokenloft_apps.usage.rollups import DAY, HOUR, MINUTE, WIDTHS

_UNITS = {MINUTE: "minute", HOUR: "hour", DAY: "day"}


def floor_to(second: int, width: int) -> int:
    return second - second % width


def ceil_to(second: int, width: int) -> int:
    return floor_to(second + width - 1, width)


def started_within(start: int, end: int) -> Q:
    return Q(started_at__gte=datetime.fromtimestamp(start, UTC), started_at__lt=datetime.fromtimestamp(end, UTC))


def sum_usage(start: int, end: int, width: int, matching: Q, columns: Sequence[str]) -> list[Rollup]:
    """Unsaved roll-ups of `width` seconds, in which only `columns` are told apart. Several may share all of them."""
    entries = Entry.objects.filter(IS_CLOSED, matching)

    def summed(rows: QuerySet[Any], requests: Count | Sum) -> Any:
        groups = rows.annotate(bucket=Trunc("started_at", _UNITS[width], tzinfo=UTC)).values("bucket", *columns)
        return groups.annotate(sum_requests=requests, **{f"sum_{name}": Sum(name) for name in TOKEN_COLUMNS})

    whole_minutes = started_within(ceil_to(start, MINUTE), floor_to(end, MINUTE))
    parts = [summed(entries.filter(whole_minutes, rolled_up=False), Count("id"))]
    for seconds, span in _cover(start, end, [each for each in WIDTHS if each <= width]):
        if seconds:
            parts.append(summed(Rollup.objects.filter(matching, span, seconds=seconds), Sum("requests")))
        else:
            parts.append(summed(entries.filter(span), Count("id")))
    # One statement sees one snapshot, so an entry that is being rolled up is neither missed nor counted twice.
    return [
        Rollup(started_at=row.pop("bucket"), **{name.removeprefix("sum_"): value for name, value in row.items()})
        for row in parts[0].union(*parts[1:], all=True)
    ]


def _cover(start: int, end: int, widths: Sequence[int]) -> Iterator[tuple[int | None, Q]]:
    """Spans that tile the range, each with the widest roll-up that fits it, or None for less than a minute."""
    if start >= end:
        return
    if not widths:
        yield None, started_within(start, end)
        return
    *narrower, width = widths
    first, last = ceil_to(start, width), floor_to(end, width)
    if first >= last:
        yield from _cover(start, end, narrower)
    else:
        yield from _cover(start, first, narrower)
        yield width, started_within(first, last)
        yield from _cover(last, end, narrower)
