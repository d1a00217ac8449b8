"""Adapters whose trainer resized the token embeddings."""

from collections.abc import Mapping
from typing import NamedTuple

from tokenloft_engine.errors import AdapterError


class Resizing(NamedTuple):
    rows: int  # the adapter's
    needed: int  # the base model's
    axes: Mapping[str, int]  # for each tensor that has an entry for every token, the axis of the tokens

    def undo(self, weights: bytes) -> bytes:
        """The safetensors at the base model's size. Use it only if the rows that differ belong to no real token.

        A missing row becomes the mean of the others. Its logit is then the mean logit, so it is almost never sampled.
        """
        import safetensors.torch
        import torch

        tensors = safetensors.torch.load(weights)
        for name, axis in self.axes.items():
            kept = tensors[name].movedim(axis, 0)[: self.needed]
            filling = kept.float().mean(0).to(kept.dtype).expand(self.needed - len(kept), *kept.shape[1:])
            tensors[name] = torch.cat([kept, filling]).movedim(0, axis).contiguous()
        return safetensors.torch.save(tensors, {"format": "pt"})


class VocabularyError(AdapterError):
    def __init__(self, resizing: Resizing) -> None:
        super().__init__(
            f"The adapter's vocabulary was resized to {resizing.rows} tokens, and the base model's has "
            f"{resizing.needed}. Added tokens cannot be served: merge the adapter into its base model, and serve that."
        )
        self.resizing = resizing
