"""The feed-forward part of a dense layer."""

from torch import Tensor

from tokenloft_engine.models.batch import ForwardBatch
from tokenloft_engine.models.capture import capturable
from tokenloft_engine.models.layers import Layer
from tokenloft_engine.models.parts import LayerParts


class MLP(Layer):
    def __init__(self, parts: LayerParts) -> None:
        super().__init__()
        shape, names, self.backend = parts.shape, parts.names, parts.backend
        self.activation, self.gated = shape.activation, shape.gated
        self.up = parts.linear(names.mlp_in, shape.hidden_size, [shape.mlp_size] * (1 + shape.gated), shape.mlp_bias)
        self.down = parts.linear((names.mlp_out,), shape.mlp_size, [shape.hidden_size], shape.mlp_bias)

    @capturable
    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.down(self.backend.activate(self.up(x, batch.slots), self.activation, self.gated), batch.slots)
