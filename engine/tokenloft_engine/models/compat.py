"""The attributes and keywords that these classes were released with. Families outside the tree use them."""

from tokenloft_engine.models.batch import ForwardBatch
from tokenloft_engine.models.decoder_layer import DecoderLayer
from tokenloft_kernels.renames import keep_attributes, with_old_keywords

keep_attributes(ForwardBatch, plan="metadata")
ForwardBatch.__init__ = with_old_keywords(ForwardBatch.__init__, plan="metadata")  # type: ignore[method-assign]
keep_attributes(
    DecoderLayer,
    attention="mixer.spec",
    attention_out="mixer.out",
    mlp_in="mlp.up",
    mlp_out="mlp.down",
    **{
        name: f"mixer.{name}"
        for name in ("index", "rotary", "qkv", "query_norm", "key_norm", "query_width", "key_width")
    },
)
