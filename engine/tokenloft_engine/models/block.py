"""One layer of a transformer, in all the arrangements that the families use."""

import torch
from torch import Tensor

from tokenloft_engine.batch import Batch
from tokenloft_engine.models.checkpoint import Checkpoint
from tokenloft_engine.models.layers import Layer, Linear, Norm
from tokenloft_engine.models.shape import Names, Shape
from tokenloft_kernels import Backend


class Block(Layer):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, shape: Shape, names: Names, index: int) -> None:
        super().__init__()
        self.backend, self.shape, self.index = backend, shape, index
        self.attention, self.rotary = shape.layers[index].attention, shape.layers[index].rotary
        prefix, hidden, head_size = f"{names.root}.{names.layer}.{index}", shape.hidden_size, self.attention.head_size
        self.query_width, self.key_width = self.attention.heads * head_size, self.attention.kv_heads * head_size

        def linear(
            parts: tuple[str, ...], inputs: int, widths: list[int], bias: bool, order: Tensor | None = None
        ) -> Linear:
            widths = [sum(widths)] if len(parts) == 1 else widths
            named = {f"{prefix}.{part}": width for part, width in zip(parts, widths, strict=True)}
            return Linear.load(checkpoint, backend, inputs, named, bias=bias, transposed=names.transposed, order=order)

        def norm(name: str | None, size: int = hidden) -> Norm | None:
            return Norm(checkpoint, backend, shape, f"{prefix}.{name}", size) if name else None

        order = torch.tensor(shape.qkv_order) if shape.qkv_order else None
        self.attention_norm = norm(names.attention_norm)
        self.qkv = linear(names.qkv, hidden, [self.query_width, self.key_width, self.key_width], shape.qkv_bias, order)
        self.query_norm, self.key_norm = norm(names.query_norm, head_size), norm(names.key_norm, head_size)
        self.attention_out = linear((names.attention_out,), self.query_width, [hidden], shape.attention_out_bias)
        self.attention_out_norm = norm(names.attention_out_norm)
        self.mlp_norm = norm(names.mlp_norm)
        self.mlp_in = linear(names.mlp_in, hidden, [shape.mlp_size] * (2 if shape.gated else 1), shape.mlp_bias)
        self.mlp_out = linear((names.mlp_out,), shape.mlp_size, [hidden], shape.mlp_bias)
        self.mlp_out_norm = norm(names.mlp_out_norm)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns only the rows that `batch.wanted` names, if it names any."""
        normed = x if self.shape.post_norm else apply_norm(self.attention_norm, x, batch)
        attended = self.attend(normed, batch)
        x, normed, batch = batch.pick(x), batch.pick(normed), batch.picked()
        if self.shape.post_norm:
            _, x = self._add_norm(x, attended, self.attention_norm, batch)
            return self._add_norm(x, self.feed_forward(x, batch), self.mlp_norm, batch)[1]
        x, renormed = self._add_norm(x, apply_norm(self.attention_out_norm, attended, batch), self.mlp_norm, batch)
        fed = self.feed_forward(renormed if self.mlp_norm else normed, batch)
        return self.backend.add(x, apply_norm(self.mlp_out_norm, fed, batch))

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x, batch.slots)  # [tokens, q | k | v]
        queries_and_keys = qkv[:, : self.query_width + self.key_width]
        if self.query_norm and self.key_norm:
            queries, keys = queries_and_keys[:, : self.query_width], queries_and_keys[:, self.query_width :]
            self.query_norm(queries, batch.slots, out=queries)
            self.key_norm(keys, batch.slots, out=keys)
        if self.rotary:
            self.backend.rotate(queries_and_keys, self.attention.head_size, self.rotary, batch.plan)
        attended = self.backend.attend(qkv, batch.caches[self.index], self.attention, batch.plan)
        return self.attention_out(batch.pick(attended), batch.picked().slots)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        activated = self.backend.activate(self.mlp_in(x, batch.slots), self.shape.activation, self.shape.gated)
        return self.mlp_out(activated, batch.slots)

    def _add_norm(self, x: Tensor, y: Tensor, norm: Norm | None, batch: Batch) -> tuple[Tensor, Tensor]:
        if norm and batch.stock:
            return self.backend.add_norm(x, y, norm.spec, batch.slots)
        total = self.backend.add(x, y)
        return total, apply_norm(norm, total, batch)


def apply_norm(norm: Norm | None, x: Tensor, batch: Batch) -> Tensor:
    return norm(x, batch.slots) if norm else x
