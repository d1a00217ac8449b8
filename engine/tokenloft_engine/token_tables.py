"""The lists of tokens in a request's options, arranged once so that each step reads them in a few operations."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class TokenTables:
    """All the choices of a request share one. The ids must have been checked against the vocabulary."""

    def __init__(
        self,
        bias: Mapping[int, float],
        stop_ids: Collection[int],
        breaker_ids: Collection[int],
        allowed_ids: Collection[int] | None,
        bad_words: Sequence[tuple[int, ...]],
    ) -> None:
        self.biased, self.biases = as_tokens(bias), np.fromiter(bias.values(), np.float32)
        self.stop_ids, self.breaker_ids = as_tokens(stop_ids), as_tokens(breaker_ids)
        self.allowed_bits = None  # a bit for each token, lowest first, up to the highest that is allowed
        if allowed_ids:
            self.allowed_bits = np.packbits(np.bincount(as_tokens(allowed_ids)) > 0, bitorder="little")
        endings: dict[tuple[int, ...], set[int]] = {}
        for word in bad_words:
            endings.setdefault(tuple(word[:-1]), set()).add(word[-1])
        self._endings = {start: as_tokens(tokens) for start, tokens in endings.items()}
        self._start_lengths = sorted(set(map(len, endings)))

    def bad_endings(self, recent: tuple[int, ...]) -> list[Tokens]:
        """The tokens that would complete a bad word after these."""
        starts = (recent[len(recent) - length :] for length in self._start_lengths if length <= len(recent))
        return [self._endings[start] for start in starts if start in self._endings]


def as_tokens(tokens: Collection[int]) -> Tokens:
    return np.fromiter(tokens, np.int32, len(tokens))
