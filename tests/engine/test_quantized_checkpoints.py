"""Quantized safetensors checkpoints, against transformers on the weights that the format's makers say they hold."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import architectures, tiny
from tests.engine.conftest import load, scores, scoring_request
from tests.engine.test_models import edit_json, edit_weights
from tokenloft_engine import ModelError
from tokenloft_engine.models.bridge import reading

GROUP = 32


def words(fields, bits, order=None):
    """Packs the last axis into int32, lowest first."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def random_integers(weight, bits, group_of):
    """Codes, zero points and scales with about the spread of `weight`, and the matrix that they stand for."""
    codes = torch.randint(1 << bits, weight.shape)
    zeros = torch.randint(-1, 2, (len(weight), weight.shape[1] // GROUP)) + (1 << bits - 1)
    scales = ((torch.rand(zeros.shape) + 1) * 2 * weight.std() / (1 << bits)).half()
    return codes, zeros, scales.T.contiguous(), (codes - zeros[:, group_of]) * scales[:, group_of].float()


def awq(weight):
    codes, zeros, scales, values = random_integers(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    packed = [words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros)]
    return dict(zip(["qweight", "qzeros", "scales"], [*packed, scales], strict=True)), values


def gptq(bits, act_order=False, zero_offset=1):
    def pack(weight):
        inputs, shuffle = weight.shape[1], torch.Generator().manual_seed(weight.shape[1])  # q, k and v share an order
        group_of = (torch.randperm(inputs, generator=shuffle) if act_order else torch.arange(inputs)) // GROUP
        codes, zeros, scales, values = random_integers(weight, bits, group_of)
        stored = {"qweight": words(codes, bits).T.contiguous(), "qzeros": words(zeros.T - zero_offset, bits)}
        return stored | {"scales": scales, "g_idx": group_of.int()}, values

    return pack


def fp8(weight):
    scale = weight.abs().max() / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": scale, "input_scale": torch.ones(())}, stored.float() * scale


def block_fp8(weight):
    scales = (torch.rand(-(-len(weight) // 48), -(-weight.shape[1] // 64)) + 1) * weight.abs().max() / 448
    each = scales.repeat_interleave(48, 0).repeat_interleave(64, 1)[: len(weight), : weight.shape[1]]
    stored = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale_inv": scales}, stored.float() * each


def compressed(form, **options):
    """Written and read back by the compressed-tensors library."""
    args = QuantizationArgs(**options)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(form),
    )

    def pack(weight):
        groups = weight.view(len(weight), -1, args.group_size or weight.shape[1])
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return {name: each.contiguous() for name, each in stored.items()}, compressor.decompress(stored, scheme)[
            "weight"
        ]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}, pack


SCHEMES = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}, awq),
    "gptq": ({"quant_method": "gptq", "bits": 4}, gptq(4)),
    "gptq act-order": ({"quant_method": "gptq", "bits": 4, "desc_act": True}, gptq(4, act_order=True)),
    "gptq v2, 8 bits": ({"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}, gptq(8, zero_offset=0)),
    "gptq, 2 bits": ({"quant_method": "gptq", "bits": 2}, gptq(2)),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "fp8 by block": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]}, block_fp8),
    "w4a16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=GROUP),
    "w4a16 asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=GROUP, symmetric=False),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed fp8": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
}
SIZES = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    changes = {"qwen3": SIZES, "qwen3_moe": SIZES, "gemma2": {"intermediate_size": 96}, "glm4_moe": SIZES}
    return {kind: architectures.save(tmp_path_factory.mktemp(kind), kind, **each) for kind, each in changes.items()}


def quantize(original, tmp_path, scheme):
    """Returns the quantized folder, and the model in floats. The first layer's v is left as it is."""
    (settings, pack), folders = SCHEMES[scheme], [shutil.copytree(original, tmp_path / name) for name in "qf"]
    torch.manual_seed(0)
    stored, floats = (load_file(original / "model.safetensors") for _ in folders)
    for name in [name for name in floats if name.endswith("_proj.weight") and "0.self_attn.v" not in name]:
        tensors, floats[name] = pack(stored.pop(name))
        stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
    for folder, tensors in zip(folders, (stored, floats), strict=True):
        save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_json(folders[0] / "config.json", quantization_config=settings)
    return folders


