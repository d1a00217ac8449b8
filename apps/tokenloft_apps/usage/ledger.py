"""The three transactions of a request's life: open its entry, change its grant, close it.

Tokens are charged when they are granted, before they are generated, and what is not used is given back. So a tally
always equals the closed entries plus the open ones' prompts and grants, and a crash cannot lose a token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from django.db import connection
from django.utils import timezone

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.services import prices_of
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.tenants.models import ApiKey, Project
from tokenloft_apps.usage import leases
from tokenloft_apps.usage.allowances import Demand
from tokenloft_apps.usage.budgets import Amount, Budgets, charge
from tokenloft_apps.usage.models import IS_OPEN, Entry, label
from tokenloft_apps.usage.rates import Rates, require_free_slot

Outcome = Literal["completed", "cancelled", "error", "interrupted"]

SCARCE_SHARE = 4  # one grant takes at most a quarter of what a budget has left, so neighbours still get in


@dataclass(frozen=True, kw_only=True)
class AdmissionRequest:
    request_id: str
    kind: Literal["completions", "embeddings", "unbilled"]
    model: str
    adapter: str | None = None
    prompt_tokens: int  # each prompt once, whatever n
    max_tokens: tuple[int, ...] = ()  # one for each sequence in the engine
    batch: bool = False
    user: str = ""
    reply_id: str | None = None


class Admission(NamedTuple):
    entry_id: int
    granted_tokens: int
    headers: dict[str, str]


class Grant(NamedTuple):
    tokens: int
    reclaimable: int = 0  # with no tokens: not 0 while open entries hold enough that they may yet give back


@dataclass(frozen=True)
class Closing:
    entry_id: int
    outcome: Outcome
    caller: Caller | None = None  # None if its server died
    generated_tokens: int | None = None  # None if its server died: then the whole grant counts
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    first_token_ms: int | None = None
    duration_ms: int | None = None
    queue_ms: int | None = None
    code: str | None = None
    store: Callable[[], bool] | None = None  # stores a batch line's answer, and says whether it did


def open_entry(caller: Caller, request: AdmissionRequest, demand: Demand, server_id: str) -> Admission:
    caller.require_scope(None)
    _lock_project(id=caller.project_id)
    entry = Entry(
        started_at=timezone.now(),
        request_id=request.request_id,
        server_id=server_id,
        kind=request.kind,
        project_id=caller.project_id or "",
        key_id=caller.key_id,
        model=request.model,
        adapter=request.adapter or "",
        prompt_tokens=request.prompt_tokens,
        batch=request.batch,
        end_user=label(request.user) or None,
        reply_id=request.reply_id,
    )
    entry.prices = prices_of(request.model)
    budgets, rates = Budgets(caller, entry), Rates(caller, entry.started_at, entry.batch)
    least = _reserved(entry, granted_tokens=min(demand.tokens, 1))
    try:
        rates.require_possible(requests=1, tokens=least.tokens)
        budgets.require(least)
        require_free_slot(caller, entry)
        rates.require(requests=1, tokens=least.tokens)
    except ApiError as refusal:
        refusal.headers |= rates.headers()
        raise

    entry.granted_tokens = _offer(demand, budgets.affordable_tokens(after=_reserved(entry, 0)))
    entry.save(force_insert=True)
    charge(entry, _reserved(entry, entry.granted_tokens))
    leases.take(entry, caller)
    rates.take(requests=1, tokens=entry.prompt_tokens)
    return Admission(entry.id, entry.granted_tokens, rates.headers())


def regrant(entry_id: int, generated_tokens: int, kept_tokens: int, demand: Demand) -> Grant | None:
    """Give back all of the grant but `kept_tokens`, and draw more. None if the entry was closed as interrupted."""
    if (entry := _locked_open_entry(entry_id)) is None:
        return None
    # Read anew, so that a limit that was lowered also binds the requests that are running.
    caller = caller_of(ApiKey.objects.select_related("project").get(id=entry.key_id))
    Rates(caller, timezone.now(), entry.batch).take(tokens=generated_tokens - entry.generated_tokens)
    budgets = Budgets(caller, entry)
    returned = _generation(entry, kept_tokens - entry.granted_tokens)
    tokens = _offer(demand, budgets.affordable_tokens(after=returned))
    charge(entry, _generation(entry, kept_tokens + tokens - entry.granted_tokens))
    Entry.objects.filter(id=entry_id).update(granted_tokens=kept_tokens + tokens, generated_tokens=generated_tokens)
    if tokens or not demand.tokens:
        return Grant(tokens)
    return Grant(0, Budgets(caller, entry).reclaimable_for(_generation(entry, 1)))


def close_entry(closing: Closing) -> bool:
    """Returns whether it billed. Does nothing the second time."""
    if (entry := _locked_open_entry(closing.entry_id)) is None:
        return False
    leases.give_back(entry)
    reserved = _reserved(entry, entry.granted_tokens)
    if entry.kind == "unbilled" or (entry.batch and not (closing.store and closing.store())):
        charge(entry, Amount(-reserved.tokens, -reserved.cost))
        entry.delete()
        return False

    generated = entry.granted_tokens if closing.generated_tokens is None else closing.generated_tokens
    prompt = entry.prompt_tokens if closing.prompt_tokens is None else min(closing.prompt_tokens, entry.prompt_tokens)
    cached = min(closing.cached_tokens, prompt)  # the engine may count a prompt's hits once for each of its n choices

    cost = entry.prices.cost(prompt, cached, generated)
    charge(entry, Amount(prompt + generated - reserved.tokens, cost - reserved.cost))
    if closing.caller:
        uncounted = prompt + generated - entry.prompt_tokens - entry.generated_tokens
        Rates(closing.caller, timezone.now(), entry.batch).take(tokens=uncounted)
    Entry.objects.filter(id=entry.id).update(
        server_id=None,
        outcome=closing.outcome,
        prompt_tokens=prompt,
        cached_tokens=cached,
        generated_tokens=generated,
        first_token_ms=closing.first_token_ms,
        duration_ms=closing.duration_ms,
        queue_ms=closing.queue_ms,
        code=closing.code,
    )
    return True


def _offer(demand: Demand, affordable: int | None) -> int:
    if affordable is None:
        return demand.tokens
    return min(demand.tokens, affordable, max(affordable // SCARCE_SHARE, demand.sequences))


def _reserved(entry: Entry, granted_tokens: int) -> Amount:
    return Amount(entry.prompt_tokens + granted_tokens, entry.prices.highest_cost(entry.prompt_tokens, granted_tokens))


def _generation(entry: Entry, tokens: int) -> Amount:
    return Amount(tokens, tokens * entry.output_price)


def _locked_open_entry(entry_id: int) -> Entry | None:
    entry = Entry.objects.filter(IS_OPEN, id=entry_id)
    _lock_project(id__in=entry.values("project_id"))
    return next(iter(entry), None)


def _lock_project(**lookup: object) -> None:
    """One lock covers all of a project's counters. On SQLite the transaction already holds the only lock."""
    if connection.features.has_select_for_update:
        list(Project.objects.filter(**lookup).select_for_update(no_key=True).values_list("id"))
