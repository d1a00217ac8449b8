"""Which adapter is in which slot. Slot 0 is the base model's, and is never filled."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tokenloft_engine.request import Adapter
from tokenloft_engine.scheduling.sequence import Sequence

Fill = Callable[[int, Adapter | None], Future[None]]


@dataclass
class _Slot:
    adapter: Adapter | None = None
    filled: Future[None] | None = None
    pins: int = 0
    retired: bool = False


class AdapterSlots:
    """A running sequence pins its adapter's slot. The slot that has been unpinned longest is the one to reuse.

    `fill` replaces a slot's whole contents in the background, in the order of the calls.
    """

    def __init__(self, slots: int, fill: Fill) -> None:
        self._fill = fill
        self._slots = {number: _Slot() for number in range(1, slots + 1)}  # least recently used first

    @property
    def digests(self) -> list[str]:
        return [slot.adapter.digest for slot in self._slots.values() if slot.adapter]

    def can_pin(self, adapter: Adapter | None) -> bool:
        return adapter is None or any(slot.adapter == adapter or not slot.pins for slot in self._slots.values())

    def pin(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return 0
        number = next((number for number, slot in self._slots.items() if slot.adapter == adapter), 0)
        if not number:
            unpinned = [number for number, slot in self._slots.items() if not slot.pins]
            number = min(unpinned, key=lambda number: self._slots[number].adapter is not None)
            self._slots[number] = _Slot(adapter, self._fill(number, adapter))
        self._slots[number].pins += 1
        return number

    def unpin(self, number: int) -> None:
        if number:
            self._slots[number] = slot = self._slots.pop(number)
            slot.pins -= 1
            if not slot.pins and (slot.retired or self.failure(number)):
                self._clear(number)

    def retire(self, digest: str) -> None:
        """Frees an adapter's slot once its running sequences have ended."""
        for number, slot in self._slots.items():
            if slot.adapter and slot.adapter.digest == digest:
                slot.retired = True
                if not slot.pins:
                    self._clear(number)

    def is_loaded(self, number: int) -> bool:
        filled = self._slots[number].filled if number else None
        return filled is None or (filled.done() and not filled.exception())

    def failure(self, number: int) -> BaseException | None:
        filled = self._slots[number].filled if number else None
        return filled.exception() if filled and filled.done() else None

    def holders_of_one(self, sequences: list[Sequence]) -> list[Sequence]:
        """The fewest of `sequences` that together hold all the pins of one slot, or none."""
        holders = {number: [each for each in sequences if each.adapter_slot == number] for number in self._slots}
        whole = [group for number, group in holders.items() if len(group) == self._slots[number].pins]
        return min(whole, key=len, default=[])

    def _clear(self, number: int) -> None:
        self._slots[number] = _Slot(None, self._fill(number, None))
