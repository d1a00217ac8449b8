"""Matrix products on 8-bit weights. Each output has a scale for every GROUP inputs; activations stay float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloft_kernels.backend import Matrix
from tokenloft_kernels.cpu import matmul
from tokenloft_kernels.cpu.matmul import BLOCK_FLOATS, BLOCK_ROWS, PANEL, PREFETCH, TILE_FLOATS, TILE_ROWS
from tokenloft_kernels.cpu.memory import untouched
from tokenloft_kernels.cpu.native import Share, native, portion
from tokenloft_kernels.cpu.simd import LANES, Pointer, fma, load, load_two, prefetch, scratch, splat, store

GROUP = 64
_ROWS_AT_ONCE = 32 * PANEL  # quantized at a time, so that no float32 copy of a whole matrix exists


@dataclass(frozen=True)
class Int8Matrix(Matrix):
    scales: Tensor  # [panels, groups, PANEL]


def quantize(weight: Tensor, bias: Tensor | None) -> Int8Matrix:
    outputs, inputs = weight.shape
    count, groups = -(-outputs // PANEL), -(-inputs // GROUP)
    panels, scales = (
        untouched((count, inputs, 2, LANES), torch.int8),
        untouched((count, groups, 2, LANES), torch.float32),
    )
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = torch.nn.functional.pad(weight[first : first + _ROWS_AT_ONCE].float(), (0, -inputs % GROUP))
        scale = (rows.view(-1, groups, GROUP).abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        steps = (rows.view(-1, groups, GROUP) / scale).round().to(torch.int8).flatten(1)[:, :inputs]
        here = slice(first // PANEL, (first + _ROWS_AT_ONCE) // PANEL)
        panels[here], scales[here] = matmul.to_panels(steps), matmul.to_panels(scale[..., 0])
    return Int8Matrix(panels, bias, outputs, inputs, scales)


@native
def _add_scaled(sums: Pointer, partial: Pointer, scales: Pointer) -> None:
    store(sums, fma(load(partial), load(scales), load(sums)))
    store(sums + LANES, fma(load(partial + LANES), load(scales + LANES), load(sums + LANES)))


@native
def _add_two_groups(sums: Pointer, x: Pointer, panel: Pointer, scales: Pointer) -> None:
    """For one row. The sums of one group wait on each other; with two in flight, memory sets the pace instead."""
    partial = scratch(TILE_FLOATS, PANEL)
    matmul.clear(partial, 2 * PANEL)
    for k in range(GROUP):
        prefetch(panel + 2 * k * PANEL + 2 * PREFETCH)
        for group in range(2):
            left, right = load_two(panel + (group * GROUP + k) * PANEL)
            value, at = splat(x[group * GROUP + k]), partial + group * PANEL
            store(at, fma(value, left, load(at)))
            store(at + LANES, fma(value, right, load(at + LANES)))
    _add_scaled(sums, partial, scales)
    _add_scaled(sums, partial + PANEL, scales + PANEL)


@native
def _add_product(sums: Pointer, x: Pointer, rows: int, panel: Pointer, scales: Pointer, inputs: int) -> None:
    done, partial = 0, scratch(TILE_FLOATS, PANEL)
    while rows == 1 and done + 2 * GROUP <= inputs:
        _add_two_groups(sums, x + done, panel + done * PANEL, scales + done // GROUP * PANEL)
        done += 2 * GROUP
    for first in range(0, rows, TILE_ROWS):
        count = min(TILE_ROWS, rows - first)
        for k in range(done, inputs, GROUP):
            matmul.clear(partial, TILE_FLOATS)
            matmul.add_product(partial, x + first * x.stride + k, count, panel + k * PANEL, min(GROUP, inputs - k))
            for row in range(count):
                _add_scaled(sums + (first + row) * PANEL, partial + row * PANEL, scales + k // GROUP * PANEL)


@native
def linear(
    share: Share, x: Pointer, panels: Pointer, bias: Pointer, out: Pointer, inputs: int, outputs: int, scales: Pointer
) -> None:
    sums = scratch(BLOCK_FLOATS, PANEL)
    for first in range(0, share.rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, share.rows - first)
        for panel in portion(share, (outputs + PANEL - 1) // PANEL):
            matmul.start_sums(sums, rows, bias + panel * PANEL)
            weights = panels + panel * panels.stride
            _add_product(sums, x + first * x.stride, rows, weights, scales + panel * scales.stride, inputs)
            matmul.write_sums(sums, rows, out + first * out.stride + panel * PANEL, outputs - panel * PANEL)


@native
def lookup(share: Share, ids: Pointer, panels: Pointer, out: Pointer, width: int, scales: Pointer) -> None:
    matmul.lookup(share, ids, panels, out, width)
    for row in portion(share, share.rows):
        scale = scales + ids[row] // PANEL * scales.stride + ids[row] % PANEL
        for k in range(width):
            out[row * out.stride + k] *= scale[k // GROUP * PANEL]
