"""Reads the modules of one layer from a checkpoint."""

from dataclasses import dataclass

from torch import Tensor

from tokenloft_engine.checkpoints.checkpoint import Checkpoint
from tokenloft_engine.models.layers import Linear, Norm
from tokenloft_engine.models.shape import Names, Shape
from tokenloft_kernels import Backend


@dataclass(frozen=True)
class LayerParts:
    """Module names given to its methods are relative to the layer."""

    checkpoint: Checkpoint
    backend: Backend
    shape: Shape
    names: Names
    index: int

    def path(self, name: str) -> str:
        return f"{self.names.root}.{self.names.layer}.{self.index}.{name}"

    def linear(
        self, names: tuple[str, ...], inputs: int, widths: list[int], bias: bool, order: Tensor | None = None
    ) -> Linear:
        """One product with these outputs side by side. A single name stands for a matrix that is stored that way."""
        named = dict(zip(map(self.path, names), [sum(widths)] if len(names) == 1 else widths, strict=True))
        transposed = self.names.transposed
        return Linear.load(self.checkpoint, self.backend, inputs, named, bias=bias, transposed=transposed, order=order)

    def norm(self, name: str | None, size: int | None = None) -> Norm | None:
        size = size or self.shape.hidden_size
        return Norm(self.checkpoint, self.backend, self.shape, self.path(name), size) if name else None
