"""What a model is given for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from tokenloft_kernels import KVCache, Plan


@dataclass(frozen=True)
class Batch:
    plan: Plan
    caches: Sequence[KVCache]  # one for each layer
    adapted: bool = False  # whether any token has an adapter
    stock: bool = False  # no layer is overridden or hooked, so a layer may fuse the work of its modules
    wanted: Tensor | None = None  # for a stock model's last layer: the only rows whose outputs will be read
    row_slots: Tensor | None = None  # the adapter slots, when the rows at hand are not all of the plan's
    logit_slots: Sequence[int] = ()  # on the host: the adapter slot of each row given to compute_logits

    @property
    def slots(self) -> Tensor | None:
        """Each row's adapter slot, or None if there are no adapters to look for."""
        if not self.adapted:
            return None
        return self.plan.adapter_slots if self.row_slots is None else self.row_slots

    def pick(self, x: Tensor) -> Tensor:
        return x if self.wanted is None else x[self.wanted]

    def picked(self) -> "Batch":
        """The batch that goes with what `pick` returns."""
        return self if self.wanted is None else self.of_rows(self.wanted)

    def of_rows(self, rows: Tensor | slice) -> "Batch":
        return replace(self, wanted=None, row_slots=self.plan.adapter_slots[rows] if self.adapted else None)
