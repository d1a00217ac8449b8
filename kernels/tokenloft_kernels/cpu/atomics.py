"""What compiled code needs to share work between threads."""

from typing import Any

from llvmlite import ir
from numba import types

from tokenloft_kernels.cpu.intrinsics import I32, I64, Call, emits


@emits(types.int64)
def atomic_read(call: Call) -> Any:
    return call.ir.load_atomic(call.address(), "acquire", 8)


@emits(types.void)
def atomic_increment(call: Call) -> None:
    call.ir.atomic_rmw("add", call.address(), I64(1), "acq_rel")


@emits(types.boolean)
def atomic_advance(call: Call) -> Any:
    """atomic_advance(pointer, n) turns n into n + 1, and tells whether this thread was the one that did."""
    seen = call.scalar(1)
    return call.ir.extract_value(
        call.ir.cmpxchg(call.address(), seen, call.ir.add(seen, I64(1)), "acq_rel", "acquire"), 1
    )


@emits(types.void)
def yield_core(call: Call) -> None:
    call.external("sched_yield", I32)


@emits(types.void)
def call_address(call: Call) -> None:
    """call_address(function, *integers) calls a C function that returns nothing."""
    function, *arguments = map(call.scalar, range(len(call.values)))
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    call.ir.call(call.ir.inttoptr(function, kind.as_pointer()), arguments)
