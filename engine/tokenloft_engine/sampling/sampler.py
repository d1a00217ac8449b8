"""What one sequence's history and parameters mean for its next token. All of it is worked out on the host."""

import hashlib
import math
import secrets
import struct
from typing import TYPE_CHECKING, NamedTuple

from tokenloft_engine.sampling import penalties
from tokenloft_engine.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from tokenloft_engine.sampling.guided import Guide


class Sampler:
    def __init__(self, sequence: Sequence, eos_ids: frozenset[int]) -> None:
        request = sequence.request
        self.sequence, self.params = sequence, request.params
        self.end_ids = self.params.stop_token_ids | (frozenset() if self.params.ignore_eos else eos_ids)
        self.guide: Guide | None = request.grammar.start() if request.grammar else None
        self._seed = secrets.randbits(64) if self.params.seed is None else self.params.seed

    def uniforms(self, ahead: int) -> tuple[float, float]:
        """Two numbers in [0, 1) that depend only on the seed and the position, so batching cannot change a sample."""
        place = f"{self._seed}/{self.sequence.request.choice}/{self.sequence.generated + ahead}"
        first, second = struct.unpack("<QQ", hashlib.blake2b(place.encode(), digest_size=16).digest())
        return (first >> 11) / 2**53, (second >> 11) / 2**53

    def repetitions(self, guessed: tuple[int, ...]) -> dict[int, float]:
        """From CTRL (Keskar et al.): every token seen so far, prompt included, becomes less likely by this factor."""
        return dict.fromkeys(self._tokens_from(self.sequence.virtual, guessed), self.params.repetition_penalty)

    def shifts(self, guessed: tuple[int, ...]) -> dict[int, float]:
        """What biases and the other penalties add to each token's logit."""
        params, sequence, losses = self.params, self.sequence, []
        if params.presence_penalty or params.frequency_penalty:
            output = self._tokens_from(sequence.prompt_end, guessed)
            losses.append(penalties.occurrence_penalties(output, params.presence_penalty, params.frequency_penalty))
        if params.dry_multiplier:
            losses.append(penalties.dry_penalties(self._tokens_from(sequence.virtual, guessed), params))
        if sequence.generated + len(guessed) < params.min_tokens and not (self.guide and self.guide.complete):
            losses.append(dict.fromkeys(self.end_ids, math.inf))
        shifts = dict(params.logit_bias)
        for amounts in losses:
            for token, amount in amounts.items():
                shifts[token] = shifts.get(token, 0) - amount
        return shifts

    def _tokens_from(self, start: int, guessed: tuple[int, ...]) -> list[int]:
        return [*self.sequence.tokens[start:], *guessed]


class Row(NamedTuple):
    """One row of logits to sample from."""

    sampler: Sampler
    guessed: tuple[int, ...] = ()  # the draft tokens between the sequence's end and this row's token
