"""BERT, for embeddings."""

from dataclasses import replace
from typing import Any

from tokenloft_engine.errors import ModelError
from tokenloft_engine.models.shape import LayerShape, Names, Shape, activation_named
from tokenloft_engine.models.transformer import Transformer
from tokenloft_kernels import AttentionSpec


class BertModel(Transformer):
    names = Names(
        root="bert",
        tokens="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        token_types="embeddings.token_type_embeddings",
        embedding_norm="embeddings.LayerNorm",
        head=None,
        layer="encoder.layer",
        attention_norm="attention.output.LayerNorm",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mlp_norm="output.LayerNorm",
        mlp_in=("intermediate.dense",),
        mlp_out="output.dense",
        unused=r"^(pooler|cls|lm_head)\.|\.(position|token_type)_ids$",
    )

    @classmethod
    def describe(cls, config: Any, max_length: int) -> Shape:
        if (positions := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise ModelError(f"BERT with position_embedding_type {positions!r} is not supported.")
        heads, head_size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        attention = AttentionSpec(heads, heads, head_size, head_size**-0.5, causal=False)
        return Shape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=(LayerShape(attention),) * config.num_hidden_layers,
            activation=activation_named(config.hidden_act),
            norm_epsilon=config.layer_norm_eps,
            centered_norms=True,
            post_norm=True,
            qkv_bias=True,
            attention_out_bias=True,
            mlp_bias=True,
            learned_positions=cls.context_length(config),
            position_offset=config.max_position_embeddings - cls.context_length(config),
            token_types=config.type_vocab_size,
        )


class RobertaModel(BertModel):
    """XLM-RoBERTa too. Positions count from just past the padding token's id."""

    names = replace(BertModel.names, root="roberta")

    @classmethod
    def context_length(cls, config: Any) -> int:
        return super().context_length(config) - int(config.pad_token_id) - 1
