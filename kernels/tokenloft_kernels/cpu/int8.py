"""Matrix products on 8-bit weights, in integer arithmetic.

Every GROUP inputs have a scale: for each output in the weights, and for each row in the activations. Activations are
rounded to 16 bits, not 8, so the outliers that language models have in them cost no accuracy. A panel is
[inputs // 2][PANEL][2], and a row of rounded activations is its int16 values followed by its scales.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloft_kernels.backend import Matrix
from tokenloft_kernels.cpu import matmul
from tokenloft_kernels.cpu.matmul import BLOCK_FLOATS, BLOCK_ROWS, PANEL, TILE_FLOATS, TILE_ROWS
from tokenloft_kernels.cpu.memory import HugePages
from tokenloft_kernels.cpu.native import Share, native, portion
from tokenloft_kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    add_pair_products,
    fma,
    integers_to_floats,
    lane_max,
    lane_sum,
    load,
    load_two,
    prefetch,
    scratch,
    splat,
    store,
    store_rounded,
    where_less,
)
from tokenloft_kernels.formats import INT8_GROUP, Int8Weight

GROUP = INT8_GROUP  # a group's sum is at most 64 * 127 * 32767, which fits an int32
_PAIRS = GROUP // 2
_PREFETCH = 2048  # pairs ahead, for one row


@dataclass(frozen=True)
class Int8Matrix(Matrix):
    scales: Tensor  # [panels, groups, PANEL]

    @property
    def groups(self) -> int:
        return self.scales.shape[1]


def rounded_width(groups: int) -> int:
    """The floats that a row of rounded activations takes."""
    return groups * (_PAIRS + 1)


def pack(weight: Int8Weight, bias: Tensor | None, memory: HugePages) -> Int8Matrix:
    pairs, scales = (matmul.to_panels(each) for each in (weight.values.view(torch.int16), weight.scales))
    pairs, scales = (memory.take(tuple(each.shape), each.dtype).copy_(each) for each in (pairs, scales))
    return Int8Matrix(pairs, bias, *weight.shape, scales)


@native
def round_rows(share: Share, x: Pointer, rounded: Pointer, inputs: int, groups: int) -> None:
    for row in portion(share, share.rows):
        source, target = x + row * x.stride, rounded + row * rounded.stride
        for first in range(0, inputs, GROUP):
            largest, zero = splat(1e-30), splat(0.0)
            for at in range(first, first + GROUP, LANES):
                value = load(source + at, inputs - at, 0.0)
                size = where_less(value, 0.0, 0.0 - value, value)
                largest, zero = where_less(largest, size, size, largest), fma(value, 0.0, zero)
            scale = lane_max(largest) / 32767
            target[groups * _PAIRS + first // GROUP] = scale + lane_sum(zero)  # so a NaN or an infinity still shows
            for at in range(first, first + GROUP, LANES):
                store_rounded(target + at // 2, load(source + at, inputs - at, 0.0) * (1 / scale))


@native
def _add_tile(sums: Pointer, x: Pointer, rows: int, panel: Pointer, scales: Pointer, ahead: Pointer, pace: int) -> None:
    groups = scales.stride // PANEL
    for group in range(groups):
        tile = scratch(TILE_FLOATS, PANEL)  # lives in registers, because `rows` is a constant
        for row in range(rows):
            store(tile + row * PANEL, 0.0)
            store(tile + row * PANEL + LANES, 0.0)
        for k in range(group * _PAIRS, (group + 1) * _PAIRS):
            prefetch(ahead + k * pace)
            left, right = load_two(panel + k * PANEL)
            for row in range(rows):
                pair, at = splat(x[row * x.stride + k]), tile + row * PANEL
                store(at, add_pair_products(pair, left, load(at)))
                store(at + LANES, add_pair_products(pair, right, load(at + LANES)))
        for row in range(rows):
            scale, at = x[row * x.stride + groups * _PAIRS + group], row * PANEL
            _add_scaled(sums + at, tile + at, load(scales + group * PANEL) * scale)
            _add_scaled(sums + at + LANES, tile + at + LANES, load(scales + group * PANEL + LANES) * scale)


@native
def _add_scaled(sums: Pointer, integers: Pointer, scale: Vector) -> None:
    store(sums, fma(integers_to_floats(load(integers)), scale, load(sums)))


@native
def _add_product(sums: Pointer, x: Pointer, rows: int, panel: Pointer, scales: Pointer) -> None:
    ahead, pace = panel + (panel.stride if rows > 1 else _PREFETCH), matmul.pace_for(rows)
    while rows:
        size = TILE_ROWS if rows >= TILE_ROWS else 4 if rows >= 4 else min(rows, 2)
        if size == TILE_ROWS:
            _add_tile(sums, x, TILE_ROWS, panel, scales, ahead, pace)
        elif size == 4:
            _add_tile(sums, x, 4, panel, scales, ahead, pace)
        elif size == 2:
            _add_tile(sums, x, 2, panel, scales, ahead, pace)
        else:
            _add_tile(sums, x, 1, panel, scales, ahead, pace)
        sums, x, rows = sums + size * PANEL, x + size * x.stride, rows - size
        ahead = ahead + panel.stride // PANEL * pace


@native
def linear(
    share: Share, x: Pointer, panels: Pointer, scales: Pointer, bias: Pointer, out: Pointer, outputs: int
) -> None:
    """`x` is what `round_rows` wrote."""
    sums, count = scratch(BLOCK_FLOATS, PANEL), (outputs + PANEL - 1) // PANEL
    for first in range(0, share.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, share.rows - first)
        for panel in portion(share, count):
            matmul.start_sums(sums, rows, bias + panel * PANEL)
            _add_product(
                sums, x + first * x.stride, rows, panels + panel * panels.stride, scales + panel * scales.stride
            )
            matmul.write_sums(sums, rows, out + first * out.stride + panel * PANEL, outputs - panel * PANEL)


@native
def lookup(share: Share, ids: Pointer, panels: Pointer, scales: Pointer, out: Pointer, width: int) -> None:
    """`panels` is seen as int8 here."""
    for row in portion(share, share.rows):
        panel, lane = divmod(ids[row], PANEL)
        column, scale = panels + panel * panels.stride + 2 * lane, scales + panel * scales.stride + lane
        for k in range(width):
            out[row * out.stride + k] = column[k // 2 * 2 * PANEL + k % 2] * scale[k // GROUP * PANEL]
