"""LoRA for a batch of many adapters: each run of rows with the same slot is two small matrix products."""

import numpy as np
import torch

from tokenloft_kernels.backend import Lora, LoraSlots
from tokenloft_kernels.cpu.matmul import PANEL, TILE_ROWS, add_product, clear, to_panels
from tokenloft_kernels.cpu.memory import untouched
from tokenloft_kernels.cpu.native import Share, native
from tokenloft_kernels.cpu.simd import LANES, Pointer, fma, load, scratch, store

MAX_RANK = 512
_ROWS = 4 * TILE_ROWS
_PREFETCH = 1024  # floats ahead
_SHRUNK_FLOATS, _SUMS_FLOATS = _ROWS * MAX_RANK, _ROWS * PANEL


class PanelLoraSlots(LoraSlots):
    """A slot is packed for its adapter's own rank, so a small adapter neither reads nor occupies the rest."""

    def __init__(self, slots: int, max_rank: int, inputs: int, outputs: int) -> None:
        if max_rank > MAX_RANK:
            raise ValueError(f"The CPU kernels take LoRA ranks up to {MAX_RANK}, not {max_rank}.")
        self.inputs, self.outputs = inputs, outputs
        self.shapes = np.zeros((slots, 2), np.int32)  # the rank, and whether there is a gain or shift
        self.down = untouched((slots, (max_rank + PANEL) * inputs), torch.float32)
        self.up = untouched((slots, (outputs + PANEL) * max_rank), torch.float32)
        self.affine = untouched((slots, 2, outputs), torch.float32)

    def load(self, slot: int, lora: Lora | None) -> None:
        self.shapes[slot] = 0
        if lora is None:
            return
        # Copied by NumPy, which is quick with the GIL: an adapter has hundreds of these.
        for store_in, matrix in (self.down, lora.down), (self.up, lora.up):
            panels = to_panels(matrix.float()).numpy()
            store_in.numpy()[slot, : panels.size].reshape(panels.shape)[:] = panels
        if affine := lora.gain is not None or lora.shift is not None:
            self.affine[slot, 0] = 1 if lora.gain is None else lora.gain
            self.affine[slot, 1] = 0 if lora.shift is None else lora.shift
        self.shapes[slot] = len(lora.down), affine


@native
def add_lora(
    share: Share,
    x: Pointer,
    slots: Pointer,
    shapes: Pointer,
    downs: Pointer,
    ups: Pointer,
    affines: Pointer,
    out: Pointer,
    inputs: int,
    outputs: int,
) -> None:
    end = segment = 0
    while end < share.rows:
        first, slot = end, slots[end]
        while end < min(share.rows, first + _ROWS) and slots[end] == slot:
            end += 1
        rows, rank, affine = end - first, shapes[2 * slot], shapes[2 * slot + 1]
        if not rank and not affine:
            continue
        segment += 1
        if (segment - 1) % share.parts != share.part:
            continue

        shrunk, sums = scratch(_SHRUNK_FLOATS, (rank + PANEL - 1) // PANEL * PANEL), scratch(_SUMS_FLOATS, PANEL)
        down, up, gain = downs + slot * downs.stride, ups + slot * ups.stride, affines + slot * affines.stride
        clear(shrunk, rows * shrunk.stride)
        for column in range(0, rank, PANEL):
            panel = down + column * inputs
            add_product(shrunk + column, x + first * x.stride, rows, panel, inputs, panel + _PREFETCH)
        for column in range(0, outputs, PANEL):
            panel, is_plain = up + column * rank, column + PANEL <= outputs and not affine
            if not is_plain:
                clear(sums, rows * PANEL)
            into = out + first * out.stride + column if is_plain else sums
            add_product(into, shrunk, rows, panel, rank, panel + _PREFETCH)
            for row in range(0 if is_plain else rows):
                for at in range(column, min(column + PANEL, outputs), LANES):
                    target, left = out + (first + row) * out.stride + at, outputs - at
                    value = load(target, left, 0.0) + load(sums + row * PANEL + (at - column))
                    if affine:
                        value = fma(value, load(gain + at, left, 0.0), load(gain + outputs + at, left, 0.0))
                    store(target, value, left)
