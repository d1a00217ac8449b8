"""Penalties, biases and grammar masks for a batch of logits: a few operations, however many rows use them."""

import math
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tokenloft_engine.sampling.sampler import Row
from tokenloft_kernels import Ticket, Upload


class Adjustments:
    def __init__(self, rows: list[Row], upload: Upload) -> None:
        repetitions, shifts, masks = {}, {}, {}
        for row, (sampler, guessed) in enumerate(rows):
            if sampler.params.repetition_penalty != 1:
                repetitions[row] = sampler.repetitions(guessed)
            if own := sampler.shifts(guessed):
                shifts[row] = own
            if sampler.guide:
                masks[row] = sampler.guide.allowed()
        self._repetitions = _sparse(repetitions, upload) if repetitions else None
        self._shifts = _sparse(shifts, upload) if shifts else None
        self._masks = [upload.add(np.array(each)) for each in (list(masks), list(masks.values()))] if masks else None

    def apply(self, logits: Tensor) -> None:
        if self._repetitions:
            rows, tokens, factors = (ticket() for ticket in self._repetitions)
            scores = logits[rows, tokens]
            logits[rows, tokens] = torch.where(scores > 0, scores / factors, scores * factors)
        if self._shifts:
            rows, tokens, amounts = (ticket() for ticket in self._shifts)
            logits[rows, tokens] += amounts
        if self._masks:
            rows, bits = (ticket() for ticket in self._masks)
            logits[rows] = logits[rows].masked_fill_(_banned(bits)[:, : logits.shape[1]], -math.inf)


def _sparse(values: dict[int, dict[int, float]], upload: Upload) -> list[Ticket]:
    """Values by row and token, as three vectors."""
    rows = np.repeat(list(values), [len(each) for each in values.values()])
    tokens = np.fromiter(chain.from_iterable(values.values()), np.int64)
    numbers = np.fromiter(chain.from_iterable(each.values() for each in values.values()), np.float32)
    return [upload.add(vector) for vector in (rows, tokens, numbers)]


def _banned(bits: Tensor) -> Tensor:
    """[rows, bytes] to [rows, 8 * bytes], lowest bit first. Masks travel packed: a row is 16 KB, not 128."""
    if bits.is_cpu:  # NumPy keeps the GIL, which each torch call would give away
        return torch.from_numpy(np.unpackbits(bits.numpy(), axis=1, bitorder="little") == 0)
    return unpack_zeros(bits)


def unpack_zeros(bits: Tensor) -> Tensor:
    return (bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).flatten(1) == 0
