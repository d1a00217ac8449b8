"""A list of kernel calls that all cores run together, in one native call that does not hold the GIL.

Each call is cut into parts, which threads claim from a shared counter. The next call starts when all parts are done,
not when all threads have arrived, so a thread that loses its core between two parts holds nobody up.
"""

import ctypes
import logging
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tokenloft_kernels.cpu.atomics import atomic_advance, atomic_increment, atomic_read, call_address, yield_core
from tokenloft_kernels.cpu.intrinsics import PointerType
from tokenloft_kernels.cpu.native import c_function, entry_point

logger = logging.getLogger(__name__)

Argument = Tensor | np.ndarray | int | float
_PARTS_PER_THREAD = 4
_COUNTER_GAP = 16  # words, so that the two counters are in different cache lines
_SPINS_BEFORE_YIELD = 20_000
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 3)
_WORDS = PointerType("int64")


class Program:
    """Holds addresses, not tensors: the caller keeps every argument alive for as long as it runs the program."""

    def __init__(self) -> None:
        self._packed: list[Any] = []
        self._calls: list[tuple[int, int, int]] = []
        self._table = array("q")

    def append(self, kernel: Callable[..., None], rows_per_part: int, *arguments: Argument) -> None:
        """`rows_per_part` is the least work worth a thread's while; 0 spreads even one row over all threads."""
        function, packed = _bind(kernel, arguments)
        self._packed.append(buffer := ctypes.create_string_buffer(packed))
        self._calls.append((function, ctypes.addressof(buffer), rows_per_part))

    def run(self, rows: int, threads: int) -> None:
        if len(self._table) != 3 * len(self._calls):
            self._table = array("q", chain.from_iterable(self._calls))
        counters = array("q", bytes(2 * 8 * _COUNTER_GAP))
        max_parts = threads * _PARTS_PER_THREAD if threads > 1 else 1
        table, claimed = self._table.buffer_info()[0], counters.buffer_info()[0]
        _thread_team()(
            struct.pack("QqqQqqq", table, 3, len(self._calls), claimed, _COUNTER_GAP, rows, max_parts), threads
        )


def call_briefly(kernel: Callable[..., None], rows: int, *arguments: Argument) -> None:
    """For microseconds of work: on this thread, and with the GIL, which could take a millisecond to get back."""
    function, packed = _bind(kernel, arguments)
    _HOLDING_THE_GIL(function)(packed, rows, 0, 1)


def _bind(kernel: Callable[..., None], arguments: Sequence[Argument]) -> tuple[int, bytes]:
    kinds, fields = zip(*map(_pack, arguments), strict=True)
    return entry_point(kernel, kinds).address, b"".join(fields)


def _pack(argument: Argument) -> tuple[Any, bytes]:
    """An argument's Numba type, and its bytes as a kernel's entry point reads them."""
    if isinstance(argument, int):
        return numba.int64, struct.pack("q", argument)
    if isinstance(argument, float):
        return numba.float64, struct.pack("d", argument)
    if isinstance(argument, np.ndarray):
        stride = argument.strides[0] // argument.itemsize
        return _pointer_to(argument.dtype), struct.pack("Qq", argument.ctypes.data, stride)
    return _pointer_to(argument.dtype), struct.pack("Qq", argument.data_ptr(), argument.stride(0))


@cache
def _pointer_to(dtype: torch.dtype | np.dtype[Any]) -> PointerType:
    return PointerType(str(dtype).removeprefix("torch."))


def _work(job: Any) -> None:
    calls, count, counters, rows, max_parts = job[0]
    claimed, done = counters, counters + counters.stride  # both count parts from the start of the program
    end = 0
    for index in range(count):
        call = calls + index * calls.stride
        function, arguments, rows_per_part = call[0], call[1], call[2]
        parts = min(max_parts, (rows + rows_per_part - 1) // rows_per_part) if rows_per_part else max_parts
        start, end = end, end + parts
        part = atomic_read(claimed)
        while part < end:
            if atomic_advance(claimed, part):
                call_address(function, arguments, rows, part - start, parts)
                atomic_increment(done)
            part = atomic_read(claimed)
        spins = 0
        while atomic_read(done) < end:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                yield_core()


@cache
def _thread_team() -> Callable[[bytes, int], None]:
    """Runs `_work` on torch's own OpenMP threads: a second pool would spin against the first."""
    job = numba.types.Tuple((_WORDS, numba.int64, _WORDS, numba.int64, numba.int64))
    work = c_function(_work, numba.types.CPointer(job))
    for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if parallel := getattr(ctypes.CDLL(str(library)), "GOMP_parallel", None):
            parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None
            return lambda packed, threads: parallel(work.address, packed, threads, 0)
    logger.warning("This build of torch has no OpenMP, so the CPU kernels use one core.")
    return lambda packed, _: ctypes.CFUNCTYPE(None, ctypes.c_char_p)(work.address)(packed)
