"""Programs written against version 1 (commit 28de804). They passed there: never change them to suit newer code."""

import asyncio
from dataclasses import replace

import pytest
import torch
from tokenloft_engine.batch import Batch
from tokenloft_engine.models.block import Block, apply_norm
from tokenloft_engine.models.checkpoint import Checkpoint, bytes_on_disk
from tokenloft_engine.models.hub import fetch_model
from tokenloft_engine.models.loading import load_model

from tests import tiny
from tokenloft_engine import (
    ContextLengthError,
    Engine,
    EngineConfig,
    EngineLoop,
    ModelError,
    ModelRegistry,
    Request,
    SamplingParams,
    merge,
)
from tokenloft_engine.models.layers import Layer, Linear, Norm
from tokenloft_engine.models.llama import LlamaForCausalLM
from tokenloft_engine.models.pooling import Pooling
from tokenloft_engine.models.rotary import rotary_from_config
from tokenloft_engine.models.shape import LayerShape, Names, Shape, activation_named
from tokenloft_engine.models.transformer import Transformer, is_capturable
from tokenloft_kernels import AttentionSpec, Plan, Span

CONFIG = EngineConfig(device="cpu", dtype="float32", kv_cache_tokens=512)
PROMPT = tiny.prompt(20)


@pytest.fixture
def load_as(checkpoints, tmp_path):
    """Loads the tiny Llama under an architecture of its own, so that the built-in one stays as it is."""

    def load(family):
        for path in checkpoints("llama").iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes())
        config, name = tmp_path / "config.json", f"Outside{family.__name__}"
        config.write_text(config.read_text().replace("LlamaForCausalLM", name))
        ModelRegistry.register_model(name, family)
        return Engine.load(tmp_path, CONFIG)

    return load


@pytest.fixture
def expected(checkpoints):
    return tiny.reference(checkpoints("llama"))


def greedy(name, tokens=4, **fields):
    return Request(name, PROMPT, SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True), **fields)


def assert_equal(engine, reference, **fields):
    """Scores a prompt, and then decodes, which takes another path through the model."""
    scoring = Request("score", PROMPT, SamplingParams(max_tokens=1, logprobs=0), echo="", **fields)
    (scored,) = engine.generate([scoring])
    found = [each.logprob for each in scored.logprobs[1 : len(PROMPT)]]
    assert found == pytest.approx(tiny.scores_of(reference, PROMPT), abs=2e-4)
    assert engine.generate([greedy("decode", **fields)])[0].token_ids == tiny.greedy(reference, PROMPT, 4)


class FromScratch(Transformer):
    names = Names(
        root="model",
        tokens="embed_tokens",
        final_norm="norm",
        layer="layers",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        mlp_in=("mlp.gate_proj", "mlp.up_proj"),
        mlp_out="mlp.down_proj",
    )

    @classmethod
    def context_length(cls, config):
        return 64

    @classmethod
    def describe(cls, config, max_length):
        size = config.head_dim
        attention = AttentionSpec(config.num_attention_heads, config.num_key_value_heads, size, size**-0.5)
        return Shape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=(LayerShape(attention, rotary_from_config(config, size, max_length)),) * config.num_hidden_layers,
            activation=activation_named(config.hidden_act),
            gated=True,
            tied_embeddings=True,
            norm_epsilon=config.rms_norm_eps,
        )


def test_a_family_stated_from_scratch(load_as, expected, checkpoints, tmp_path_factory):
    engine = load_as(FromScratch)
    assert (engine.max_model_len, is_capturable(engine.model)) == (64, True)
    assert_equal(engine, expected)
    adapted = tiny.save_adapter(folder := tmp_path_factory.mktemp("adapter"), checkpoints("llama"))
    assert_equal(engine, adapted, adapter=engine.adapters.open(folder))


class Windowed(LlamaForCausalLM):
    @classmethod
    def window(cls, config, layer):
        return 20

    @classmethod
    def describe(cls, config, max_length):
        return replace(super().describe(config, max_length), norm_epsilon=0.5)


