"""Intel's matrix unit: eight registers that each hold a tile of 16 rows of 64 bytes, and a product of such tiles.

On other processors the registers are memory and each instruction is a loop, so that tests can run the same kernel.
"""

import ctypes
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from tokenloft_kernels.cpu.bits import add_pair_products, splat_word
from tokenloft_kernels.cpu.blocking import PANEL, clear
from tokenloft_kernels.cpu.intrinsics import I8, I64, Call, emits, has
from tokenloft_kernels.cpu.native import native
from tokenloft_kernels.cpu.simd import LANES, Pointer, load, scratch, store

FEWEST_ROWS, ROWS = 16, 32
_PRESENT = has("amx-bf16") and has("amx-tile") and LANES == 16
_TILE = 16  # its rows, and the words in each
_TILE_WORDS = _TILE * _TILE
_REGISTER_WORDS = 8 * _TILE_WORDS
# The operand of ldtilecfg: palette 1, and then the bytes in a row and the rows of each register.
_SHAPES = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def usable() -> bool:
    """Linux ends a process that uses the tiles without having asked for room to save them."""
    if not _PRESENT or sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)


@emits(types.void)
def configure(call: Call) -> None:
    """Before each product, since torch may have set other shapes on this thread, or released the registers."""
    if _PRESENT:
        shapes = call.context.insert_const_bytes(call.ir.module, _SHAPES)
        call.external("llvm.x86.ldtilecfg", ir.VoidType(), call.ir.bitcast(shapes, I8.as_pointer()))


def _instruction(name: str) -> Any:
    """Its arguments are the emulation's registers, which it ignores, the numbers of registers, and perhaps memory."""

    def emit(call: Call) -> None:
        operands = []
        for kind, value in zip(call.kinds[1:], call.values[1:], strict=True):
            if isinstance(kind, types.IntegerLiteral):
                operands.append(I8(kind.literal_value))
            else:
                operands += [call.ir.extract_value(value, 0), call.ir.mul(call.ir.extract_value(value, 1), I64(4))]
        call.external(f"llvm.x86.{name}", ir.VoidType(), *operands)

    return emits(types.void)(emit)


@native
def _emulate_zero(registers: Pointer, tile: int) -> None:
    clear(registers + tile * _TILE_WORDS, _TILE_WORDS)


@native
def _emulate_load(registers: Pointer, tile: int, source: Pointer) -> None:
    for at in range(0, _TILE_WORDS, LANES):
        store(registers + tile * _TILE_WORDS + at, load(source + at // _TILE * source.stride + at % _TILE))


@native
def _emulate_store(registers: Pointer, tile: int, target: Pointer) -> None:
    for at in range(0, _TILE_WORDS, LANES):
        store(target + at // _TILE * target.stride + at % _TILE, load(registers + tile * _TILE_WORDS + at))


@native
def _emulate_product(registers: Pointer, sums: int, left: int, right: int) -> None:
    for at in range(0, _TILE_WORDS, LANES):
        total = registers + sums * _TILE_WORDS + at
        for pair in range(_TILE):
            value = splat_word(registers + left * _TILE_WORDS + at // _TILE * _TILE + pair)
            weights = load(registers + right * _TILE_WORDS + pair * _TILE + at % _TILE)
            store(total, add_pair_products(value, weights, load(total)))


_zero, _load, _store, _add_product = (
    map(_instruction, ("tilezero", "tileloadd64", "tilestored64", "tdpbf16ps"))
    if _PRESENT
    else (_emulate_zero, _emulate_load, _emulate_store, _emulate_product)
)


@native
def multiply(out: Pointer, x: Pointer, rows: int, pairs: Pointer, depth: int) -> None:
    """out[:rows] = x[:rows, :depth] @ pairs, for FEWEST_ROWS or ROWS rows and a depth that is a multiple of 32.

    All three point to words. `pairs` is [depth // 2][PANEL], and PANEL is 32. Registers 0 to 3 hold the sums.
    """
    registers = scratch(_REGISTER_WORDS, _TILE)
    _zero(registers, 0)
    _zero(registers, 1)
    _zero(registers, 2)
    _zero(registers, 3)
    for at in range(0, depth // 2, _TILE):
        _load(registers, 4, x + at)
        _load(registers, 6, pairs + at * PANEL)
        _add_product(registers, 0, 4, 6)
        _load(registers, 7, pairs + at * PANEL + _TILE)
        _add_product(registers, 1, 4, 7)
        if rows == ROWS:
            _load(registers, 5, x + _TILE * x.stride + at)
            _add_product(registers, 2, 5, 6)
            _add_product(registers, 3, 5, 7)
    _store(registers, 0, out)
    _store(registers, 1, out + _TILE)
    _store(registers, 2, out + _TILE * PANEL)
    _store(registers, 3, out + _TILE * PANEL + _TILE)
