"""Who is owed service: the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".

Each tenant's counter grows by the tokens computed for it, divided by its weight, and the lowest counter goes next.
"""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from tokenloft_engine.scheduling.sequence import Sequence

LEAD = 64  # how far a counter may get ahead of a waiting tenant's before it has to give up running sequences
TIME_SLICE = 32  # tokens that a sequence generates before a lead alone can pre-empt it, so that turns make progress


def turn(sequence: Sequence) -> tuple[int, int]:
    """Orders sequences within a tenant."""
    return sequence.request.priority, sequence.arrival


@dataclass(eq=False)
class Account:
    weight: float
    counter: float
    waiting: list[Sequence] = field(default_factory=list)  # both in turn order
    running: list[Sequence] = field(default_factory=list)

    @property
    def standing(self) -> tuple[float, float]:
        """Lower is owed more."""
        return self.counter, len(self.running) / self.weight


class Accounts:
    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._arrivals = count()
        self._clock = 0.0  # the counter of the tenant that last left the queue

    def __iter__(self) -> Iterator[Account]:
        return iter(self._accounts.values())

    @property
    def running(self) -> list[Sequence]:
        return [sequence for account in self for sequence in account.running]

    @property
    def busy(self) -> bool:
        return any(account.waiting or account.running for account in self)

    def of(self, sequence: Sequence) -> Account:
        return self._accounts[sequence.request.tenant]

    def enqueue(self, sequence: Sequence) -> None:
        """A tenant with nothing waiting got all that it asked for, so its counter is lifted: idling earns nothing."""
        sequence.arrival = sequence.arrival or next(self._arrivals) + 1
        floor = min((account.counter for account in self if account.waiting), default=self._clock)
        account = self._accounts.setdefault(sequence.request.tenant, Account(sequence.request.weight, floor))
        account.weight = sequence.request.weight
        if not account.waiting:
            account.counter = max(account.counter, floor)
        insort(account.waiting, sequence, key=turn)

    def start_running(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        account.waiting.remove(sequence)
        insort(account.running, sequence, key=turn)
        self._clock = max(self._clock, account.counter)

    def stop_running(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        account.running.remove(sequence)
        insort(account.waiting, sequence, key=turn)

    def remove(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        (account.running if sequence in account.running else account.waiting).remove(sequence)
        if not self.busy:
            self._accounts.clear()  # nobody is competing, so nobody is owed anything

    def charge(self, sequence: Sequence, up_to: int) -> None:
        account = self.of(sequence)
        account.counter += max(0, up_to - sequence.charged) / account.weight
        sequence.charged = max(sequence.charged, up_to)

    def least_owed(self) -> Sequence:
        """The running sequence to give up first when the cache is full."""
        paused = (sequence for sequence in self.running if sequence.paused)
        richest = max((account for account in self if account.running), key=lambda account: account.standing)
        return next(paused, richest.running[-1])

    def preemptible_for(self, claimant: Account) -> Iterator[Sequence]:
        """The running sequences that have to make way for `claimant`, in the order in which they do."""
        yield from (sequence for sequence in self.running if sequence.paused)
        claimants_share = (len(claimant.running) + 1) / claimant.weight
        for account in sorted(self, key=lambda account: account.standing, reverse=True):
            if account is claimant:
                continue
            lead, running = account.counter - claimant.counter, len(account.running)
            for sequence in reversed(account.running):
                over_share = running / account.weight > claimants_share and lead > -LEAD
                had_its_turn = lead > LEAD and len(sequence.tokens) - sequence.admitted_at >= TIME_SLICE
                if not sequence.paused and (over_share or had_its_turn):
                    running -= 1
                    yield sequence