def test_a_family_that_changes_the_shape(load_as, expected):
    for module in expected.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.5
    engine = load_as(Windowed)
    assert [layer.attention.window for layer in engine.model.shape.layers] == [20, 20]
    (output,) = engine.generate([greedy("a", 1)])
    assert output.token_ids == tiny.greedy(expected, PROMPT, 1)


class Scaled(LlamaForCausalLM):
    def embed(self, batch):
        assert isinstance(batch, Batch)
        return super().embed(batch) * 2

    def compute_logits(self, hidden, batch):
        return super().compute_logits(hidden, batch) / 3


def test_overrides_of_the_two_ends(load_as, expected):
    expected.model.embed_tokens.register_forward_hook(lambda module, args, output: output * 2)
    expected.lm_head.register_forward_hook(lambda module, args, output: output / 3)
    engine = load_as(Scaled)
    assert is_capturable(engine.model)
    assert_equal(engine, expected)


class ByForward(LlamaForCausalLM):
    def forward(self, batch):
        return apply_norm(self.final_norm, self.layers[0](self.embed(batch), batch), batch)


class ByRunLayers(LlamaForCausalLM):
    def run_layers(self, x, batch):
        return self.final_norm(self.layers[0](x, batch) * 1, batch.slots)


class ByRunLastLayer(LlamaForCausalLM):
    def run_last_layer(self, x, batch):
        return apply_norm(self.final_norm, batch.pick(x) * 1, batch.picked())


class Skipped(Layer):
    def forward(self, x, batch):
        return x * 1


class ByReplacingALayer(LlamaForCausalLM):
    def __init__(self, config, checkpoint, backend, max_length, generates):
        super().__init__(config, checkpoint, backend, max_length, generates)
        self.layers[1] = Skipped()


class ByAHook(LlamaForCausalLM):
    def __init__(self, *args):
        super().__init__(*args)
        self.layers[1].register_forward_hook(lambda module, args, output: args[0] * 1)


@pytest.mark.parametrize("family", [ByForward, ByRunLayers, ByRunLastLayer, ByReplacingALayer, ByAHook])
def test_ways_to_leave_out_the_last_layer(load_as, expected, family):
    del expected.model.layers[1]
    engine = load_as(family)
    assert not is_capturable(engine.model)
    assert_equal(engine, expected)


class ByRunEarlyLayers(LlamaForCausalLM):
    def run_early_layers(self, x, batch):
        return super().run_early_layers(x, batch) * 0.5


def test_an_override_between_the_layers(load_as, expected):
    expected.model.layers[0].register_forward_hook(lambda module, args, output: output * 0.5)
    assert_equal(load_as(ByRunEarlyLayers), expected)


class HalvedBlock(Block):
    """Both branches, written out over the back end, with their outputs halved."""

    def attend(self, x, batch):
        qkv = self.qkv(x, batch.slots)
        rotated = qkv[:, : self.query_width + self.key_width]
        self.backend.rotate(rotated, self.attention.head_size, self.rotary, batch.plan)
        attended = self.backend.attend(qkv, batch.caches[self.index], self.attention, batch.plan)
        return self.attention_out(batch.pick(attended), batch.picked().slots) * 0.5

    def feed_forward(self, x, batch):
        gate, up = self.mlp_in(x, batch.slots).chunk(2, dim=1)
        return self.mlp_out(torch.nn.functional.silu(gate) * up, batch.slots) * 0.5


class HalvedThroughSuper(Block):
    def attend(self, x, batch):
        return super().attend(x, batch) * 0.5

    def feed_forward(self, x, batch):
        return super().feed_forward(x, batch) * 0.5


@pytest.mark.parametrize("block", [HalvedBlock, HalvedThroughSuper])
def test_a_subclass_of_block(load_as, expected, block):
    class WithOwnBlock(LlamaForCausalLM):
        def __init__(self, config, checkpoint, backend, max_length, generates):
            super().__init__(config, checkpoint, backend, max_length, generates)
            assert all(isinstance(layer, Block) for layer in self.layers)
            self.layers[0] = block(checkpoint, backend, self.shape, self.names, 0)

    for linear in expected.model.layers[0].self_attn.o_proj, expected.model.layers[0].mlp.down_proj:
        linear.weight.data *= 0.5
    engine = load_as(WithOwnBlock)
    assert not is_capturable(engine.model)
    assert_equal(engine, expected)