def assert_equal(folder, floats, **settings):
    # The kernels of each form have tests of their own, and take seconds to compile.
    engine, prompt = load(folder, **{"attention_backend": "reference"} | settings), tiny.prompt(20)
    (output,) = engine.generate([scoring_request("a", prompt)])
    assert scores(output) == pytest.approx(tiny.scores_of(tiny.reference(floats), prompt), abs=3e-4)
    return engine


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_read_exactly(originals, tmp_path, scheme):
    assert_equal(*quantize(originals["qwen3"], tmp_path, scheme))


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("qwen3_moe", "awq"), ("gemma2", "gptq act-order"), ("glm4_moe", "fp8 by block")]
)
def test_experts_and_bridged_models(originals, tmp_path, model_type, scheme):
    assert_equal(*quantize(originals[model_type], tmp_path, scheme))


def test_a_bridged_model_never_holds_its_quantized_matrices_as_floats(originals, tmp_path, monkeypatch):
    read_model, sizes = reading.read_model, {}

    def measured(*arguments):
        model = read_model(*arguments)
        sizes.update({name: each.untyped_storage().nbytes() for name, each in model.named_parameters()})
        return model

    monkeypatch.setattr("tokenloft_engine.loading.read_model", measured)
    assert_equal(*quantize(originals["glm4_moe"], tmp_path, "w4a16"))
    assert [name for name, size in sizes.items() if "_proj" in name and size > 4] == [
        "model.layers.0.self_attn.v_proj.weight"
    ]


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_mxfp4_experts(tmp_path, model_impl):
    floats = architectures.save(tmp_path / "floats", "gpt_oss", **SIZES)
    folder, stored = shutil.copytree(floats, tmp_path / "mxfp4"), load_file(floats / "model.safetensors")
    values = dict(stored)
    for name in [name for name in values if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(stored, folder / "model.safetensors")
    save_file(values, floats / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_equal(folder, floats, model_impl=model_impl)


def test_an_adapter_applies_on_the_cpus_packed_form(originals, tmp_path):
    folder, floats = quantize(originals["qwen3"], tmp_path, "fp8 by block")
    engine, prompt = assert_equal(folder, floats, attention_backend="cpu"), tiny.prompt(20)
    expected = tiny.scores_of(tiny.save_adapter(tmp_path / "adapter", floats, use_dora=True), prompt)
    (output,) = engine.generate([scoring_request("a", prompt, adapter=engine.adapters.open(tmp_path / "adapter"))])
    assert scores(output) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        (SCHEMES["w4a16"][0] | {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        (SCHEMES["w4a16"][0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity 'sparse-24-bitmask'"),
        ({"quant_method": "gptq"}, "not valid: KeyError.'bits'"),
        ("fp8", "it is 'fp8', and not an object"),
        ({"quant_method": "fp8", "weight_block_size": [128, "128"]}, "fp8 with blocks of .128, '128'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "fp8 with blocks of .0, 128"),
    ],
)
def test_another_scheme_is_refused_by_name_from_the_config_alone(originals, tmp_path, settings, named):
    config = json.loads((originals["qwen3"] / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: {name: each for name, each in stored.items() if name != f"{DOWN}.qzeros"}, "lacks .*qzeros"),
        (lambda stored: stored | {f"{DOWN}.scales": torch.ones(3, 7).half()}, f"{DOWN} cannot be read"),
        (lambda stored: stored | {f"{DOWN}.qweight": stored[f"{DOWN}.qweight"][:5].clone()}, "qweight has shape"),
        (lambda stored: stored | {f"{DOWN}.g_idx": torch.zeros(96).int()}, "same number of inputs in each group"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(originals, tmp_path, change, message):
    folder, _ = quantize(originals["qwen3"], tmp_path, "gptq")
    edit_weights(folder, change)
    with pytest.raises(ModelError, match=message):
        load(folder, attention_backend="reference")


def test_a_quantized_checkpoint_is_not_quantized_again(originals, tmp_path):
    with pytest.raises(ModelError, match="already quantized"):
        load(quantize(originals["qwen3"], tmp_path, "awq")[0], quantization="int4")
