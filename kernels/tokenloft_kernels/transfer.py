"""Copies between the host and a device that do not make the host wait for the work that is queued there."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned to less


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Goes through pinned memory, which torch does not use again until the copy is done."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def upload_together(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Arrays of any types and shapes, in one copy."""
    starts = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
    parcel = torch.empty(starts.pop(), dtype=torch.uint8, pin_memory=device.type == "cuda")
    staging = parcel.numpy()
    for array, start in zip(arrays, starts, strict=True):
        np.copyto(staging[start : start + array.nbytes].view(array.dtype).reshape(array.shape), array)
    parcel = parcel.to(device, non_blocking=True)
    return [
        parcel[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


class Download:
    """A tensor on its way to the host. Waiting for it does not wait for work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()