class HalvedLinear(Linear):
    def forward(self, x, slots):
        return super().forward(x, slots) * 0.5


class DoubledNorm(Norm):
    def forward(self, x, slots, out=None):
        return super().forward(x, slots, out) * 2


class WithOwnModules(LlamaForCausalLM):
    def __init__(self, config, checkpoint, backend, max_length, generates):
        super().__init__(config, checkpoint, backend, max_length, generates)
        layer, name, hidden = self.layers[0], "model.layers.0", self.shape.hidden_size
        layer.mlp_out = HalvedLinear.load(checkpoint, backend, self.shape.mlp_size, {f"{name}.mlp.down_proj": hidden})
        layer.mlp_norm = DoubledNorm(checkpoint, backend, self.shape, f"{name}.post_attention_layernorm", hidden)
        weight = checkpoint.take(f"{name}.self_attn.o_proj.weight", hidden, layer.query_width)
        layer.attention_out = Linear(backend, backend.pack(weight * 3), {f"{name}.self_attn.o_proj": hidden})


def test_modules_that_are_replaced_inside_a_block(load_as, expected):
    layer = expected.model.layers[0]
    layer.mlp.down_proj.weight.data *= 0.5
    layer.post_attention_layernorm.weight.data *= 2
    layer.self_attn.o_proj.weight.data *= 3
    assert_equal(load_as(WithOwnModules), expected)


@torch.inference_mode()
def test_a_model_runs_on_a_batch_made_by_hand(checkpoints, expected):
    model = load_model(checkpoints("llama"), CONFIG).model
    backend = model.backend
    plan = Plan(32, 2, 64, backend.page_size, backend.device)
    plan.fill([Span(PROMPT, 0, range(-(-len(PROMPT) // backend.page_size)))])
    batch = Batch(plan, [backend.allocate_cache(4, layer.attention) for layer in model.shape.layers])
    logits = model.compute_logits(model(batch), batch)
    assert torch.allclose(logits.log_softmax(-1), tiny.logprobs_of(expected, PROMPT), atol=2e-4)


def test_reading_a_checkpoint(checkpoints, expected):
    folder = fetch_model(str(checkpoints("llama")))
    assert bytes_on_disk(folder) == (folder / "model.safetensors").stat().st_size
    assert Pooling.load(folder, causal=True) == Pooling("lasttoken", normalize=True, max_length=None)
    checkpoint = Checkpoint(folder, "model")
    assert "model.norm.weight" in checkpoint
    assert torch.equal(checkpoint.take("model.norm.weight", 48), expected.model.norm.weight)
    with pytest.raises(ModelError, match="unexpected weights"):
        checkpoint.finish("^$")


def test_the_engine_step_by_step(checkpoints, expected):
    engine = Engine.load(checkpoints("llama"), CONFIG)
    assert engine.tokenizer.decode(engine.tokenizer.encode("the owl")) == "the owl"
    with pytest.raises(ContextLengthError):
        engine.add(greedy("long", 1000))
    engine.add(greedy("kept"))
    engine.add(greedy("dropped", 100))
    engine.abort("dropped")
    deltas = []
    while engine.busy:
        deltas += engine.step()
    kept, dropped = (merge(each for each in deltas if each.request_id == name) for name in ("kept", "dropped"))
    assert (kept.token_ids, kept.finish_reason) == (tiny.greedy(expected, PROMPT, 4), "length")
    assert (dropped.token_ids, dropped.finish_reason) == ((), "abort")
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.preemptions, stats.adapters) == (0, 0, 0, ())
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (len(PROMPT), 0, 4)
    assert (stats.kv_tokens_used, stats.kv_tokens) == (0, 512)


async def test_the_engine_under_asyncio(checkpoints, expected):
    engine, loop = await asyncio.to_thread(Engine.load, checkpoints("llama"), CONFIG), EngineLoop()
    job = loop.submit(engine, [greedy("a", allowance=1)])
    job.extend(0, 3)
    output = merge([delta async for deltas in job for _, delta in deltas])
    await loop.stop()
    assert output.token_ids == tiny.greedy(expected, PROMPT, 4)
