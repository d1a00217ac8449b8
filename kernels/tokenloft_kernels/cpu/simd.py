"""Pointers and float32 vectors for Numba, as wide as the processor's registers. The only file that emits LLVM IR."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, make_attribute_wrapper, models, register_model

FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# NEON has twice AVX2's registers at half the width, so a vector of 8 is a pair of them and the same tiles fit.
LANES = 16 if "+avx512f" in FEATURES.split(",") else 8

# What kernels annotate with. `pointer + n` moves by elements, `pointer[n]` reads or writes one, and `pointer.stride`
# is the distance between rows of the tensor it came from. Vectors do + - * / with vectors and scalars.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS, _PAIRS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES), ir.VectorType(_I16, 2 * LANES)
_ELEMENTS = {
    "float64": (ir.DoubleType(), types.float64),
    "float32": (_F32, types.float32),
    "float16": (ir.HalfType(), types.float32),
    "bfloat16": (_I16, types.float32),
    "int8": (_I8, types.int8),
    "int16": (_I16, types.int16),
    "int32": (_I32, types.int32),
    "int64": (_I64, types.int64),
}
_FLOAT16_MAX = 65504.0


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        self.stored, self.scalar = _ELEMENTS[element]
        super().__init__(f"Pointer({element})")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR, _FLOAT_POINTER = VectorType(), PointerType("float32")
_POINTER_FIELDS = [("address", types.voidptr), ("stride", types.int64)]
register_model(PointerType)(lambda manager, kind: models.StructModel(manager, kind, _POINTER_FIELDS))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
make_attribute_wrapper(PointerType, "stride", "stride")


class _Call:
    """One call of an intrinsic, while its IR is being written."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.ir, self.kinds, self.values = context, builder, kinds, values

    def scalar(self, index: int, kind: Any = types.int64) -> Any:
        return self.context.cast(self.ir, self.values[index], self.kinds[index], kind)

    def splat(self, value: Any) -> Any:
        vector = self.ir.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _I32(0))
        return self.ir.shuffle_vector(vector, vector, _INTS([0] * LANES))

    def vector(self, index: int) -> Any:
        return self.values[index] if self.kinds[index] == _VECTOR else self.splat(self.scalar(index, types.float32))

    def address(self, offset: Any = None, of: Any = None) -> Any:
        """The first argument's address, moved by `offset` elements and typed as pointing to `of`."""
        address = self.ir.bitcast(self.ir.extract_value(self.values[0], 0), self.kinds[0].stored.as_pointer())
        address = address if offset is None else self.ir.gep(address, [offset], inbounds=True)
        return address if of is None else self.ir.bitcast(address, of.as_pointer())

    def pointer(self, address: Any, stride: Any) -> Any:
        return cgutils.make_anonymous_struct(self.ir, [self.ir.bitcast(address, cgutils.voidptr_t), stride])

    def external(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), values)

    def first_lanes(self, count: Any) -> Any:
        return self.ir.icmp_signed("<", _INTS(list(range(LANES))), self.splat(self.ir.trunc(count, _I32)))

    def pick(self, comparison: str, left: Any, right: Any) -> Any:
        """`left` where the comparison holds, else `right`: so a NaN in `right` survives."""
        return self.ir.select(self.ir.fcmp_ordered(comparison, left, right), left, right)


