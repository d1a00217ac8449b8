"""Chooses the next token for a batch of sequences. A row pays only for the options that it uses."""

import hashlib
import math
import secrets
import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from tokenloft_engine.request import TokenLogprob
from tokenloft_engine.sampling import filters, logprobs, penalties
from tokenloft_engine.sequence import Sequence
from tokenloft_kernels import Backend, Truncation

if TYPE_CHECKING:
    from tokenloft_engine.sampling.guided import Guide

NO_TOKEN = -1
_COLDEST = 1e-5  # below this, dividing by the temperature overflows and the result is greedy anyway


class Sampler:
    """One sequence's part in sampling."""

    def __init__(self, sequence: Sequence, eos_ids: frozenset[int]) -> None:
        request = sequence.request
        self.sequence, self.params = sequence, request.params
        self.end_ids = self.params.stop_token_ids | (frozenset() if self.params.ignore_eos else eos_ids)
        self.guide: Guide | None = request.grammar.start() if request.grammar else None
        self._seed = secrets.randbits(64) if self.params.seed is None else self.params.seed
        self._negated_bias = {token: -bias for token, bias in self.params.logit_bias.items()}

    def uniforms(self, ahead: int) -> tuple[float, float]:
        """Two numbers in [0, 1) that depend only on the seed and the position, so batching cannot change a draw."""
        place = f"{self._seed}/{self.sequence.request.choice}/{self.sequence.generated + ahead}"
        first, second = struct.unpack("<QQ", hashlib.blake2b(place.encode(), digest_size=16).digest())
        return (first >> 11) / 2**53, (second >> 11) / 2**53

    def adjust(self, logits: Tensor, row: int, guessed: tuple[int, ...]) -> float:
        """Applies penalties, biases and masks to one row, and returns the temperature for it."""
        params, sequence = self.params, self.sequence

        def tokens_from(start: int) -> list[int]:
            return [*sequence.tokens[start:], *guessed]

        if params.repetition_penalty != 1:
            penalties.penalize_repetition(logits[row], tokens_from(sequence.virtual), params.repetition_penalty)
        amounts = [self._negated_bias]
        if params.presence_penalty or params.frequency_penalty:
            output = tokens_from(sequence.prompt_end)
            amounts.append(penalties.occurrence_penalties(output, params.presence_penalty, params.frequency_penalty))
        if params.dry_multiplier:
            amounts.append(penalties.dry_penalties(tokens_from(sequence.virtual), params))
        if sequence.generated + len(guessed) < params.min_tokens and not (self.guide and self.guide.complete):
            amounts.append(dict.fromkeys(self.end_ids, math.inf))
        if any(amounts):
            penalties.subtract(logits[row], *amounts)
        if self.guide:
            self.guide.mask(logits[row])

        temperature = params.temperature
        if params.dynatemp_max:
            bounds = params.dynatemp_min, params.dynatemp_max
            temperature = filters.dynamic_temperature(logits[row], *bounds, params.dynatemp_exponent)
        return temperature if temperature >= _COLDEST else 0.0


class Row(NamedTuple):
    sampler: Sampler
    guessed: tuple[int, ...] = ()  # the draft tokens between the sequence's end and this row's token


Drawn = tuple[int, TokenLogprob | None]


def sample(backend: Backend, logits: Tensor, rows: list[Row]) -> list[Drawn]:
    """Each row's token, or NO_TOKEN if none is possible, with its logprob if asked for. Overwrites `logits`."""
    params = [sampler.params for sampler, _ in rows]
    alternatives = {row: each.logprobs for row, each in enumerate(params) if each.logprobs is not None}
    raw_logits = logits[list(alternatives)] if alternatives else logits

    truncation = Truncation(
        temperature=np.array(
            [each.sampler.adjust(logits, row, each.guessed) for row, each in enumerate(rows)], np.float32
        ),
        top_k=np.array([each.top_k if 0 < each.top_k < logits.shape[1] else 0 for each in params], np.int32),
        top_p=np.array([each.top_p for each in params], np.float32),
        min_p=np.array([each.min_p for each in params], np.float32),
    )
    weights = backend.weigh(logits, truncation)
    quantiles, chances = zip(*(sampler.uniforms(len(guessed)) for sampler, guessed in rows), strict=True)
    for row, each in enumerate(params):
        for keeps, setting in filters.active_filters(each, chances[row]):
            weights[row] *= keeps(weights[row] / weights[row].sum(), setting)
    tokens = backend.draw(weights, np.array(quantiles))

    scores = {}
    if alternatives:
        entries = logprobs.score(raw_logits, [max(0, tokens[row]) for row in alternatives], list(alternatives.values()))
        scores = dict(zip(alternatives, entries, strict=True))
    return [(token, scores.get(row)) for row, token in enumerate(tokens)]
