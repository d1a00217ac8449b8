"""Sums over a range of time, exact to the second and up to the last finished request.

The range is covered by as few roll-ups as possible. Only its ragged ends, and the entries that are not yet rolled
up, are read from the ledger, so a report takes no longer as the ledger grows.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from django.db.models import Aggregate, Count, Q, QuerySet, Sum
from django.db.models.functions import Trunc

from tokenloft_apps.usage.models import IS_CLOSED, SUM_COLUMNS, TIME_COLUMNS, TOKEN_COLUMNS, Entry, Rollup
from tokenloft_apps.usage.rollups import DAY, HOUR, MINUTE, WIDTHS

_UNITS = {MINUTE: "minute", HOUR: "hour", DAY: "day"}
_OF_ROLLUPS = {name: Sum(name) for name in SUM_COLUMNS}
_OF_ENTRIES = {
    "requests": Count("id"),
    **{name: Sum(name) for name in TOKEN_COLUMNS},
    "timed_requests": Count("first_token_ms"),
    **{name: Sum(name, filter=Q(first_token_ms__isnull=False), default=0) for name in TIME_COLUMNS},
}


def floor_to(second: int, width: int) -> int:
    return second - second % width


def ceil_to(second: int, width: int) -> int:
    return floor_to(second + width - 1, width)


def started_within(start: int, end: int) -> Q:
    return Q(started_at__gte=datetime.fromtimestamp(start, UTC), started_at__lt=datetime.fromtimestamp(end, UTC))


def sum_usage(start: int, end: int, width: int, matching: Q, columns: Sequence[str]) -> list[Rollup]:
    """Unsaved roll-ups of `width` seconds, in which only `columns` are told apart. Several may share all of them."""
    entries = Entry.objects.filter(IS_CLOSED, matching)

    def summed(rows: QuerySet[Any], sums: Mapping[str, Aggregate]) -> Any:
        groups = rows.annotate(bucket=Trunc("started_at", _UNITS[width], tzinfo=UTC)).values("bucket", *columns)
        return groups.annotate(**{f"sum_{name}": sums[name] for name in SUM_COLUMNS})

    whole_minutes = started_within(ceil_to(start, MINUTE), floor_to(end, MINUTE))
    parts = [summed(entries.filter(whole_minutes, rolled_up=False), _OF_ENTRIES)]
    for seconds, span in _cover(start, end, [each for each in WIDTHS if each <= width]):
        if seconds:
            parts.append(summed(Rollup.objects.filter(matching, span, seconds=seconds), _OF_ROLLUPS))
        else:
            parts.append(summed(entries.filter(span), _OF_ENTRIES))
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
