"""A forward pass while it is being recorded as a Program."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloft_kernels.backend import CaptureError
from tokenloft_kernels.cpu.memory import BufferPool
from tokenloft_kernels.cpu.program import Program

# These read a tensor's layout or make a view of it, so they give the same answer at every replay.
_WITHOUT_VALUES = {"__get__", "__len__", "data_ptr", "dim", "size", "stride", "chunk", "narrow", "split"}


class Recording(TorchFunctionMode):
    """Raises on a torch operation: it would run once, now, and every replay would silently leave it out."""

    def __init__(self) -> None:
        super().__init__()
        self.program, self._pool = Program(), BufferPool()
        self._checking = True

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = function.__name__
        if self._checking and name not in _WITHOUT_VALUES and not (name == "__getitem__" and _is_slicing(args[1])):
            raise CaptureError(
                f"The torch operation {name} cannot be recorded. A capturable method may only call the back end."
            )
        return function(*args, **kwargs or {})

    def buffer(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> Tensor:
        """The back end's own allocations are meant to happen only once, so they are not checked."""
        self._checking = False
        try:
            return self._pool.take(rows, width, dtype)
        finally:
            self._checking = True


def _is_slicing(index: object) -> bool:
    """Indexing by a tensor or a list copies values, where slicing makes a view."""
    return all(isinstance(each, slice | int) for each in (index if isinstance(index, tuple) else (index,)))
