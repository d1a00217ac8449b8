"""What kernels can do with pointers and float32 vectors."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloft_kernels.cpu.intrinsics import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    PAIRS,
    VECTOR,
    Call,
    PointerType,
    VectorType,
    define_operator,
    emits,
)
from tokenloft_kernels.cpu.intrinsics import LANES as LANES

# What kernels annotate with. `pointer + n` moves by elements, `pointer[n]` reads or writes one, and `pointer.stride`
# is the distance between rows of the tensor it came from. Vectors do + - * / with vectors and scalars.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

_FLOAT16_MAX = 65504.0


# Pointers


def _move(call: Call) -> Any:
    return call.pointer(call.address(call.scalar(1)), call.ir.extract_value(call.values[0], 1))


def _read(call: Call) -> Any:
    value, element = call.ir.load(call.address(call.scalar(1))), call.kinds[0].element
    if element == "bfloat16":
        return call.ir.bitcast(call.ir.shl(call.ir.zext(value, I32), I32(16)), F32)
    return call.ir.fpext(value, F32) if element == "float16" else value


def _write(call: Call) -> Any:
    value = call.scalar(2, call.kinds[0].scalar)
    if call.kinds[0].element == "float16":  # saturates, since one infinite key would spoil a whole sequence
        value = call.pick("<", F32(_FLOAT16_MAX), call.pick(">", F32(-_FLOAT16_MAX), value))
        value = call.ir.fptrunc(value, ir.HalfType())
    call.ir.store(value, call.address(call.scalar(1)))
    return call.context.get_dummy_value()


define_operator(operator.add, PointerType, types.Integer, result=lambda pointer, _: pointer, emit=_move)
define_operator(operator.getitem, PointerType, types.Integer, result=lambda pointer, _: pointer.scalar, emit=_read)
define_operator(operator.setitem, PointerType, types.Integer, types.Number, result=lambda *_: types.void, emit=_write)


@emits(PointerType("float32"))
def scratch(call: Call) -> Any:
    """scratch(constant size, stride): uninitialized floats on the stack. Small ones end up in registers."""
    with call.ir.goto_entry_block():
        floats = call.ir.alloca(ir.ArrayType(F32, call.kinds[0].literal_value))
        floats.align = 64
    return call.pointer(floats, call.scalar(1))


@emits(types.boolean)
def is_bfloat16(call: Call) -> Any:
    return cgutils.bool_t(call.kinds[0].element == "bfloat16")


@emits(types.void)
def prefetch(call: Call) -> None:
    call.external("llvm.prefetch.p0", ir.VoidType(), call.address(of=I8), I32(0), I32(3), I32(1))


# Vectors in memory


@emits(VECTOR)
def load(call: Call) -> Any:
    """load(pointer) reads LANES floats. load(pointer, count, fill) reads at most `count`, and pads with `fill`."""
    address = call.address(of=FLOATS)
    if len(call.values) == 1:
        return call.ir.load(address, align=4)
    mask = call.first_lanes(call.scalar(1))
    return call.external(f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), mask, call.vector(2))


@emits(types.void)
def store(call: Call) -> None:
    """store(pointer, value) writes LANES floats. store(pointer, value, count) writes at most `count`."""
    address, value = call.address(of=FLOATS), call.vector(1)
    count = call.scalar(2) if len(call.values) == 3 else I64(LANES)
    # A branch, because masked stores are slow on AMD processors.
    with call.ir.if_else(call.ir.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            call.ir.store(value, address, align=4)
        with partial:
            mask = call.first_lanes(count)
            call.external(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), mask)


@emits(types.UniTuple(VECTOR, 2))
def load_two(call: Call) -> Any:
    """Reads 2 * LANES weights as floats. Bfloat16 comes interleaved, so that a shift and a mask widen it.

    An int16 stands for two 8-bit weights, which become the two halves of a lane: see `add_pair_products`.
    """
    # Without this, LLVM splits 512-bit vectors in two on Intel processors.
    set.add(call.ir.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
    if call.kinds[0].element == "bfloat16":
        pairs = call.ir.load(call.address(of=INTS), align=2)
        halves = call.ir.shl(pairs, INTS([16] * LANES)), call.ir.and_(pairs, INTS([-0x10000] * LANES))
        return cgutils.pack_array(call.ir, [call.ir.bitcast(half, FLOATS) for half in halves])
    paired = call.kinds[0].element == "int16"
    stored = ir.VectorType(I8, 2 * LANES) if paired else ir.VectorType(call.kinds[0].stored, LANES)
    loaded = [call.ir.load(call.address(I64(offset), stored), align=2) for offset in (0, LANES)]
    if paired:
        return cgutils.pack_array(call.ir, [call.ir.bitcast(call.ir.sext(each, PAIRS), FLOATS) for each in loaded])
    return cgutils.pack_array(call.ir, [call.ir.fpext(each, FLOATS) for each in loaded])


# Arithmetic

for _function, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):

    def _arithmetic(call: Call, instruction: str = _instruction) -> Any:
        return getattr(call.ir, instruction)(call.vector(0), call.vector(1))

    for _operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        define_operator(_function, *_operands, result=lambda *_: VECTOR, emit=_arithmetic)


@emits(VECTOR)
def splat(call: Call) -> Any:
    return call.vector(0)


@emits(VECTOR)
def fma(call: Call) -> Any:
    """fma(a, b, c) is a * b + c."""
    return call.external(f"llvm.fmuladd.v{LANES}f32", FLOATS, *map(call.vector, range(3)))


@emits(VECTOR)
def where_less(call: Call) -> Any:
    """where_less(a, b, yes, no) is `yes` in the lanes where a < b."""
    return call.ir.select(call.ir.fcmp_ordered("<", call.vector(0), call.vector(1)), call.vector(2), call.vector(3))


@emits(VECTOR)
def bits_to_exponent(call: Call) -> Any:
    """Moves each float's lowest 9 bits to where its sign and exponent go."""
    return call.ir.bitcast(call.ir.shl(call.ir.bitcast(call.vector(0), INTS), INTS([23] * LANES)), FLOATS)


