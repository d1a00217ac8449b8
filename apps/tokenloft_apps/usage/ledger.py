"""The three steps of a request's life: open its entry, change its grant, close it.

Tokens are charged when they are granted, before they are generated, and what is not used is given back. So a tally
always equals the closed entries plus the open ones' prompts and grants, and a crash cannot lose a token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from django.db import connection, transaction

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.prices import Prices
from tokenloft_apps.usage.allowances import Demand
from tokenloft_apps.usage.books import Books, Ending, Labels, Needs, OpenEntry
from tokenloft_apps.usage.budgets import Amount, Budgets
from tokenloft_apps.usage.models import label
from tokenloft_apps.usage.rates import Rates, require_free_slot, require_no_zero

Outcome = Literal["completed", "cancelled", "error", "interrupted"]
Result_co = TypeVar("Result_co", covariant=True)

SCARCE_SHARE = 4  # one grant takes at most a quarter of what a budget has left, so neighbours still get in


@dataclass(frozen=True, kw_only=True)
class AdmissionRequest:
    request_id: str
    kind: Literal["completions", "embeddings", "unbilled"]  # the last takes a slot, and leaves no entry behind
    model: str
    adapter: str | None = None
    prompt_tokens: int  # each prompt once, whatever n
    max_tokens: tuple[int, ...] = ()  # one for each sequence in the engine
    batch: bool = False
    user: str = ""
    reply_id: str | None = None


class EntryRef(NamedTuple):
    project_id: str
    key_id: str
    id: int


class Admission(NamedTuple):
    entry: EntryRef
    day: str
    granted_tokens: int
    headers: dict[str, str]


class Grant(NamedTuple):
    tokens: int
    reclaimable: int = 0  # with no tokens: not 0 while open entries hold enough that they may yet give back


class Step(Protocol[Result_co]):
    def add_needs(self, needs: Needs) -> None: ...

    def apply(self, books: Books) -> Result_co:
        """Touches no database. It runs again if its transaction must be tried again."""


@dataclass(slots=True)
class Opening:
    key_id: str
    request: AdmissionRequest
    demand: Demand
    server_id: str
    is_withdrawn: bool = False  # set if the client hangs up while this waits its turn
    entry: EntryRef | None = None  # what it wrote, even if the commit then failed
    refused_by: Books | None = None

    def add_needs(self, needs: Needs) -> None:
        needs.key_ids.add(self.key_id)
        needs.days.add(needs.today)
        needs.models.add(self.request.model)
        needs.new_entries += 1

    def apply(self, books: Books) -> Admission | ApiError:
        request, self.entry = self.request, None
        if self.is_withdrawn:
            return ApiError(499, "The client hung up.")
        prices = books.prices[request.model]
        entry = OpenEntry(0, self.key_id, books.today, request.kind, request.batch, prices, request.prompt_tokens)
        budgets, rates = books.budgets(self.key_id, entry.day, prices), books.rates(entry)
        try:
            _require_room(books, entry, min(self.demand.tokens, 1), budgets, rates)
        except ApiError as refusal:
            self.refused_by = books
            return refusal.with_traceback(None)

        entry.granted_tokens = _offer(self.demand, budgets.affordable_tokens(after=entry.charged))
        user = label(request.user) or None
        books.open(
            entry,
            Labels(request.request_id, self.server_id, request.model, request.adapter or "", user, request.reply_id),
        )
        rates.take(requests=1, tokens=entry.prompt_tokens)
        self.entry = EntryRef(books.project_id, self.key_id, entry.id)
        return Admission(self.entry, entry.day, entry.granted_tokens, rates.headers())


@dataclass(slots=True)
class Regrant:
    """Gives back all of the grant but `kept_tokens`, and draws more, within the limits as they are now."""

    entry: EntryRef
    day: str
    generated_tokens: int
    kept_tokens: int
    demand: Demand

    def add_needs(self, needs: Needs) -> None:
        needs.key_ids.add(self.entry.key_id)
        needs.days.add(self.day)
        needs.entry_ids.add(self.entry.id)

    def apply(self, books: Books) -> Grant | None:
        """None if the entry was closed as interrupted."""
        if (entry := books.entries.get(self.entry.id)) is None:
            return None
        books.rates(entry).take(tokens=self.generated_tokens - entry.generated_tokens)
        returned = entry.generation(self.kept_tokens - entry.granted_tokens)
        affordable = books.budgets(entry.key_id, entry.day, entry.prices).affordable_tokens(after=returned)
        tokens = _offer(self.demand, affordable)
        books.regrant(entry, self.kept_tokens + tokens, self.generated_tokens)
        if tokens or not self.demand.tokens:
            return Grant(tokens)
        return Grant(0, books.budgets(entry.key_id, entry.day, entry.prices).reclaimable())


@dataclass(slots=True)
class Closing:
    entry: EntryRef
    outcome: Outcome
    generated_tokens: int | None = None  # None if its server died: then the whole grant counts
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    first_token_ms: int | None = None
    duration_ms: int | None = None
    queue_ms: int | None = None
    code: str | None = None
    is_delivered: bool = False  # a batch line is billed only if its answer is stored in the same transaction

    def add_needs(self, needs: Needs) -> None:
        needs.key_ids.add(self.entry.key_id)
        needs.entry_ids.add(self.entry.id)

    def apply(self, books: Books) -> bool:
        """Returns whether it billed. Does nothing the second time."""
        if (entry := books.entries.get(self.entry.id)) is None:
            return False
        if entry.kind == "unbilled" or (entry.batch and not self.is_delivered):
            books.close(entry, None)
            return False
        generated = entry.granted_tokens if self.generated_tokens is None else self.generated_tokens
        prompt = entry.prompt_tokens if self.prompt_tokens is None else min(self.prompt_tokens, entry.prompt_tokens)
        cached = min(self.cached_tokens, prompt)  # the engine may count a prompt's hits once for each of its n choices
        if self.generated_tokens is not None:
            books.rates(entry).take(tokens=prompt + generated - entry.prompt_tokens - entry.generated_tokens)
        times = self.first_token_ms, self.duration_ms, self.queue_ms
        books.close(entry, Ending(self.outcome, prompt, cached, generated, *times, self.code))
        return True


def transact(project_id: str, steps: Sequence[Step[Any]], timeouts: Sequence[str] = ()) -> list[Any]:
    """Applies the steps in order, and returns their results. It must be all that its transaction does."""
    needs = Needs()
    for step in steps:
        step.add_needs(needs)
    books = Books(project_id, needs, timeouts)
    results = [step.apply(books) for step in steps]
    books.write(commit=True)
    return results


def deliver(closing: Closing, store: Callable[[], bool], timeouts: Sequence[str] = ()) -> bool:
    """Stores a batch line's answer and bills the line, or does neither. It must be all that its transaction does."""
    if connection.vendor == "postgresql":  # `store` must not wait long for its own locks either
        with connection.cursor() as cursor:
            cursor.execute("; ".join(timeouts))
    is_stored, needs = store(), Needs()  # first, so that the project's lock is not held meanwhile
    closing.add_needs(needs)
    books = Books(closing.entry.project_id, needs)
    if closing.entry.id not in books.entries:
        transaction.set_rollback(True)
        return False
    is_billed = replace(closing, is_delivered=is_stored).apply(books)
    books.write(commit=True)
    return is_billed


