"""Decides what each step computes.

There is no prefill mode and no decode mode: a sequence has uncomputed tokens, and a step spends one budget on them.
Sequences that lack a single token come first. The rest of the budget goes to the tenants that are owed most.
Background sequences are scheduled by the same rules, on what is left after that.
"""

from collections.abc import Collection, Iterator
from itertools import chain

from tokenloft_engine.scheduling.adapter_slots import AdapterSlots
from tokenloft_engine.scheduling.fairness import LEAD, Account, Accounts
from tokenloft_engine.scheduling.page_pool import PagePool
from tokenloft_engine.scheduling.sequence import Chunk, Sequence
from tokenloft_engine.scheduling.state_slots import StateSlots


def max_running_for(max_sequences: int, max_tokens: int) -> int:
    """Keeps one token of the budget free, so that a new prompt can start when every sequence is decoding."""
    return min(max_sequences, max(1, max_tokens - 1))


class Scheduler:
    """Every sequence must fit the pool by itself, and an indivisible one the token budget too."""

    def __init__(
        self,
        pool: PagePool,
        slots: AdapterSlots,
        max_sequences: int,
        max_tokens: int,
        free_rows: int = 0,
        states: PagePool | None = None,
    ) -> None:
        """`free_rows` is how many tokens a step computes in the time that it takes just to read the weights.

        `states` is for a model with recurrent layers, and has at least two slots for each running sequence.
        """
        self._states = states and StateSlots(states, pool.page_size)
        self.pool, self.slots, self.max_tokens, self.free_rows = pool, slots, max_tokens, min(free_rows, max_tokens)
        self.max_running = max_running_for(max_sequences, max_tokens)
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self._foreground, self._background = Accounts(), Accounts()
        self._parked: set[Sequence] = set()  # paused and pre-empted: they must not hold up their tenant's queue
        self._scheduled: dict[Sequence, Chunk] = {}
        self._pages_in_progress: set[bytes] = set()

    @property
    def running(self) -> list[Sequence]:
        return self._foreground.running + self._background.running

    @property
    def only_background(self) -> bool:
        return not self._foreground.busy

    def add(self, sequence: Sequence) -> None:
        if sequence.paused:
            self._parked.add(sequence)
        else:
            self._accounts(sequence).enqueue(sequence)

    def extend(self, sequence: Sequence, tokens: int) -> None:
        sequence.allowance += tokens
        if sequence in self._parked:
            self._parked.remove(sequence)
            self.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._parked:
            self._parked.remove(sequence)
        else:
            self._accounts(sequence).remove(sequence)
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        self._scheduled, self._pages_in_progress = {}, set()
        for accounts in self._foreground, self._background:
            for account in sorted(accounts, key=lambda account: account.standing):
                for sequence in list(account.running):
                    self._grow(sequence)
        self._share_out(self._foreground, self.max_tokens)
        if self._background.busy and not any(account.waiting for account in self._foreground):
            # More rows than the free ones would slow down somebody who is watching.
            self._share_out(self._background, self.free_rows - self._rows() if self._scheduled else self.max_tokens)
        return list(self._scheduled.values())

    def schedule_ahead(self, awaited: Collection[Sequence]) -> list[Chunk]:
        """Schedules as if each of these sequences already had the token that is being sampled for it."""
        for sequence in awaited:
            sequence.tokens.append(-1)
        chunks = self.schedule()
        for sequence in awaited:
            sequence.drop_last_token(self.pool.page_size)
        return chunks

    def move_to(self, pool: PagePool, states: PagePool | None = None) -> None:
        """Goes on with a new, empty cache."""
        for sequence in self.running:
            self._preempt(sequence)
        self.pool, self._states = pool, states and StateSlots(states, pool.page_size)

    def with_draft(self, chunk: Chunk, draft: tuple[int, ...]) -> Chunk:
        """Adds as much of a draft as fits the free pages: nobody is pre-empted for a guess."""
        pages = chunk.sequence.pages
        while self.pool.free and len(pages) < self.pool.pages_for(chunk.end + len(draft)):
            pages.append(self.pool.allocate())
        return chunk._replace(draft=draft[: len(pages) * self.pool.page_size - chunk.end])

    def record(self, chunk: Chunk) -> None:
        """Notes that a scheduled chunk has been computed."""
        sequence, size = chunk.sequence, self.pool.page_size
        sequence.computed = chunk.end
        self._accounts(sequence).charge(sequence, chunk.end)
        if self._states:
            self._states.advance(sequence)
        if sequence.divisible:
            for index in range(chunk.start // size, chunk.end // size):
                self.pool.publish(sequence.pages[index], sequence.page_hash(index, size))

    def _accounts(self, sequence: Sequence) -> Accounts:
        return self._background if sequence.request.background else self._foreground

    def _rows(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self._scheduled.values())

    def _share_out(self, accounts: Accounts, budget: int) -> None:
        by_standing = sorted(accounts, key=lambda account: account.standing)
        for sequence in (sequence for account in by_standing for sequence in account.running):
            if budget > 0 and sequence.uncomputed == 1 and self._ready(sequence):
                self._scheduled[sequence] = Chunk(sequence, sequence.computed, sequence.computed + 1)
                budget -= 1

        contenders = [account for account in accounts if account.waiting or account.running]
        newcomers = [account for account in contenders if not account.running]
        admit_up_to = float("inf")
        while budget > 0 and contenders:
            account = min(contenders, key=lambda account: account.standing)
            begun = (each for each in account.running if each not in self._scheduled and self._ready(each))
            chosen = next(begun, None)
            if chosen is None and account.counter <= admit_up_to:
                chosen = self._admit_one(account)
            if chosen is None:
                contenders.remove(account)
                if account.waiting:  # others may use what it cannot, but not for so long that it starves
                    admit_up_to = min(admit_up_to, account.counter + LEAD)
            elif not chosen.divisible and chosen.uncomputed > budget:
                break
            elif self._ready(chosen):
                budget -= self._spend(chosen, budget)
                if account in newcomers and not account.waiting:  # its first token must not wait for a flood's prompts
                    contenders = [each for each in contenders if each in newcomers]

    def _ready(self, sequence: Sequence) -> bool:
        # With overlap, a sequence can be wholly computed and still wait for its last result.
        lacks_work = sequence.computed == len(sequence.tokens)
        return not (lacks_work or sequence.paused) and self.slots.is_loaded(sequence.adapter_slot)

    def _spend(self, sequence: Sequence, budget: int) -> int:
        end, size = min(len(sequence.tokens), sequence.computed + budget), self.pool.page_size
        if self._states:
            end = self._states.chunk_end(sequence, end)
        self._scheduled[sequence] = Chunk(sequence, sequence.computed, end)
        self._accounts(sequence).charge(sequence, end)  # now, so that the next pick in this step sees it
        if sequence.divisible:
            filled = range(sequence.computed // size, end // size)
            self._pages_in_progress.update(sequence.page_hash(index, size) for index in filled)
        return end - sequence.computed

    def _grow(self, sequence: Sequence) -> None:
        """Finds a page for the newest token, at the cost of whoever is owed least: possibly this very sequence."""
        while (
            sequence.pages and len(sequence.pages) < self.pool.pages_for(len(sequence.tokens)) and not sequence.paused
        ):
            if self.pool.free:
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt((self._background if self._background.running else self._foreground).least_owed())

    def _admit_one(self, account: Account) -> Sequence | None:
        """Starts the tenant's next sequence. One with no adapter may pass those that only lack an adapter slot."""
        slots_are_taken = False
        for sequence in list(account.waiting):
            adapter = sequence.request.adapter
            if adapter and slots_are_taken:
                continue
            cached = list(self._cached_prefix(sequence))
            if None in cached:  # it is being computed in this very step, and can be shared in the next
                return None
            pages = [page for page in cached if page is not None]
            if self._states:
                pages = pages[: self._states.resumable_pages(sequence, len(pages))]
            if self._make_room(sequence, pages, account):
                self._start_running(sequence, pages)
                return sequence
            if self.slots.can_pin(adapter):
                return None
            slots_are_taken = True
        return None

    def _cached_prefix(self, sequence: Sequence) -> Iterator[int | None]:
        """The pages that need no computing; None for one that is in progress. The last token is always computed."""
        size = self.pool.page_size
        for index in range(int(min(len(sequence.tokens) - 1, sequence.needed_from)) // size):
            page_hash = sequence.page_hash(index, size)
            page = self.pool.find(page_hash)
            if page is not None or page_hash in self._pages_in_progress:
                yield page
            if page is None:
                return

    def _make_room(self, sequence: Sequence, cached: list[int], account: Account) -> bool:
        """Pre-empts as few as let `sequence` in, or none if all that may be pre-empted would not be enough."""
        fresh_pages = self.pool.pages_for(len(sequence.tokens)) - len(cached)
        too_many, adapter = len(self.running) + 1 - self.max_running, sequence.request.adapter
        yielding = self._accounts(sequence).preemptible_for(account)
        if not sequence.request.background:
            yielding = chain(reversed(self._background.running), yielding)
        # A prompt that this step already pays for keeps running.
        candidates = (each for each in yielding if each.uncomputed == 1 or each not in self._scheduled)
        victims: list[Sequence] = []
        if not self.slots.can_pin(adapter):
            eligible = list(candidates)
            victims = self.slots.holders_of_one(eligible)
            if not victims:
                return False
            candidates = (each for each in eligible if each not in victims)
        while (
            len(victims) < too_many
            or self.pool.free_after((page for victim in victims for page in victim.pages), cached) < fresh_pages
        ):
            if (victim := next(candidates, None)) is None:
                return False
            victims.append(victim)
        for victim in victims:
            self._preempt(victim)
        return True

    def _start_running(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.share(cached)
        fresh_pages = self.pool.pages_for(len(sequence.tokens)) - len(cached)
        sequence.pages = cached + [self.pool.allocate() for _ in range(fresh_pages)]
        sequence.computed = len(cached) * self.pool.page_size
        sequence.charged = max(sequence.charged, sequence.computed)
        sequence.adapter_slot = self.slots.pin(sequence.request.adapter)
        if self._states:
            self._states.start(sequence)
        sequence.admitted_at = len(sequence.tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = max(0, sequence.computed - sequence.virtual)
            self.prompt_tokens += len(sequence.request.prompt)
            self.cached_tokens += sequence.cached_tokens
        self._accounts(sequence).start_running(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Its full pages stay in the prefix cache until they are needed, so coming back is usually cheap."""
        self.preemptions += 1
        self._scheduled.pop(sequence, None)
        self._release(sequence)
        self._accounts(sequence).stop_running(sequence)
        if sequence.paused:
            self._accounts(sequence).of(sequence).waiting.remove(sequence)
            self._parked.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self.slots.unpin(sequence.adapter_slot)
        if self._states:
            self._states.release(sequence)
        sequence.pages, sequence.computed, sequence.adapter_slot = [], 0, 0
