"""Qwen: Llama with a window on some layers, and either biased or normalized queries and keys."""

from dataclasses import replace
from typing import Any

from tokenloft_engine.models.llama import LlamaForCausalLM
from tokenloft_engine.models.shape import Shape


class _Qwen(LlamaForCausalLM):
    @classmethod
    def window(cls, config: Any, layer: int) -> int | None:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Qwen2ForCausalLM(_Qwen):
    @classmethod
    def describe(cls, config: Any, max_length: int) -> Shape:
        return replace(super().describe(config, max_length), qkv_bias=True, attention_out_bias=False)


class Qwen3ForCausalLM(_Qwen):
    names = replace(_Qwen.names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
