"""A mixture of experts on the CPU. Routing happens inside the kernels, since a replay is told only its row count.

Each token is paired with each expert that it chose. The pairs are sorted by expert, so that an expert's rows are
adjacent and its weights are read once. An expert that no token chose is not read at all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloft_kernels.backend import Experts, Matrix
from tokenloft_kernels.cpu import elementwise, int8, matmul
from tokenloft_kernels.cpu.memory import HugePages
from tokenloft_kernels.cpu.native import Share, native, portion
from tokenloft_kernels.cpu.simd import LANES, Pointer, fma, load, splat, store


@dataclass(frozen=True)
class PanelExperts(Experts):
    """`weight` has the panels of one expert after another, and `bias` is [experts, outputs + PANEL]."""

    scales: Tensor | None  # for 8-bit weights, as in Int8Matrix


def stack(matrices: Sequence[Matrix], memory: HugePages) -> PanelExperts:
    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, out=memory.take((len(parts) * len(parts[0]), *parts[0].shape[1:]), parts[0].dtype))

    first, scales = matrices[0], [each.scales for each in matrices if isinstance(each, int8.Int8Matrix)]
    no_bias = torch.zeros(first.outputs + matmul.PANEL)
    biases = torch.stack([no_bias if each.bias is None else each.bias for each in matrices])
    weight = joined([each.weight for each in matrices])
    return PanelExperts(weight, biases, first.outputs, first.inputs, len(matrices), joined(scales) if scales else None)


@native
def route(
    share: Share, logits: Pointer, chosen: Pointer, weights: Pointer, count: int, top_k: int, among_chosen: int
) -> None:
    for row in portion(share, share.rows):
        scores, ids, out = logits + row * logits.stride, chosen + row * chosen.stride, weights + row * weights.stride
        for choice in range(top_k):
            best = -1
            for expert in range(count):
                if best < 0 or scores[expert] > scores[best]:
                    taken = False
                    for earlier in range(choice):
                        taken |= ids[earlier] == expert
                    best = best if taken else expert
            ids[choice] = best
        highest, total = scores[ids[0]], 0.0
        for at in range(top_k if among_chosen else count):
            total += math.exp(scores[ids[at] if among_chosen else at] - highest)
        for choice in range(top_k):
            out[choice] = math.exp(scores[ids[choice]] - highest) / total


@native
def sort_pairs(share: Share, chosen: Pointer, places: Pointer, starts: Pointer, count: int, top_k: int) -> None:
    """A counting sort, on one thread. Expert e gets the sorted rows from starts[e] up to starts[e + 1]."""
    for expert in range(count + 1):
        starts[expert] = 0
    for row in range(share.rows):
        for choice in range(top_k):
            starts[chosen[row * chosen.stride + choice]] += 1
    for expert in range(count):
        starts[expert + 1] += starts[expert]
    for row in range(share.rows):  # each entry now marks its expert's end, and counts down to its start
        for choice in range(top_k):
            expert = chosen[row * chosen.stride + choice]
            starts[expert] -= 1
            places[row * places.stride + choice] = starts[expert]


@native
def gather(share: Share, x: Pointer, places: Pointer, out: Pointer, width: int, top_k: int) -> None:
    for row in portion(share, share.rows):
        for choice in range(top_k):
            target = out + places[row * places.stride + choice] * out.stride
            for at in range(0, width, LANES):
                store(target + at, load(x + row * x.stride + at, width - at, 0.0), width - at)


@native
def _pieces(share: Share, starts: Pointer, count: int) -> int:
    """Into how many pieces each expert in use is cut. The pieces of all are then dealt out to the parts in turn.

    With few rows, an expert is cut no more than it takes to give all parts the same, since long runs stream best.
    """
    used, pieces = 0, 1
    for expert in range(count):
        used += starts[expert + 1] > starts[expert]
    while used * pieces % share.parts:
        pieces += 1
    return pieces if starts[count] <= 2 * used else share.parts


@native
def linear(
    share: Share,
    x: Pointer,
    starts: Pointer,
    panels: Pointer,
    biases: Pointer,
    out: Pointer,
    count: int,
    inputs: int,
    outputs: int,
) -> None:
    pieces, dealt, each = _pieces(share, starts, count), 0, (outputs + matmul.PANEL - 1) // matmul.PANEL
    for expert in range(count):
        first, rows = starts[expert], starts[expert + 1] - starts[expert]
        if rows:
            weights, bias = panels + expert * each * panels.stride, biases + expert * biases.stride
            for piece in range((share.part - dealt) % share.parts, pieces, share.parts):
                own = Share(rows, piece, pieces)
                matmul.linear(own, x + first * x.stride, weights, bias, out + first * out.stride, inputs, outputs)
            dealt += pieces


@native
def linear_int8(
    share: Share,
    x: Pointer,
    starts: Pointer,
    panels: Pointer,
    scales: Pointer,
    biases: Pointer,
    out: Pointer,
    count: int,
    outputs: int,
) -> None:
    pieces, dealt, each = _pieces(share, starts, count), 0, (outputs + matmul.PANEL - 1) // matmul.PANEL
    for expert in range(count):
        first, rows = starts[expert], starts[expert + 1] - starts[expert]
        if rows:
            weights, bias = panels + expert * each * panels.stride, biases + expert * biases.stride
            for piece in range((share.part - dealt) % share.parts, pieces, share.parts):
                own, scale = Share(rows, piece, pieces), scales + expert * each * scales.stride
                int8.linear(own, x + first * x.stride, weights, scale, bias, out + first * out.stride, outputs)
            dealt += pieces


@native
def round_pairs(share: Share, x: Pointer, rounded: Pointer, inputs: int, groups: int, top_k: int) -> None:
    int8.round_rows(Share(share.rows * top_k, share.part, share.parts), x, rounded, inputs, groups)


@native
def activate_pairs(share: Share, x: Pointer, out: Pointer, width: int, activation: int, top_k: int) -> None:
    elementwise.activate(Share(share.rows * top_k, share.part, share.parts), x, out, width, activation, True)


@native
def combine(
    share: Share, pairs: Pointer, places: Pointer, weights: Pointer, out: Pointer, width: int, top_k: int
) -> None:
    for row in portion(share, share.rows):
        for at in range(0, width, LANES):
            total = splat(0.0)
            for choice in range(top_k):
                source = pairs + places[row * places.stride + choice] * pairs.stride
                total = fma(load(source + at, width - at, 0.0), weights[row * weights.stride + choice], total)
            store(out + row * out.stride + at, total, width - at)
