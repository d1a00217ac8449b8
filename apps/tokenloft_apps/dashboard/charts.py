"""Usage over a range of time, summed for the overview's charts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from django.db.models import Q

from tokenloft_apps.registry.models import PRICE_COLUMNS
from tokenloft_apps.registry.prices import dollars
from tokenloft_apps.tenants.models import ApiKey, Project
from tokenloft_apps.usage.models import Rollup
from tokenloft_apps.usage.reports import floor_to, sum_usage

MOST_SERIES = 6  # beyond that, the smallest are drawn as one
FAILURES = ("error", "interrupted")


@dataclass
class Sums:
    requests: int = 0
    tokens: int = 0
    cost: int = 0
    errors: int = 0
    timed_requests: int = 0
    first_token_ms: int = 0
    duration_ms: int = 0

    @classmethod
    def of(cls, row: Rollup) -> "Sums":
        errors, tokens = row.requests * (row.outcome in FAILURES), row.prompt_tokens + row.generated_tokens
        return cls(row.requests, tokens, row.cost, errors, row.timed_requests, row.first_token_ms, row.duration_ms)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def mean_first_token_ms(self) -> float | None:
        return self.first_token_ms / self.timed_requests if self.timed_requests else None

    @property
    def mean_duration_ms(self) -> float | None:
        return self.duration_ms / self.timed_requests if self.timed_requests else None


class Group(NamedTuple):
    id: str
    name: str
    total: Sums
    by_bucket: dict[int, Sums]


MEASURES: dict[str, Callable[[Sums], float | None]] = {
    "tokens": lambda sums: sums.tokens,
    "requests": lambda sums: sums.requests,
    "cost": lambda sums: float(dollars(sums.cost)),
    "errors": lambda sums: sums.errors,
    "first_token": lambda sums: sums.mean_first_token_ms,
    "duration": lambda sums: sums.mean_duration_ms,
}


def groups_of(start: int, end: int, width: int, matching: Q, column: str) -> list[Group]:
    """One for each value of `column`, with the most tokens first."""
    sums: dict[str, dict[int, Sums]] = defaultdict(lambda: defaultdict(Sums))
    for row in sum_usage(start, end, width, matching, [column, "outcome", *PRICE_COLUMNS]):
        sums[getattr(row, column)][int(row.started_at.timestamp())] += Sums.of(row)
    names = _names(column, list(sums))
    groups = [Group(each, names.get(each, each), sum(sums[each].values(), Sums()), sums[each]) for each in sums]
    return sorted(groups, key=lambda group: (-group.total.tokens, group.name))


def chart_data(start: int, end: int, width: int, groups: list[Group]) -> dict[str, Any]:
    """For overview.js."""
    buckets = range(floor_to(start, width), end, width)
    lines = [(group.name, [group.by_bucket.get(bucket, Sums()) for bucket in buckets]) for group in groups]
    if len(lines) > MOST_SERIES:
        rest = [sums for _, sums in lines[MOST_SERIES - 1 :]]
        lines[MOST_SERIES - 1 :] = [(f"{len(rest)} others", [sum(each, Sums()) for each in zip(*rest, strict=True)])]
    series = [
        {"name": name, **{measure: list(map(read, sums)) for measure, read in MEASURES.items()}} for name, sums in lines
    ]
    return {"buckets": list(buckets), "width": width, "series": series}


def _names(column: str, ids: list[str]) -> dict[str, str]:
    if column == "project_id":
        return {project.id: project.name for project in Project.objects.in_bulk(ids).values()}
    if column == "key_id":
        keys = ApiKey.objects.select_related("project").in_bulk(ids).values()
        return {key.id: f"{key.project}: {key.name}" for key in keys}
    return {}
