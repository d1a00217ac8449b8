"""How much of each limit a key or a project has used."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.http import HttpRequest
from django.utils import timezone
from django.utils.safestring import SafeString

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import is_operator
from tokenloft_apps.registry.prices import PICODOLLARS_PER_CENT
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.models import ApiKey, Project
from tokenloft_apps.usage import rates
from tokenloft_apps.usage.budgets import DAY, MONTH, Amount, tally_id, unpriced_warning
from tokenloft_apps.usage.models import Tally

NEARLY_SPENT = 0.75

_PASSING_LIMITS = {
    "requests_per_minute": "requests a minute",
    "tokens_per_minute": "tokens a minute",
    "concurrent_requests": "requests at once",
}


class Gauge(NamedTuple):
    owner: ApiKey | Project
    used: int
    limit: int
    unit: str
    is_money: bool = False

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 1.0

    def bar(self) -> SafeString:
        used, limit = (cells.money(each) if self.is_money else f"{each:,}" for each in (self.used, self.limit))
        tone: cells.Tone = "bad" if self.share >= 0.95 else "busy" if self.share >= NEARLY_SPENT else "good"
        return cells.meter(self.used, self.limit, f"{used} of {limit} {self.unit}", tone)


def budget_gauges(owners: Sequence[ApiKey | Project]) -> Iterator[Gauge]:
    now = timezone.now()
    tallies = Tally.objects.in_bulk([tally_id(owner.id, period, now) for owner in owners for period in (DAY, MONTH)])
    amounts = {name: Amount(tally.tokens, tally.cost) for name, tally in tallies.items()}
    for owner in owners:
        day, month = (amounts.get(tally_id(owner.id, period, now), Amount(0, 0)) for period in (DAY, MONTH))
        if owner.tokens_per_day is not None:
            yield Gauge(owner, day.tokens, owner.tokens_per_day, "tokens today")
        if owner.tokens_per_month is not None:
            yield Gauge(owner, month.tokens, owner.tokens_per_month, "tokens this month")
        if owner.spend_limit_cents is not None:
            yield Gauge(owner, month.cost, owner.spend_limit_cents * PICODOLLARS_PER_CENT, "this month", is_money=True)


def gauges_of(owner: ApiKey | Project) -> list[Gauge]:
    """One for each limit that is set."""
    gauges = []
    if limits := {name: limit for name in _PASSING_LIMITS if (limit := getattr(owner, name)) is not None}:
        in_use = rates.in_use(caller_of(owner if isinstance(owner, ApiKey) else ApiKey(project=owner)))
        for name, limit in limits.items():
            used = in_use["key" if isinstance(owner, ApiKey) else "project", name]
            gauges.append(Gauge(owner, round(used), limit, _PASSING_LIMITS[name]))
    return [*gauges, *budget_gauges([owner])]


def spend_warning(request: HttpRequest, *owners: ApiKey | Project) -> str | None:
    """A member is not told the names, since their project may be denied some of those models."""
    if all(owner.spend_limit_cents is None for owner in owners) or not (warning := unpriced_warning()):
        return None
    return warning if is_operator(request) else "Some models have no price, and a spend limit does not bound their use."


def fullest_bar(owner: ApiKey | Project) -> str:
    gauges = gauges_of(owner)
    return max(gauges, key=lambda gauge: gauge.share).bar() if gauges else "No limits"