def _emits(result: Any) -> Callable[[Callable[[_Call], Any]], Any]:
    """Makes a function that writes IR callable from kernels, where it returns the type `result`."""

    def decorate(emit: Callable[[_Call], Any]) -> Any:
        def typer(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
                value = emit(_Call(context, builder, kinds, cgutils.unpack_tuple(builder, packed[0])))
                return context.get_dummy_value() if result == types.void else value

            return result(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


def _operator(function: Any, *accepted: Any, result: Callable[..., Any], emit: Callable[[_Call], Any]) -> None:
    def generic(_: Any, kinds: Any, _keywords: Any) -> Any:
        matches = len(kinds) == len(accepted) and all(map(isinstance, kinds, accepted))
        return signature(result(*kinds), *kinds) if matches else None

    infer_global(function)(type("Operator", (AbstractTemplate,), {"generic": generic}))
    lower_builtin(function, *accepted)(
        lambda context, builder, call, values: emit(_Call(context, builder, call.args, values))
    )


# Pointers


def _move(call: _Call) -> Any:
    return call.pointer(call.address(call.scalar(1)), call.ir.extract_value(call.values[0], 1))


def _read(call: _Call) -> Any:
    value, element = call.ir.load(call.address(call.scalar(1))), call.kinds[0].element
    if element == "bfloat16":
        return call.ir.bitcast(call.ir.shl(call.ir.zext(value, _I32), _I32(16)), _F32)
    return call.ir.fpext(value, _F32) if element == "float16" else value


def _write(call: _Call) -> Any:
    value = call.scalar(2, call.kinds[0].scalar)
    if call.kinds[0].element == "float16":  # saturates, since one infinite key would spoil a whole sequence
        value = call.pick("<", _F32(_FLOAT16_MAX), call.pick(">", _F32(-_FLOAT16_MAX), value))
        value = call.ir.fptrunc(value, ir.HalfType())
    call.ir.store(value, call.address(call.scalar(1)))
    return call.context.get_dummy_value()


_operator(operator.add, PointerType, types.Integer, result=lambda pointer, _: pointer, emit=_move)
_operator(operator.getitem, PointerType, types.Integer, result=lambda pointer, _: pointer.scalar, emit=_read)
_operator(operator.setitem, PointerType, types.Integer, types.Number, result=lambda *_: types.void, emit=_write)


@_emits(_FLOAT_POINTER)
def scratch(call: _Call) -> Any:
    """scratch(constant size, stride): uninitialized floats on the stack. Small ones end up in registers."""
    with call.ir.goto_entry_block():
        floats = call.ir.alloca(ir.ArrayType(_F32, call.kinds[0].literal_value))
        floats.align = 64
    return call.pointer(floats, call.scalar(1))


@_emits(types.boolean)
def is_bfloat16(call: _Call) -> Any:
    return cgutils.bool_t(call.kinds[0].element == "bfloat16")


@_emits(types.void)
def prefetch(call: _Call) -> None:
    call.external("llvm.prefetch.p0", ir.VoidType(), call.address(of=_I8), _I32(0), _I32(3), _I32(1))


# Vectors in memory


@_emits(_VECTOR)
def load(call: _Call) -> Any:
    """load(pointer) reads LANES floats. load(pointer, count, fill) reads at most `count`, and pads with `fill`."""
    address = call.address(of=_FLOATS)
    if len(call.values) == 1:
        return call.ir.load(address, align=4)
    mask = call.first_lanes(call.scalar(1))
    return call.external(f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, address, _I32(4), mask, call.vector(2))


@_emits(types.void)
def store(call: _Call) -> None:
    """store(pointer, value) writes LANES floats. store(pointer, value, count) writes at most `count`."""
    address, value = call.address(of=_FLOATS), call.vector(1)
    count = call.scalar(2) if len(call.values) == 3 else _I64(LANES)
    # A branch, because masked stores are slow on AMD processors.
    with call.ir.if_else(call.ir.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, partial):
        with whole:
            call.ir.store(value, address, align=4)
        with partial:
            mask = call.first_lanes(count)
            call.external(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _I32(4), mask)


@_emits(types.UniTuple(_VECTOR, 2))
def load_two(call: _Call) -> Any:
    """Reads 2 * LANES weights as floats. Bfloat16 comes interleaved, so that a shift and a mask widen it.

    An int16 stands for two 8-bit weights, which become the two halves of a lane: see `add_pair_products`.
    """
    # Without this, LLVM splits 512-bit vectors in two on Intel processors.
    set.add(call.ir.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
    if call.kinds[0].element == "bfloat16":
        pairs = call.ir.load(call.address(of=_INTS), align=2)
        halves = call.ir.shl(pairs, _INTS([16] * LANES)), call.ir.and_(pairs, _INTS([-0x10000] * LANES))
        return cgutils.pack_array(call.ir, [call.ir.bitcast(half, _FLOATS) for half in halves])
    paired = call.kinds[0].element == "int16"
    stored = ir.VectorType(_I8, 2 * LANES) if paired else ir.VectorType(call.kinds[0].stored, LANES)
    loaded = [call.ir.load(call.address(_I64(offset), stored), align=2) for offset in (0, LANES)]
    if paired:
        return cgutils.pack_array(call.ir, [call.ir.bitcast(call.ir.sext(each, _PAIRS), _FLOATS) for each in loaded])
    return cgutils.pack_array(call.ir, [call.ir.fpext(each, _FLOATS) for each in loaded])


# Arithmetic

for _function, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):

    def _arithmetic(call: _Call, instruction: str = _instruction) -> Any:
        return getattr(call.ir, instruction)(call.vector(0), call.vector(1))

    for _operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        _operator(_function, *_operands, result=lambda *_: _VECTOR, emit=_arithmetic)


@_emits(_VECTOR)
def splat(call: _Call) -> Any:
    return call.vector(0)


@_emits(_VECTOR)
def fma(call: _Call) -> Any:
    """fma(a, b, c) is a * b + c."""
    return call.external(f"llvm.fmuladd.v{LANES}f32", _FLOATS, *map(call.vector, range(3)))


@_emits(_VECTOR)
def where_less(call: _Call) -> Any:
    """where_less(a, b, yes, no) is `yes` in the lanes where a < b."""
    return call.ir.select(call.ir.fcmp_ordered("<", call.vector(0), call.vector(1)), call.vector(2), call.vector(3))


@_emits(_VECTOR)
def bits_to_exponent(call: _Call) -> Any:
    """Moves each float's lowest 9 bits to where its sign and exponent go."""
    return call.ir.bitcast(call.ir.shl(call.ir.bitcast(call.vector(0), _INTS), _INTS([23] * LANES)), _FLOATS)


def _fold(call: _Call, combine: Callable[[Any, Any], Any]) -> Any:
    vector, width = call.vector(0), LANES
    while width := width // 2:
        vector = combine(vector, call.ir.shuffle_vector(vector, vector, _INTS([lane ^ width for lane in range(LANES)])))
    return call.ir.extract_element(vector, _I32(0))


@_emits(types.float32)
def lane_sum(call: _Call) -> Any:
    return _fold(call, call.ir.fadd)


@_emits(types.float32)
def lane_max(call: _Call) -> Any:
    return _fold(call, lambda left, right: call.pick(">", left, right))


# Integers, which travel as the bits of floats, since there is only one type of vector


@_emits(types.void)
def store_rounded(call: _Call) -> None:
    """Writes LANES values as int16, in the room of half as many floats."""
    whole = call.external(f"llvm.rint.v{LANES}f32", _FLOATS, call.vector(1))
    halves = call.ir.trunc(call.ir.fptosi(whole, _INTS), ir.VectorType(_I16, LANES))
    call.ir.store(halves, call.address(of=halves.type), align=4)


@_emits(_VECTOR)
def add_pair_products(call: _Call) -> Any:
    """Like fma(a, b, c), where a lane of `a` and `b` is two int16, and one of `c` an int32 that gains both products.

    LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2.
    """
    left, right = (
        call.ir.sext(call.ir.bitcast(call.vector(n), _PAIRS), ir.VectorType(_I32, 2 * LANES)) for n in (0, 1)
    )
    products = call.ir.mul(left, right)
    even, odd = (call.ir.shuffle_vector(products, products, _INTS(list(range(n, 2 * LANES, 2)))) for n in (0, 1))
    return call.ir.bitcast(call.ir.add(call.ir.bitcast(call.vector(2), _INTS), call.ir.add(even, odd)), _FLOATS)


@_emits(_VECTOR)
def integers_to_floats(call: _Call) -> Any:
    return call.ir.sitofp(call.ir.bitcast(call.vector(0), _INTS), _FLOATS)


# What threads need to share work


@_emits(types.int64)
def atomic_read(call: _Call) -> Any:
    return call.ir.load_atomic(call.address(), "acquire", 8)


@_emits(types.void)
def atomic_increment(call: _Call) -> None:
    call.ir.atomic_rmw("add", call.address(), _I64(1), "acq_rel")


@_emits(types.boolean)
def atomic_advance(call: _Call) -> Any:
    """atomic_advance(pointer, n) turns n into n + 1, and tells whether this thread was the one that did."""
    seen = call.scalar(1)
    return call.ir.extract_value(
        call.ir.cmpxchg(call.address(), seen, call.ir.add(seen, _I64(1)), "acq_rel", "acquire"), 1
    )


@_emits(types.void)
def yield_core(call: _Call) -> None:
    call.external("sched_yield", _I32)


@_emits(types.void)
def call_address(call: _Call) -> None:
    """call_address(function, *integers) calls a C function that returns nothing."""
    function, *arguments = map(call.scalar, range(len(call.values)))
    kind = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
    call.ir.call(call.ir.inttoptr(function, kind.as_pointer()), arguments)
