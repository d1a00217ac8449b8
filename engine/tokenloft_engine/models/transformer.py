"""The model that every family is an instance of."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tokenloft_engine.batch import Batch
from tokenloft_engine.models.block import Block, apply_norm
from tokenloft_engine.models.checkpoint import Checkpoint
from tokenloft_engine.models.layers import Head, Layer, Linear, Norm, TokenEmbedding
from tokenloft_engine.models.shape import Names, Shape
from tokenloft_kernels import Backend, Matrix


class Transformer(Layer):
    """A family sets `names` and implements `describe`. Any method may be overridden: see `is_capturable`."""

    names: ClassVar[Names]

    @classmethod
    def context_length(cls, config: Any) -> int:
        return int(config.max_position_embeddings)

    @classmethod
    def describe(cls, config: Any, max_length: int) -> Shape:
        """Reads a config of transformers, for a context of `max_length`."""
        raise NotImplementedError

    def __init__(self, config: Any, checkpoint: Checkpoint, backend: Backend, max_length: int, generates: bool) -> None:
        super().__init__()
        self.config, self.backend, self.max_length = config, backend, max_length
        self.shape = shape = self.describe(config, max_length).to(backend.device)
        names, hidden, width = self.names, shape.hidden_size, shape.embedding_size or shape.hidden_size

        def table(name: str | None, rows: int, columns: int = hidden) -> Tensor:
            return checkpoint.take(f"{names.root}.{name}.weight", rows, columns)

        def norm(name: str | None) -> Norm | None:
            return Norm(checkpoint, backend, shape, f"{names.root}.{name}", hidden) if name else None

        def projection(name: str | None, inputs: int, outputs: int) -> Linear | None:
            return (
                Linear.load(checkpoint, backend, inputs, {f"{names.root}.{name}": outputs}) if width != hidden else None
            )

        tokens = table(names.tokens, shape.vocab_size, width)
        self.tokens = TokenEmbedding(
            backend, f"{names.root}.{names.tokens}", backend.pack(tokens), shape.embedding_scale
        )
        self.head = self._load_head(checkpoint, names.head, tokens) if generates and names.head else None
        del tokens

        self.positions: Matrix | None = None
        if shape.learned_positions:
            positions = table(names.positions, shape.position_offset + shape.learned_positions)[shape.position_offset :]
            if shape.token_types:  # every token is of the first type
                positions = positions.float() + table(names.token_types, shape.token_types)[0]
            self.positions = backend.pack(positions)
        self.project_in = projection(names.project_in, width, hidden)
        self.embedding_norm = norm(names.embedding_norm)
        self.layers = nn.ModuleList(
            Block(checkpoint, backend, shape, names, index) for index in range(len(shape.layers))
        )
        self.final_norm = norm(names.final_norm if shape.final_norm else None)
        self.project_out = projection(names.project_out, hidden, width)

    @property
    def generates(self) -> bool:
        return self.head is not None

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of each of the step's tokens."""
        return self.run_layers(self.embed(batch), batch)

    def embed(self, batch: Batch) -> Tensor:
        x = self.tokens(batch)
        if self.project_in:
            x = self.project_in(x, batch.slots)
        if self.positions:
            x = self.backend.add(x, self.backend.lookup(self.positions, batch.plan.positions, len(x)))
        return x

    def run_layers(self, x: Tensor, batch: Batch) -> Tensor:
        return self.run_last_layer(self.run_early_layers(x, batch), batch)

    def run_early_layers(self, x: Tensor, batch: Batch) -> Tensor:
        x = apply_norm(self.embedding_norm, x, batch)
        for layer in list(self.layers)[:-1]:
            x = layer(x, batch)
        return x

    def run_last_layer(self, x: Tensor, batch: Batch) -> Tensor:
        """No later layer attends to its outputs, so after its attention it can leave out the rows that nobody reads."""
        x, batch = self.layers[-1](x, batch), batch.picked()
        x = apply_norm(self.final_norm, x, batch)
        return self.project_out(x, batch.slots) if self.project_out else x

    def compute_logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, width] to [rows, vocabulary]. The caller may overwrite the result."""
        assert self.head
        return self.head(hidden, batch)

    def _load_head(self, checkpoint: Checkpoint, name: str, tokens: Tensor) -> Head:
        shape, weight, outputs = self.shape, f"{name}.weight", {name: self.shape.vocab_size}
        # As in transformers, a stored head that differs from the embeddings wins over the config.
        differs = weight in checkpoint and not torch.equal(checkpoint.peek(weight, *tokens.shape), tokens)
        if shape.tied_embeddings and not differs:
            checkpoint.drop(weight)
            bias = checkpoint.take(f"{name}.bias", shape.vocab_size) if shape.head_bias else None
            matrix = self.tokens.table if bias is None else self.backend.pack(tokens, bias)
            return Head(name, Linear(self.backend, matrix, outputs))
        return Head(name, Linear.load(checkpoint, self.backend, tokens.shape[1], outputs, bias=shape.head_bias))


def is_capturable(model: Transformer) -> bool:
    """Whether `run_layers` may be recorded once and replayed: only if it would run none but this package's code.

    `embed` and `compute_logits` are called at every step in any case, so overriding those costs nothing.
    """

    def is_stock(module: nn.Module, *methods: str) -> bool:
        homes = (getattr(getattr(module, name), "__globals__", {}).get("__name__", "") for name in methods)
        hooked = module._forward_hooks or module._forward_pre_hooks
        return not hooked and all(home.startswith(f"{__package__}.") for home in homes)

    return is_stock(model, "forward", "run_layers", "run_early_layers", "run_last_layer") and all(
        is_stock(module, "forward", *(("attend", "feed_forward") if isinstance(module, Block) else ()))
        for module in model.modules()
        if type(module) is not nn.ModuleList
    )
