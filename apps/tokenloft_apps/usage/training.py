"""A fine-tuning job's tokens: all of them are held before it starts, and those that it trained on are billed.

Call these in the transaction that changes the job. They take the project's lock.
"""

from django.utils import timezone

from tokenloft_apps.registry.services import training_price_of
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.models import ApiKey
from tokenloft_apps.usage.budgets import Amount, Budgets, charge
from tokenloft_apps.usage.ledger import Outcome, _lock_project
from tokenloft_apps.usage.models import Entry, Reservation


def reserve_training(key_id: str, job_id: str, model: str, adapter: str, tokens: int) -> int:
    """Returns the reservation's id. Raises ApiError if a budget is too small."""
    caller = caller_of(ApiKey.objects.select_related("project").get(id=key_id))
    _lock_project(id=caller.project_id)
    held = Reservation(
        started_at=timezone.now(),
        job_id=job_id,
        project_id=caller.project_id or "",
        key_id=key_id,
        model=model,
        adapter=adapter,
        tokens=tokens,
        price=training_price_of(model),
    )
    entry, amount = _entry_for(held), Amount(tokens, tokens * held.price)
    Budgets(caller, entry).require(amount)
    charge(entry, amount)
    held.save()
    return held.id


def settle_training(reservation_id: int, trained_tokens: int, outcome: Outcome) -> None:
    """Does nothing the second time. A job that trained on nothing leaves no entry."""
    reservations = Reservation.objects.filter(id=reservation_id)
    _lock_project(id__in=reservations.values("project_id"))
    if (held := reservations.first()) is None:
        return
    entry = _entry_for(held)
    entry.outcome, entry.prompt_tokens = outcome, min(trained_tokens, held.tokens)
    entry.duration_ms = max(round((timezone.now() - held.started_at).total_seconds() * 1000), 0)
    unused = held.tokens - entry.prompt_tokens
    charge(entry, Amount(-unused, -unused * held.price))
    held.delete()
    if entry.prompt_tokens:
        entry.save()


def _entry_for(held: Reservation) -> Entry:
    """Trained tokens stand in the ledger as prompt tokens, and their price as the input price."""
    return Entry(
        started_at=held.started_at,
        request_id=held.job_id,
        kind="training",
        project_id=held.project_id,
        key_id=held.key_id,
        model=held.model,
        adapter=held.adapter,
        input_price=held.price,
    )
