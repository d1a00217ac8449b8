"""The forms in which a weight matrix reaches `Backend.pack`. Each matrix has its own, so one model may mix them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

INT8_GROUP = 64
_ROWS_AT_ONCE = 1024  # rounded at a time, so that no float32 copy of a whole matrix exists


@dataclass(frozen=True)
class Int8Weight:
    """Integers with a scale for each output and each INT8_GROUP inputs. The last group is padded with zeros."""

    values: Tensor  # [outputs, groups * INT8_GROUP] int8
    scales: Tensor  # [outputs, groups] float32
    inputs: int

    @classmethod
    def round(cls, weight: Tensor) -> "Int8Weight":
        outputs, inputs = weight.shape
        groups = -(-inputs // INT8_GROUP)
        values, scales = torch.empty(outputs, groups, INT8_GROUP, dtype=torch.int8), torch.empty(outputs, groups, 1)
        for rows, target, scale in zip(*(each.split(_ROWS_AT_ONCE) for each in (weight, values, scales)), strict=True):
            grouped = torch.nn.functional.pad(rows.float(), (0, -inputs % INT8_GROUP)).reshape(target.shape)
            scale[:] = (grouped.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
            target[:] = (grouped / scale).round()
        return cls(values.flatten(1), scales[..., 0], inputs)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    def __getitem__(self, outputs: Tensor | slice) -> "Int8Weight":
        return Int8Weight(self.values[outputs], self.scales[outputs], self.inputs)


Weight: TypeAlias = Tensor | Int8Weight  # [outputs, inputs], on the host


def to_floats(weight: Weight) -> Tensor:
    """The numbers that a weight stands for. A back end with no kernel for its format multiplies by these."""
    if isinstance(weight, Tensor):
        return weight
    return (weight.values * weight.scales.repeat_interleave(INT8_GROUP, dim=1))[:, : weight.inputs]


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One matrix with the outputs of all. Where their formats differ it holds floats, which lose nothing."""
    if len(weights) == 1:
        return weights[0]
    rounded = [weight for weight in weights if isinstance(weight, Int8Weight)]
    if len(rounded) < len(weights):
        return torch.cat([to_floats(weight) for weight in weights])
    values, scales = torch.cat([each.values for each in rounded]), torch.cat([each.scales for each in rounded])
    return Int8Weight(values, scales, rounded[0].inputs)
