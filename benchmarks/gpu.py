"""The engine on random weights of Llama's shapes, beside transformers and beside the GPU's measured limits.

`python -m tests.gpu` runs it after the tests. It needs no network and no Django.
"""

import argparse
import gc
import json
import random
import statistics
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer as RustTokenizer
from tokenizers import models

from tokenloft_engine import Adapter, Engine, EngineConfig, Request, SamplingParams
from tokenloft_engine.adapters.weights import AdapterWeights
from tokenloft_engine.checkpoints.checkpoint import Checkpoint
from tokenloft_engine.execution.memory import reclaim
from tokenloft_engine.loading import LoadedModel
from tokenloft_engine.models.layers import Linear
from tokenloft_engine.models.llama import LlamaForCausalLM
from tokenloft_engine.models.pooling import Pooling
from tokenloft_engine.text.tokenizer import Tokenizer
from tokenloft_kernels import BACKENDS, Lora, usable_backends
from tokenloft_kernels.selfcheck import first_that_passes

# (vocabulary, hidden size, MLP size, layers, heads, KV heads, tied embeddings)
SHAPES = {
    "1b": (128256, 2048, 8192, 16, 32, 8, True),
    "8b": (128256, 4096, 14336, 32, 32, 8, False),
    "tiny": (500, 32, 64, 1, 2, 1, False),  # only to try this script, on any device
}
TARGETS = {  # at 8b
    "decode over its floor": "at most 1.4",
    "prefill over the matrix rate": "at least 0.6",
    "adapters over base": "at least 0.8",
}
SEQUENCES, ADAPTERS, RANK = 64, 32, 16
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class RandomCheckpoint(Checkpoint):
    """Makes each weight on the device."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __contains__(self, name):
        return False

    def drop(self, name):
        pass

    def take(self, name, *shape):
        weight = torch.empty(shape, device=DEVICE, dtype=self.dtype)
        return weight.fill_(1) if len(shape) == 1 else weight.normal_(std=0.02)


def seconds(work, repeats):
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure_limits(dtype, side):
    """Bytes a second in a large copy, counting reads and writes, and operations a second in a large product."""
    source = torch.randn(8 * side, side, device=DEVICE, dtype=dtype)
    target, square = torch.empty_like(source), source[:side]
    copying = seconds(lambda: [target.copy_(source) for _ in range(20)], 5) / 20
    multiplying = seconds(lambda: [torch.mm(square, square.T, out=target[:side]) for _ in range(50)], 5) / 50
    return 2 * source.nbytes / copying, 2 * side**3 / multiplying


def llama_config(shape):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    names += "num_key_value_heads", "tie_word_embeddings"
    return transformers.LlamaConfig(**dict(zip(names, SHAPES[shape], strict=True)), max_position_embeddings=4096)


def random_engine(config, backends, settings):
    layers = LlamaForCausalLM.describe(config, 16).layers
    backend = first_that_passes(backends, [layer.attention for layer in layers])
    model = LlamaForCausalLM(config, RandomCheckpoint(backend.dtype), backend, config.max_position_embeddings, True)
    words = RustTokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=words), config.vocab_size)
    return Engine(LoadedModel(model, tokenizer, Pooling("lasttoken"), "random"), settings)


def random_adapters(model):
    """On every linear layer but the head. They share their numbers, but each has a slot of its own."""
    loras = {
        name: Lora(torch.randn(RANK, linear.matrix.inputs) / 100, torch.randn(part.stop - part.start, RANK) / 100)
        for linear in model.layers.modules()
        if isinstance(linear, Linear)
        for name, part in linear.columns.items()
    }
    loras = {
        name: Lora(lora.down.to(model.backend.dtype), lora.up.to(model.backend.dtype)) for name, lora in loras.items()
    }
    return [Adapter(str(number), lambda: AdapterWeights(loras)) for number in range(ADAPTERS)]


def time_engine(engine, sizes):
    """Seconds for each of the workloads. Every prompt is new, so the prefix cache gives nothing."""
    long, short, steps, repeats = sizes

    def run(sequences, prompt, count, adapters=(None,)):
        params, vocabulary = SamplingParams(max_tokens=count, temperature=0), range(engine.tokenizer.vocab_size)
        outputs = engine.generate(
            Request(str(n), tuple(random.choices(vocabulary, k=prompt)), params, adapter=adapters[n % len(adapters)])
            for n in range(sequences)
        )
        if failed := [output.error for output in outputs if len(output.token_ids) != count]:
            raise RuntimeError(failed[0])

    adapters = random_adapters(engine.model)
    return {
        "prefill": seconds(lambda: run(1, long, 1), repeats),
        "decode": per_step(lambda count: run(1, short, count), steps, repeats),
        "batch": per_step(lambda count: run(SEQUENCES, short, count), steps, repeats),
        "adapters": per_step(lambda count: run(SEQUENCES, short, count, adapters), steps, repeats),
    }


def time_transformers(config, dtype, sizes):
    long, short, steps, repeats = sizes
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def run(sequences, prompt, count):
        ids = torch.randint(config.vocab_size, (sequences, prompt), device=DEVICE)
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    steps = max(2, steps // 4)  # it is slow
    return {
        "prefill": seconds(lambda: run(1, long, 1), repeats),
        "decode": per_step(lambda count: run(1, short, count), steps, repeats),
        "batch": per_step(lambda count: run(SEQUENCES, short, count), steps, repeats),
    }


def per_step(generate, steps, repeats):
    """The difference between a longer and a shorter generation, which leaves out the prompts."""
    shorter = max(1, steps // 8)
    return (seconds(lambda: generate(shorter + steps), repeats) - seconds(lambda: generate(shorter), repeats)) / steps


def benchmark(shape, options):
    config, backends = llama_config(shape), usable_backends(options.attention_backend, DEVICE.type)
    side, *sizes = (256, 64, 4, 4, 1) if shape == "tiny" else (8192, 2048, 128, 128, 3)
    long, dtype = sizes[0], backends[0].dtype
    bandwidth, matrix_rate = measure_limits(dtype, side)

    settings = {"max_num_seqs": SEQUENCES, "max_loras": ADAPTERS, "max_lora_rank": RANK, "speculative_tokens": 0}
    engine = random_engine(config, backends, EngineConfig(kv_cache_tokens=SEQUENCES * 512, **settings))
    name, ours = engine.model.backend.name, time_engine(engine, sizes)
    linears = [[each.matrix for each in layer.modules() if isinstance(each, Linear)] for layer in engine.model.layers]
    layer = sum(matrix.inputs * matrix.outputs for matrix in linears[0])
    qkv = linears[0][0].inputs * linears[0][0].outputs
    del engine, linears
    reclaim()
    theirs = time_transformers(config, dtype, sizes)
    gc.collect()

    head, layers = config.vocab_size * config.hidden_size, config.num_hidden_layers
    floor = (layer * layers + head) * dtype.itemsize / bandwidth  # a step reads each weight once
    # Only what is computed counts: after its attention, the last layer takes one row.
    operations = 2 * long * (layer * (layers - 1) + qkv) + 2 * long**2 * config.hidden_size * layers

    def speeds(times):
        figures = {"one sequence, ms a step": times["decode"] * 1e3, "prefill, tokens/s": long / times["prefill"]}
        return figures | {f"{SEQUENCES} sequences, tokens/s": SEQUENCES / times["batch"]}

    return {
        "shape": shape,
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu",
        "software": f"{name} back end, {dtype}, torch {torch.__version__}, transformers {transformers.__version__}",
        "limits": {"memory, GB/s": bandwidth / 1e9, "matrix products, TFLOP/s": matrix_rate / 1e12},
        "tokenloft": speeds(ours) | {f"with {ADAPTERS} adapters, tokens/s": SEQUENCES / ours["adapters"]},
        "transformers": speeds(theirs),
        "ratios": {
            "decode over its floor": ours["decode"] / floor,
            "prefill over the matrix rate": operations / ours["prefill"] / matrix_rate,
            "adapters over base": ours["batch"] / ours["adapters"],
        },
    }


def show(result):
    print(f"\n{result['shape']} on {result['device']}: {result['software']}")
    for section in "limits", "tokenloft", "transformers", "ratios":
        for name, figure in result[section].items():
            target = f"  (target: {TARGETS[name]})" if section == "ratios" and result["shape"] == "8b" else ""
            print(f"  {section:13}{name:32}{figure:12,.2f}{target}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="By default 1b and 8b, or tiny without a GPU.")
    parser.add_argument("--attention-backend", choices=BACKENDS, default="auto")
    parser.add_argument("--json", type=Path, help="A file for the figures.")
    options, results = parser.parse_args(), []
    if DEVICE.type != "cuda":
        print("There is no CUDA device, so these figures say nothing about one.")
    for shape in options.shapes or (["1b", "8b"] if DEVICE.type == "cuda" else ["tiny"]):
        results.append(benchmark(shape, options))
        show(results[-1])
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
