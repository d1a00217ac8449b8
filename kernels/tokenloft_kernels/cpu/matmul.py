"""Matrix products on weights that stay in the checkpoint's precision, with float32 sums.

A matrix is cut into panels of PANEL outputs, each stored as [inputs][PANEL], so a product reads memory in one straight
line. Every output is summed in the same order whatever the batch, so a row's result never depends on its neighbours.
"""

import torch
from torch import Tensor

from tokenloft_kernels.cpu.native import Share, native, portion
from tokenloft_kernels.cpu.simd import LANES, Pointer, fma, is_bfloat16, load, load_two, prefetch, scratch, splat, store

PANEL = 2 * LANES
TILE_ROWS = 8 if LANES == 16 else 6  # a tile's sums, two vectors a row, must leave a few registers free
TILE_FLOATS = TILE_ROWS * PANEL
BLOCK_ROWS = 16 * TILE_ROWS  # so many rows of x stay in the L2 cache while the panels pass by
BLOCK_FLOATS = BLOCK_ROWS * PANEL
_ABREAST = 3
_PREFETCH = 512  # elements ahead, for one row


def to_panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] to a view of shape [panels, inputs, ...] in the order that the kernels read."""
    if padding := -len(weight) % PANEL:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    halves: Tensor = weight.unflatten(0, (-1, 2, LANES))
    return halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


@native
def _add_tile(sums: Pointer, x: Pointer, rows: int, panel: Pointer, depth: int, ahead: Pointer, pace: int) -> None:
    tile = scratch(TILE_FLOATS, PANEL)  # lives in registers, because `rows` is a constant
    for row in range(rows):
        store(tile + row * PANEL, load(sums + row * sums.stride))
        store(tile + row * PANEL + LANES, load(sums + row * sums.stride + LANES))
    for k in range(depth):
        prefetch(ahead + k * pace)
        left, right = load_two(panel + k * PANEL)
        for row in range(rows):
            value, at = splat(x[row * x.stride + k]), tile + row * PANEL
            store(at, fma(value, left, load(at)))
            store(at + LANES, fma(value, right, load(at + LANES)))
    for row in range(rows):
        store(sums + row * sums.stride, load(tile + row * PANEL))
        store(sums + row * sums.stride + LANES, load(tile + row * PANEL + LANES))


@native
def pace_for(rows: int) -> int:
    """The elements to prefetch in each turn of a tile's loop, so that a panel takes as long to fetch as to use."""
    return -(-PANEL // -(-rows // TILE_ROWS))


@native
def add_product(sums: Pointer, x: Pointer, rows: int, panel: Pointer, depth: int, ahead: Pointer) -> None:
    """sums[:rows, :PANEL] += x[:rows, :depth] @ panel[:depth], while the next panel, `ahead`, comes from memory."""
    pace = pace_for(rows)
    while rows:
        size = TILE_ROWS if rows >= TILE_ROWS else min(rows, 4)
        if size == TILE_ROWS:
            _add_tile(sums, x, TILE_ROWS, panel, depth, ahead, pace)
        elif size == 4:
            _add_tile(sums, x, 4, panel, depth, ahead, pace)
        elif size == 3:
            _add_tile(sums, x, 3, panel, depth, ahead, pace)
        elif size == 2:
            _add_tile(sums, x, 2, panel, depth, ahead, pace)
        else:
            _add_tile(sums, x, 1, panel, depth, ahead, pace)
        sums, x, rows, ahead = sums + size * sums.stride, x + size * x.stride, rows - size, ahead + depth * pace


@native
def clear(floats: Pointer, count: int) -> None:
    """`count` is a multiple of LANES."""
    for at in range(0, count, LANES):
        store(floats + at, 0.0)


@native
def start_sums(sums: Pointer, rows: int, bias: Pointer) -> None:
    for row in range(rows):
        store(sums + row * PANEL, load(bias))
        store(sums + row * PANEL + LANES, load(bias + LANES))


@native
def write_sums(sums: Pointer, rows: int, out: Pointer, columns: int) -> None:
    for row in range(rows):
        store(out + row * out.stride, load(sums + row * PANEL), columns)
        store(out + row * out.stride + LANES, load(sums + row * PANEL + LANES), columns - LANES)


@native
def _one_row(x: Pointer, panels: Pointer, bias: Pointer, out: Pointer, inputs: int, columns: int) -> None:
    """Through _ABREAST panels at once: a single stream would leave memory idle, and its sums wait on each other."""
    tile = scratch(TILE_FLOATS, PANEL)
    for at in range(0, _ABREAST * PANEL, LANES):
        store(tile + at, load(bias + at))
    for k in range(inputs):
        for panel in range(_ABREAST):
            weights, sums = panels + panel * panels.stride + k * PANEL, tile + panel * PANEL
            prefetch(weights + _PREFETCH)
            left, right = load_two(weights)
            store(sums, fma(x[k], left, load(sums)))
            store(sums + LANES, fma(x[k], right, load(sums + LANES)))
    for at in range(0, _ABREAST * PANEL, LANES):
        store(out + at, load(tile + at), columns - at)


@native
def linear(share: Share, x: Pointer, panels: Pointer, bias: Pointer, out: Pointer, inputs: int, outputs: int) -> None:
    sums, count = scratch(BLOCK_FLOATS, PANEL), (outputs + PANEL - 1) // PANEL
    groups = count // _ABREAST if share.rows == 1 else 0
    for group in portion(share, groups):
        weights, column = panels + group * _ABREAST * panels.stride, group * _ABREAST * PANEL
        _one_row(x, weights, bias + column, out + column, inputs, outputs - column)
    for first in range(0, share.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, share.rows - first)
        for index in portion(share, count - groups * _ABREAST):
            panel = groups * _ABREAST + index
            weights, column = panels + panel * panels.stride, panel * PANEL
            start_sums(sums, rows, bias + column)
            add_product(sums, x + first * x.stride, rows, weights, inputs, weights + panels.stride)
            write_sums(sums, rows, out + first * out.stride + column, outputs - column)


@native
def lookup(share: Share, ids: Pointer, panels: Pointer, out: Pointer, width: int) -> None:
    """Reads rows back out of a packed matrix, so that tied embeddings are stored once."""
    for row in portion(share, share.rows):
        lane = ids[row] % PANEL
        if is_bfloat16(panels):
            lane = lane % LANES * 2 + lane // LANES
        column = panels + ids[row] // PANEL * panels.stride + lane
        for k in range(width):
            out[row * out.stride + k] = column[k * PANEL]
