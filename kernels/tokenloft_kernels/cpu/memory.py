"""Allocation for the CPU kernels."""

import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that occupy memory only where they are written, and go back to the system when dropped."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)


def activations(rows: int, width: int) -> Tensor:
    """Through NumPy, because torch.empty hands the GIL over and may wait milliseconds to get it back."""
    return torch.from_numpy(np.empty((rows, width), np.float32))


class BufferPool:
    """The activations of a recorded program. A buffer is handed out again once no tensor refers to it.

    Kernels run in the order in which they were recorded, so by then nothing can need its old contents.
    """

    def __init__(self) -> None:
        self._free: dict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        free = self._free[rows, width]
        # The padding keeps the rows of a tile out of each other's cache sets when the width is a power of two.
        buffer = free.pop() if free else untouched((rows, -(-width // 16) * 16 + 16), torch.float32)
        lease = buffer.numpy()[:, :width]
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)