def _fold(call: Call, combine: Callable[[Any, Any], Any]) -> Any:
    vector, width = call.vector(0), LANES
    while width := width // 2:
        vector = combine(vector, call.ir.shuffle_vector(vector, vector, INTS([lane ^ width for lane in range(LANES)])))
    return call.ir.extract_element(vector, I32(0))


@emits(types.float32)
def lane_sum(call: Call) -> Any:
    return _fold(call, call.ir.fadd)


@emits(types.float32)
def lane_max(call: Call) -> Any:
    return _fold(call, lambda left, right: call.pick(">", left, right))


# Integers, which travel as the bits of floats, since there is only one type of vector


@emits(types.void)
def store_rounded(call: Call) -> None:
    """Writes LANES values as int16, in the room of half as many floats."""
    whole = call.external(f"llvm.rint.v{LANES}f32", FLOATS, call.vector(1))
    halves = call.ir.trunc(call.ir.fptosi(whole, INTS), ir.VectorType(I16, LANES))
    call.ir.store(halves, call.address(of=halves.type), align=4)


@emits(VECTOR)
def add_pair_products(call: Call) -> Any:
    """Like fma(a, b, c), where a lane of `a` and `b` is two int16, and one of `c` an int32 that gains both products.

    LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2.
    """
    left, right = (call.ir.sext(call.ir.bitcast(call.vector(n), PAIRS), ir.VectorType(I32, 2 * LANES)) for n in (0, 1))
    products = call.ir.mul(left, right)
    even, odd = (call.ir.shuffle_vector(products, products, INTS(list(range(n, 2 * LANES, 2)))) for n in (0, 1))
    return call.ir.bitcast(call.ir.add(call.ir.bitcast(call.vector(2), INTS), call.ir.add(even, odd)), FLOATS)


@emits(VECTOR)
def integers_to_floats(call: Call) -> Any:
    return call.ir.sitofp(call.ir.bitcast(call.vector(0), INTS), FLOATS)
