"""Daily and monthly budgets of tokens and money. A request counts wholly in the UTC day that admitted it."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from django.db.models import F
from django.utils import timezone

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.registry.prices import PICODOLLARS_PER_CENT, dollars
from tokenloft_apps.tenants.caller import Caller, Owner
from tokenloft_apps.tenants.models import MAX_SPEND_CENTS
from tokenloft_apps.usage import counters
from tokenloft_apps.usage.models import IS_OPEN, Entry, Tally

DAY, MONTH = "%Y-%m-%d", "%Y-%m"


class LimitError(ApiError):
    """A refusal by one of a key's or a project's limits."""

    def __init__(
        self, owner: Owner, name: str, message: str, *, code: str = "rate_limit_exceeded", **more: Any
    ) -> None:
        super().__init__(429, message, code=code, **more)
        self.limit = f"{owner}.{name}"


class Amount(NamedTuple):
    tokens: int
    cost: int


def tally_id(subject_id: str, period: str, moment: datetime) -> str:
    return f"{moment.astimezone(UTC):{period}}/{subject_id}"


def tally_ids(entry: Entry) -> list[str]:
    subjects = (entry.key_id, entry.project_id)
    return [tally_id(subject, period, entry.started_at) for subject in subjects for period in (DAY, MONTH)]


def charge(entry: Entry, amount: Amount) -> None:
    """Add to the entry's four tallies, also those with no limit: one may be set later in the day."""
    if any(amount):
        counters.add_to_tallies(tally_ids(entry), amount.tokens, amount.cost)


@dataclass
class Budget:
    owner: Owner
    name: Literal["tokens_per_day", "tokens_per_month", "spend_limit"]
    tally_id: str
    limit: int
    used: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.used

    def share_of(self, amount: Amount) -> int:
        return amount.cost if self.name == "spend_limit" else amount.tokens

    def spell(self, quantity: int) -> str:
        return f"${dollars(quantity).normalize():f}" if self.name == "spend_limit" else f"{quantity:,} tokens"


class Budgets:
    """The budgets that an entry draws on, as they stand. Use it under the project's lock."""

    def __init__(self, caller: Caller, entry: Entry) -> None:
        self._entry = entry
        self._budgets = list(_budgets_of(caller, entry))
        tallies = counters.read_tallies([budget.tally_id for budget in self._budgets])
        for budget in self._budgets:
            budget.used = budget.share_of(Amount(*tallies.get(budget.tally_id, (0, 0))))

    def affordable_tokens(self, *, after: Amount) -> int | None:
        """How many more tokens may be generated once `after` is charged. None if there is no bound."""
        one = Amount(1, self._entry.output_price)
        counts = [
            max(budget.left - budget.share_of(after), 0) // budget.share_of(one)
            for budget in self._budgets
            if budget.share_of(one)
        ]
        return min(counts, default=None)

    def require(self, need: Amount) -> None:
        if not (short := self._short_of(need)):
            return
        for budget, held in short:
            if budget.left + held < budget.share_of(need):
                raise _spent(budget, held, need)
        budget, _ = short[0]
        message = f"Running requests hold the rest of this {budget.owner}'s {budget.name}, and may give some back."
        raise ApiError(429, message, code="rate_limit_exceeded", headers={"retry-after": "1"})

    def reclaimable_for(self, need: Amount) -> int:
        """What open entries hold of the budgets that are too short for `need`; 0 if all of it would not be enough."""
        short = self._short_of(need)
        if any(budget.left + held < budget.share_of(need) for budget, held in short):
            return 0
        return sum(held for _, held in short)

    def _short_of(self, need: Amount) -> list[tuple[Budget, int]]:
        """Each budget that cannot pay, with how much of it is granted and not yet generated."""
        short = [each for each in self._budgets if each.share_of(need) > max(each.left, 0)]
        if not short:
            return []
        holders = Entry.objects.filter(
            IS_OPEN, project_id=self._entry.project_id, granted_tokens__gt=F("generated_tokens")
        )
        holds = [(tally_ids(entry), _unused(entry)) for entry in holders]
        return [(each, sum(each.share_of(held) for ids, held in holds if each.tally_id in ids)) for each in short]


def _unused(entry: Entry) -> Amount:
    tokens = entry.granted_tokens - entry.generated_tokens
    return Amount(tokens, tokens * entry.output_price)


def _budgets_of(caller: Caller, entry: Entry) -> Iterator[Budget]:
    for owner, subject_id, limits in caller.limits_by_owner():
        day, month = (tally_id(subject_id, period, entry.started_at) for period in (DAY, MONTH))
        if limits.tokens_per_day is not None:
            yield Budget(owner, "tokens_per_day", day, limits.tokens_per_day)
        if limits.tokens_per_month is not None:
            yield Budget(owner, "tokens_per_month", month, limits.tokens_per_month)
        if any(entry.prices):  # with no limit set, the highest possible one keeps the tally from overflowing
            cents = MAX_SPEND_CENTS if limits.spend_limit_cents is None else limits.spend_limit_cents
            yield Budget(owner, "spend_limit", month, cents * PICODOLLARS_PER_CENT)


def _spent(budget: Budget, held: int, need: Amount) -> ApiError:
    needed, left = budget.share_of(need), max(budget.left + held, 0)
    message = f"This request needs at least {budget.spell(needed)}, and this {budget.owner}'s {budget.name} "
    if needed > budget.limit:
        message += f"is {budget.spell(budget.limit)}, so it can never fit. Shorten the prompt or raise the limit."
    else:
        period = "day" if budget.name == "tokens_per_day" else "month"
        message += f"of {budget.spell(budget.limit)} has {budget.spell(left)} left until the next UTC {period}."
    return ApiError(429, message, code=budget.name, kind="insufficient_quota", headers={"x-should-retry": "false"})


def is_spend_limit_reached(subject_id: str, cents: int) -> bool:
    """Whether what is left this month is too little for one token in and one out of some model."""
    tally = Tally.objects.filter(id=tally_id(subject_id, MONTH, timezone.now())).first()
    left = cents * PICODOLLARS_PER_CENT - (tally.cost if tally else 0)
    return left <= 0 or any(left < model.prices.highest_cost(1, 1) for model in ServedModel.objects.all())


def unpriced_warning() -> str | None:
    """For whoever sets a spend limit."""
    if not (names := [model.name for model in ServedModel.objects.order_by("name") if not any(model.prices)]):
        return None
    return f"A spend limit does not bound the use of a model that has no price. These have none: {', '.join(names)}."