def require_room(books: Books, key_id: str, prices: Prices, batch: bool, prompt_tokens: int, first_tokens: int) -> None:
    """Raises what an `Opening` would be refused with. It changes nothing."""
    entry = OpenEntry(0, key_id, books.today, "", batch, prices, prompt_tokens)
    _require_room(books, entry, first_tokens, books.budgets(key_id, entry.day, prices), books.rates(entry))


def _require_room(books: Books, entry: OpenEntry, first_tokens: int, budgets: Budgets, rates: Rates) -> None:
    """In this order, so that the refusal is the one that lasts longest."""
    limits = books.limits[entry.key_id]
    least = Amount(entry.prompt_tokens + first_tokens, entry.prices.highest_cost(entry.prompt_tokens, first_tokens))
    try:
        require_no_zero(limits)
        rates.require_possible(requests=1, tokens=least.tokens)
        budgets.require(least)
        require_free_slot(limits, entry.batch, books.slots)
        rates.require(requests=1, tokens=least.tokens)
    except ApiError as refusal:
        refusal.headers |= rates.headers()
        raise


def _offer(demand: Demand, affordable: int | None) -> int:
    if affordable is None:
        return demand.tokens
    return min(demand.tokens, affordable, max(affordable // SCARCE_SHARE, demand.sequences))
