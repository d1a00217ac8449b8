"""What a token's logit loses because of the tokens so far."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from tokenloft_engine.sampling_params import SamplingParams

_LONGEST_DRY_MATCH = 50  # bounds the work; by then the penalty is overwhelming at any usual base


def occurrence_penalties(output: Sequence[int], presence: float, frequency: float) -> dict[int, float]:
    """OpenAI's two penalties, which count generated tokens only."""
    return {token: presence + frequency * count for token, count in Counter(output).items()}


def dry_penalties(tokens: Sequence[int], params: SamplingParams) -> dict[int, float]:
    """DRY: a token that would extend a repeat of n tokens loses multiplier * base ** (n - allowed_length)."""
    tokens, breakers = tokens[-params.dry_range :], params.dry_sequence_breaker_ids
    longest: dict[int, int] = {}
    for end in np.flatnonzero(np.asarray(tokens[:-1]) == tokens[-1]).tolist():
        follower, length = tokens[end + 1], 0
        while length <= min(end, _LONGEST_DRY_MATCH - 1) and _repeats(tokens, end, length, breakers):
            length += 1
        if length >= max(1, params.dry_allowed_length) and follower not in breakers:
            longest[follower] = max(length, longest.get(follower, 0))
    return {
        token: min(1e30, params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length))
        for token, length in longest.items()
    }


def _repeats(tokens: Sequence[int], end: int, back: int, breakers: Collection[int]) -> bool:
    return tokens[end - back] == tokens[-1 - back] and tokens[end - back] not in breakers
