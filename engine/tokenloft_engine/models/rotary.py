"""Tables for rotary positions."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenloft_engine.errors import ModelError
from tokenloft_kernels import Rotary


def rotary_from_config(config: Any, head_size: int, length: int, layer_type: str | None = None) -> Rotary:
    """LongRoPE takes its long factors when `length` passes the original context: cached keys cannot change later."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        features = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        return rotary_table(plain_frequencies(parameters["rope_theta"], features), length)
    if kind not in ROPE_INIT_FUNCTIONS:
        raise ModelError(f"The RoPE scaling {kind!r} is not supported. Known: {', '.join(ROPE_INIT_FUNCTIONS)}.")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    return rotary_table(frequencies, length, scale)


def plain_frequencies(base: float, features: int) -> Tensor:
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, features, 2).float() / features)
    return frequencies


def rotary_table(frequencies: Tensor, length: int, scale: float = 1.0, interleaved: bool = False) -> Rotary:
    angles = torch.arange(length).float()[:, None] * frequencies  # in float32, as the models were trained
    return Rotary(angles.cos() * scale, angles.sin() * scale, interleaved)
