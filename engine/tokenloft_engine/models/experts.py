"""The feed-forward part of a mixture-of-experts layer: a router, and gated MLPs of which each token uses a few."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloft_engine.models.batch import ForwardBatch
from tokenloft_engine.models.capture import capturable
from tokenloft_engine.models.layers import Layer, Linear
from tokenloft_engine.models.parts import LayerParts
from tokenloft_kernels import Experts, Weight
from tokenloft_kernels.formats import concatenate


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """One way in which a checkpoint stores them. Names are relative to the layer."""

    router: str
    # With "{}" for its number, each expert has modules of its own. Without, one tensor holds all experts.
    up: tuple[str, ...]  # the gate's and the other's, or one that has both
    down: str
    transposed: bool = False  # a tensor of all experts is [experts, inputs, outputs]
    interleaved: bool = False  # the gate's and the other's outputs alternate


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """Called with a layer's parts, it builds the module: so it can be a LayerShape's `mlp`."""

    count: int
    top_k: int
    size: int  # of each expert's hidden layer
    among_chosen: bool = True  # the chosen experts' weights sum to 1
    bias: bool = False
    layouts: tuple[ExpertNames, ...]  # the first whose tensors the checkpoint has is read

    def __call__(self, parts: LayerParts) -> "MixtureOfExperts":
        return MixtureOfExperts(parts, self)


class MixtureOfExperts(Layer):
    def __init__(self, parts: LayerParts, shape: ExpertShape) -> None:
        super().__init__()
        self.backend, self.shape, self.activation = parts.backend, shape, parts.shape.activation
        names, hidden = (
            next((each for each in shape.layouts if _has(parts, each)), shape.layouts[0]),
            parts.shape.hidden_size,
        )
        router = parts.path(names.router)
        bias = parts.checkpoint.take(f"{router}.bias", shape.count) if shape.bias else None
        # Rounding a router changes which experts are chosen, and would save next to nothing.
        matrix = self.backend.pack_exactly(parts.checkpoint.matrix(router, shape.count, hidden), bias)
        self.router = Linear(self.backend, matrix, {router: shape.count})
        order = torch.arange(2 * shape.size).view(-1, 2).T.flatten() if names.interleaved else slice(None)
        self.up = self._read(parts, names, names.up, (2 * shape.size, hidden), order)
        self.down = self._read(parts, names, (names.down,), (hidden, shape.size), slice(None))

    @capturable
    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        routing = self.backend.route(self.router(x, batch.slots), self.shape.top_k, self.shape.among_chosen)
        return self.backend.mix_experts(x, routing, self.up, self.down, self.activation)

    def _read(
        self,
        parts: LayerParts,
        names: ExpertNames,
        modules: tuple[str, ...],
        size: tuple[int, int],
        order: Tensor | slice,
    ) -> Experts:
        checkpoint, count, (outputs, inputs) = parts.checkpoint, self.shape.count, size
        weights: Iterable[Weight]
        if "{}" in modules[0]:
            paths = ([parts.path(module.format(expert)) for module in modules] for expert in range(count))
            weights = (
                concatenate([checkpoint.matrix(path, outputs // len(own), inputs) for path in own]) for own in paths
            )
            return self.backend.pack_experts(weights)
        name = parts.path(modules[0])
        weights = checkpoint.matrices(name, count, outputs, inputs, names.transposed)
        biases = checkpoint.take(f"{name}_bias", count, outputs)[:, order] if self.shape.bias else None
        return self.backend.pack_experts((weight[order] for weight in weights), biases)


def _has(parts: LayerParts, names: ExpertNames) -> bool:
    down = parts.path(names.down.format(0))
    return f"{parts.path(names.router)}.weight" in parts.checkpoint and parts.checkpoint.has_module(down)
