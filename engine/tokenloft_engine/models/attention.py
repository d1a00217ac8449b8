"""Self-attention over the paged cache: the mixer of every layer of our own families."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloft_engine.models.batch import ForwardBatch
from tokenloft_engine.models.capture import capturable
from tokenloft_engine.models.layers import Layer
from tokenloft_engine.models.parts import LayerParts


class Attention(Layer):
    def __init__(self, parts: LayerParts) -> None:
        super().__init__()
        shape, names, self.index, self.backend = parts.shape, parts.names, parts.index, parts.backend
        self.spec, self.rotary = shape.layers[self.index].attention, shape.layers[self.index].rotary
        if names.sinks:
            sinks = parts.checkpoint.take(parts.path(names.sinks), self.spec.heads)
            self.spec = replace(self.spec, sinks=sinks.to(self.backend.device, torch.float32, copy=True))
        head_size, order = self.spec.head_size, torch.tensor(shape.qkv_order) if shape.qkv_order else None
        self.query_width, self.key_width = self.spec.heads * head_size, self.spec.kv_heads * head_size
        widths = [self.query_width, self.key_width, self.key_width]
        self.qkv = parts.linear(names.qkv, shape.hidden_size, widths, shape.qkv_bias, order)
        self.query_norm, self.key_norm = parts.norm(names.query_norm, head_size), parts.norm(names.key_norm, head_size)
        self.out = parts.linear((names.attention_out,), self.query_width, [shape.hidden_size], shape.attention_out_bias)

    @capturable
    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Every row's keys and values go to the cache, but only the rows that `batch.wanted` names are returned."""
        qkv = self.qkv(x, batch.slots)  # [tokens, q | k | v]
        queries_and_keys = qkv[:, : self.query_width + self.key_width]
        if self.query_norm and self.key_norm:
            queries, keys = queries_and_keys[:, : self.query_width], queries_and_keys[:, self.query_width :]
            self.query_norm(queries, batch.slots, out=queries)
            self.key_norm(keys, batch.slots, out=keys)
        if self.rotary:
            self.backend.rotate(queries_and_keys, self.spec.head_size, self.rotary, batch.metadata)
        attended = self.backend.attend(qkv, batch.pages(self.index), self.spec, batch.metadata_for(self.index))
        return self.out(batch.pick(attended), batch.picked().slots)
