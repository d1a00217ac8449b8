"""OPT. The 350M size has its norms after the residual sums, and embeddings narrower than its layers."""

from typing import Any

from tokenloft_engine.models.shape import LayerShape, Names, Shape, activation_named
from tokenloft_engine.models.transformer import Transformer
from tokenloft_kernels import AttentionSpec


class OPTForCausalLM(Transformer):
    names = Names(
        root="model",
        tokens="decoder.embed_tokens",
        positions="decoder.embed_positions",
        project_in="decoder.project_in",
        project_out="decoder.project_out",
        final_norm="decoder.final_layer_norm",
        layer="decoder.layers",
        attention_norm="self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
        unused=r"decoder\.version$",
    )

    @classmethod
    def describe(cls, config: Any, max_length: int) -> Shape:
        heads, head_size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        return Shape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.ffn_dim,
            layers=(LayerShape(AttentionSpec(heads, heads, head_size, head_size**-0.5)),) * config.num_hidden_layers,
            activation=activation_named(config.activation_function),
            tied_embeddings=config.tie_word_embeddings,
            norm_epsilon=1e-5,
            centered_norms=True,
            post_norm=not config.do_layer_norm_before,
            final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
            qkv_bias=config.enable_bias,
            attention_out_bias=config.enable_bias,
            mlp_bias=config.enable_bias,
            embedding_size=config.word_embed_proj_dim,
            learned_positions=config.max_position_embeddings,
            position_offset=2,
        )
