"""Refusals that need no transaction, so that a key at its limit costs little however often it asks."""

import time
from typing import NamedTuple

from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.registry.prices import Prices
from tokenloft_apps.tenants.caller import Caller, Limits
from tokenloft_apps.usage import ledger
from tokenloft_apps.usage.books import Books, Needs
from tokenloft_apps.usage.budgets import day_of
from tokenloft_apps.usage.ledger import AdmissionRequest

TRUSTED_SECONDS = 1.0
TRUSTED_SECONDS_FOR_HOLDS = 0.05  # a slot or a grant comes back whenever a request ends, on any replica


class _Remembered(NamedTuple):
    books: Books
    at: float


_remembered: dict[str, dict[str, _Remembered]] = {}  # by project and key


def remember(key_id: str, books: Books) -> None:
    """`books` have just refused a request of this key."""
    _remembered.setdefault(books.project_id, {})[key_id] = _Remembered(books, time.monotonic())


def forget(project_id: str) -> None:
    _remembered.pop(project_id, None)


def refuse_again(caller: Caller, request: AdmissionRequest, first_tokens: int) -> None:
    """Raises if the books that last refused this key would refuse this request too, now that rates have drained."""
    if (found := _remembered.get(caller.project_id or "", {}).get(caller.key_id)) is None:
        return
    books, age, now = found.books, time.monotonic() - found.at, timezone.now()
    if age > TRUSTED_SECONDS or books.limits[caller.key_id] != caller.limits_by_owner() or books.today != day_of(now):
        del _remembered[books.project_id][caller.key_id]
    elif prices := books.prices.get(request.model):
        books.now = now.timestamp()
        try:
            ledger.require_room(books, caller.key_id, prices, request.batch, request.prompt_tokens, first_tokens)
        except ApiError as refusal:
            has_known_end = "retry-after-ms" in refusal.headers or "x-should-retry" in refusal.headers
            if has_known_end or age < TRUSTED_SECONDS_FOR_HOLDS:
                raise


async def require_admissible(caller: Caller) -> None:
    """Raises what a request of one token for the cheapest model would be refused with. It takes no lock."""
    if caller.key_limits != Limits() or caller.project_limits != Limits():
        await database.read(_require_admissible, caller)


def _require_admissible(caller: Caller) -> None:
    needs = Needs(key_ids={caller.key_id})
    needs.days.add(needs.today)
    served = (model.prices for model in ServedModel.objects.all())
    cheapest = min(served, key=lambda prices: prices.highest_cost(1, 0), default=Prices())
    ledger.require_room(Books(caller.project_id or "", needs, lock=False), caller.key_id, cheapest, False, 1, 0)
