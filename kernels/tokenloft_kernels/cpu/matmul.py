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
PREFETCH = 2048  # elements ahead


def to_panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] to a view of shape [panels, inputs, ...] in the order that the kernels read."""
    if padding := -len(weight) % PANEL:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    halves: Tensor = weight.unflatten(0, (-1, 2, LANES))
    return halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


@native
def _add_tile(sums: Pointer, x: Pointer, rows: int, panel: Pointer, depth: int) -> None:
    tile = scratch(TILE_FLOATS, PANEL)  # lives in registers, because `rows` is a constant
    for row in range(rows):
        store(tile + row * PANEL, load(sums + row * sums.stride))
        store(tile + row * PANEL + LANES, load(sums + row * sums.stride + LANES))
    for k in range(depth):
        prefetch(panel + k * PANEL + PREFETCH)
        left, right = load_two(panel + k * PANEL)
        for row in range(rows):
            value, at = splat(x[row * x.stride + k]), tile + row * PANEL
            store(at, fma(value, left, load(at)))
            store(at + LANES, fma(value, right, load(at + LANES)))
    for row in range(rows):
        store(sums + row * sums.stride, load(tile + row * PANEL))
        store(sums + row * sums.stride + LANES, load(tile + row * PANEL + LANES))


@native
def add_product(sums: Pointer, x: Pointer, rows: int, panel: Pointer, depth: int) -> None:
    """sums[:rows, :PANEL] += x[:rows, :depth] @ panel[:depth]"""
    while rows:
        size = TILE_ROWS if rows >= TILE_ROWS else min(rows, 4)
        if size == TILE_ROWS:
            _add_tile(sums, x, TILE_ROWS, panel, depth)
        elif size == 4:
            _add_tile(sums, x, 4, panel, depth)
        elif size == 3:
            _add_tile(sums, x, 3, panel, depth)
        elif size == 2:
            _add_tile(sums, x, 2, panel, depth)
        else:
            _add_tile(sums, x, 1, panel, depth)
        sums, x, rows = sums + size * sums.stride, x + size * x.stride, rows - size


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
def linear(share: Share, x: Pointer, panels: Pointer, bias: Pointer, out: Pointer, inputs: int, outputs: int) -> None:
    sums = scratch(BLOCK_FLOATS, PANEL)
    for first in range(0, share.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, share.rows - first)
        for panel in portion(share, (outputs + PANEL - 1) // PANEL):
            start_sums(sums, rows, bias + panel * PANEL)
            add_product(sums, x + first * x.stride, rows, panels + panel * panels.stride, inputs)
            write_sums(sums, rows, out + first * out.stride + panel * PANEL, outputs - panel * PANEL)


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
