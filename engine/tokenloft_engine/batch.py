"""What a model is given for one step."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tokenloft_kernels import KVCache, Plan


@dataclass(frozen=True)
class Batch:
    plan: Plan
    caches: Sequence[KVCache]  # one for each layer
    adapted: bool = False  # whether any token has an adapter
    logit_slots: Sequence[int] = ()  # the adapter slot of each row given to compute_logits

    @property
    def slots(self) -> Tensor | None:
        """Each token's adapter slot, or None if there are no adapters to look for."""
        return self.plan.adapter_slots if self.adapted else None
