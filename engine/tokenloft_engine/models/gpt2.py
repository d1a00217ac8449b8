"""GPT-2."""

from typing import Any

from tokenloft_engine.models.shape import LayerShape, Names, Shape, activation_named
from tokenloft_engine.models.transformer import Transformer
from tokenloft_kernels import AttentionSpec


class GPT2LMHeadModel(Transformer):
    names = Names(
        root="transformer",
        tokens="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        transposed=True,
        unused=r"\.attn\.(masked_)?bias$",
    )

    @classmethod
    def describe(cls, config: Any, max_length: int) -> Shape:
        head_size = config.n_embd // config.n_head
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        divisors = (layer + 1 if config.scale_attn_by_inverse_layer_idx else 1 for layer in range(config.n_layer))
        return Shape(
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            layers=tuple(
                LayerShape(AttentionSpec(config.n_head, config.n_head, head_size, scale / by)) for by in divisors
            ),
            activation=activation_named(config.activation_function),
            tied_embeddings=config.tie_word_embeddings,
            norm_epsilon=config.layer_norm_epsilon,
            centered_norms=True,
            qkv_bias=True,
            attention_out_bias=True,
            mlp_bias=True,
            learned_positions=config.n_positions,
        )
