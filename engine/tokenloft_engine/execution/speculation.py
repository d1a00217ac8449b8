"""Speculative decoding by prompt lookup: guess that the text goes on as it did after the same words before.

A step computes the guessed tokens too, and samples at each of them just as it would have later. Guesses count only as
far as they equal those samples, so the output is the same with or without them, seed for seed.
"""

import math
from itertools import cycle, islice

from tokenloft_engine.scheduling.sequence import Sequence

_MATCH_LENGTHS = (6, 3, 2)
_LEARNING_RATE = 0.2


class Drafter:
    """One sequence's guesses. It scores its first guess even when none is used, so it learns when to begin again."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._text = ""  # the tokens as characters, which Python searches at the speed of C
        self._guess: list[int] = []
        self._hit_rate = 0.3

    def propose(self, most: int, break_even: float) -> tuple[int, ...]:
        """The guessed tokens whose chance of being used is above `break_even`."""
        sequence = self._sequence
        new = sequence.tokens[sequence.virtual + len(self._text) :]
        for guessed, actual in zip(self._guess, new, strict=False):
            self._hit_rate += _LEARNING_RATE * ((guessed == actual) - self._hit_rate)
            if guessed != actual:
                break
        self._text += "".join(map(chr, new))
        self._guess = self._continuation(most)

        room = min(sequence.max_tokens, sequence.allowance) - sequence.generated - 1
        likely = math.log(break_even) / math.log(min(max(self._hit_rate, 0.01), 0.99))
        return tuple(self._guess[: int(min(room, likely))])

    def _continuation(self, count: int) -> list[int]:
        for length in _MATCH_LENGTHS:
            if (at := self._text.rfind(self._text[-length:], 0, len(self._text) - 1)) >= 0:
                return [ord(each) for each in islice(cycle(self._text[at + length : at + length + count]), count)]
        return []
