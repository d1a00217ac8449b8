"""All that the model needs for one step, as plain data that could be sent to another process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloft_kernels import Span


class Scoring(NamedTuple):
    """Consecutive rows of one prompt, each of which scores the token that follows it."""

    first_row: int
    next_tokens: list[int]
    alternatives: int
    adapter_slot: int


@dataclass
class StepInputs:
    """Rows are the step's tokens, packed in the order of `spans`."""

    spans: list[Span] = field(default_factory=list)
    tokens: int = 0
    sampled_rows: list[int] = field(default_factory=list)  # the rows whose logits are needed
    sampled_slots: list[int] = field(default_factory=list)  # the adapter slot of each of those
    scorings: list[Scoring] = field(default_factory=list)
    pools: bool = False  # some request makes an embedding, so the hidden states of all rows are needed
    has_drafts: bool = False
    adapted: bool = False  # some token has an adapter
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), made before the model runs
    # With overlap, a token may exist only on the device: (its row here, its row among the last step's samples).
    carried: list[tuple[int, int]] = field(default_factory=list)
