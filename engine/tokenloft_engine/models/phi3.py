"""Phi-3: Mistral with its projections stored fused."""

from dataclasses import replace

from tokenloft_engine.models.llama import MistralForCausalLM


class Phi3ForCausalLM(MistralForCausalLM):
    names = replace(MistralForCausalLM.names, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))
