"""The kernel interface on the CPU. Each operation is a call in a Program, run at once or recorded for replay."""

import threading
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from tokenloft_kernels.backend import (
    Activation,
    AttentionSpec,
    Backend,
    Experts,
    Forward,
    KVCache,
    LoraSlots,
    Matrix,
    NormSpec,
    Rotary,
    Routing,
    Truncation,
)
from tokenloft_kernels.cpu import attention, elementwise, experts, int8, lora, matmul, sampling
from tokenloft_kernels.cpu.cores import usable_cores
from tokenloft_kernels.cpu.memory import HugePages, activations
from tokenloft_kernels.cpu.program import Argument, Program, call_briefly
from tokenloft_kernels.cpu.recording import Recording
from tokenloft_kernels.formats import Int8Weight, Weight
from tokenloft_kernels.metadata import AttentionMetadata

_SPREAD, _EACH_ROW, _FEW_ROWS, _ONE_THREAD = 0, 1, 8, 1 << 40  # rows worth a thread's while: see Program.append
_NO_WINDOW = 1 << 40
_BASE_SLOT = torch.zeros(1, dtype=torch.int32).expand(2)  # stride 0: every row reads the same 0


class CpuBackend(Backend):
    """Computes in float32 whatever the dtype, which only says how weights and the KV cache are stored.

    Weights keep the checkpoint's precision, unless a 16-bit dtype or `quantize` asks for less. The cache is float16,
    unless the dtype is float32.
    """

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    page_size = attention.PAGE_SIZE

    def __init__(self, storage: torch.dtype | None = None, threads: int | None = None, quantize: bool = False) -> None:
        self.threads = threads or usable_cores()
        self._storage, self._quantize = storage, quantize
        self._cache_dtype = torch.float32 if storage == torch.float32 else torch.float16
        self._memory = HugePages()
        self._zeros: dict[int, Tensor] = {}
        self._local = threading.local()

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._pack(self._rounded(weight), bias, self._memory)

    def pack_exactly(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._pack(weight, bias, self._memory)

    def pack_experts(self, weights: Iterable[Weight], biases: Tensor | None = None) -> Experts:
        temporary = HugePages()
        packed = [
            self._pack(self._rounded(each), None if biases is None else biases[at], temporary)
            for at, each in enumerate(weights)
        ]
        return experts.stack(packed, self._memory)

    def _rounded(self, weight: Weight) -> Weight:
        return Int8Weight.round(weight) if self._quantize and isinstance(weight, Tensor) else weight

    def _pack(self, weight: Weight, bias: Tensor | None, memory: HugePages) -> Matrix:
        if bias is not None:
            bias = torch.nn.functional.pad(bias.float(), (0, matmul.PANEL))
        if isinstance(weight, Int8Weight):
            return int8.pack(weight, bias, memory)
        if self._storage in (torch.bfloat16, torch.float16):
            weight = weight.to(self._storage)
        elif weight.dtype not in (torch.bfloat16, torch.float16):
            weight = weight.float()
        panels = matmul.to_panels(weight)
        return Matrix(memory.take(tuple(panels.shape), weight.dtype).copy_(panels), bias, *weight.shape)

    def allocate_cache(self, pages: int, spec: AttentionSpec) -> KVCache:
        if spec.head_size > attention.MAX_HEAD_SIZE:
            raise ValueError(f"The CPU kernels take heads of up to {attention.MAX_HEAD_SIZE}, not {spec.head_size}.")
        keys, values = (
            self._memory.take((pages, spec.kv_heads, size * self.page_size), self._cache_dtype)
            for size in _cached_sizes(spec)
        )
        return KVCache(keys, values)

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return spec.kv_heads * sum(_cached_sizes(spec)) * self._cache_dtype.itemsize

    def allocate_lora(self, slots: int, max_rank: int, inputs: int, outputs: int) -> LoraSlots:
        return lora.PanelLoraSlots(slots, max_rank, inputs, outputs)

    def lookup(self, table: Matrix, ids: Tensor, rows: int) -> Tensor:
        out = self._output(rows, table.inputs)
        if isinstance(table, int8.Int8Matrix):
            self._call(
                int8.lookup, rows, _EACH_ROW, ids, table.weight.view(torch.int8), table.scales, out, table.inputs
            )
        else:
            self._call(matmul.lookup, rows, _EACH_ROW, ids, table.weight, out, table.inputs)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x, out = _checked(x, matrix.inputs), self._output(len(x), matrix.outputs)
        bias = self._no_bias(matrix.outputs + matmul.PANEL) if matrix.bias is None else matrix.bias
        if isinstance(matrix, int8.Int8Matrix):
            rounded, weights = (
                self._output(len(x), int8.rounded_width(matrix.groups)),
                (matrix.weight, matrix.scales, bias),
            )
            self._call(int8.round_rows, len(x), _FEW_ROWS, x, rounded, matrix.inputs, matrix.groups)
            self._call(int8.linear, len(x), _SPREAD, rounded, *weights, out, matrix.outputs)
        else:
            self._call(matmul.linear, len(x), _SPREAD, x, matrix.weight, bias, out, matrix.inputs, matrix.outputs)
        return out

    def add_lora(self, x: Tensor, out: Tensor, held: LoraSlots, slots: Tensor) -> None:
        assert isinstance(held, lora.PanelLoraSlots)
        weights = held.shapes, held.down, held.up, held.affine
        x = _checked(x, held.inputs)
        self._call(lora.add_lora, len(x), _EACH_ROW, x, slots, *weights, out, held.inputs, held.outputs)

    def norm(self, x: Tensor, spec: NormSpec, slots: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        x, (rows, width), size = _checked(x), x.shape, spec.weight.shape[1]
        out = self._output(rows, width) if out is None else out
        bias = self._no_bias(size) if spec.bias is None else spec.bias
        slots = _BASE_SLOT if slots is None else slots
        options = width, size, float(spec.epsilon), spec.centered
        self._call(elementwise.norm, rows, _FEW_ROWS, x, spec.weight, bias, slots, out, *options)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._output(rows, width)
        self._call(elementwise.add, rows, _FEW_ROWS, _checked(x), _checked(y, width), out, width)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        out = self._output(len(x), width)
        self._call(elementwise.activate, len(x), _EACH_ROW, _checked(x), out, width, activation, gated)
        return out

    def rotate(self, x: Tensor, head_size: int, rotary: Rotary, metadata: AttentionMetadata) -> None:
        options = x.shape[1], head_size, rotary.cos.shape[1], rotary.interleaved
        self._call(elementwise.rotate, len(x), _FEW_ROWS, x, metadata.positions, rotary.cos, rotary.sin, *options)

    def attend(self, qkv: Tensor, cache: KVCache, spec: AttentionSpec, metadata: AttentionMetadata) -> Tensor:
        rows, width = len(qkv), spec.heads * spec.head_size
        qkv, out = _checked(qkv, width + 2 * spec.kv_heads * spec.head_size), self._output(rows, width)
        new = qkv[:, width:]
        self._call(
            attention.store_tokens, rows, _FEW_ROWS, new, metadata.slot_mapping, *cache, spec.kv_heads, spec.head_size
        )
        layout = metadata.query_starts, metadata.context_lengths, metadata.page_table, metadata.lookahead
        sinks = _no_sinks(spec.heads) if spec.sinks is None else spec.sinks
        heads = spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size
        options = float(spec.scale), spec.window or _NO_WINDOW, spec.causal, float(spec.soft_cap or 0)
        self._call(attention.attend, rows, _SPREAD, qkv, *cache, *layout, sinks, out, *heads, *options)
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._output(*x.shape)
        self._call(elementwise.scale, len(x), _FEW_ROWS, _checked(x), out, x.shape[1], float(factor))
        return out

    def route(self, logits: Tensor, top_k: int, among_chosen: bool) -> Routing:
        logits, (rows, count) = _checked(logits), logits.shape
        routing = Routing(self._output(rows, top_k, np.int32), self._output(rows, top_k))
        self._call(experts.route, rows, _FEW_ROWS, logits, *routing, count, top_k, among_chosen)
        return routing

    def mix_experts(
        self, x: Tensor, routing: Routing, up: Experts, down: Experts, gate: Activation | Forward
    ) -> Tensor:
        x, (rows, top_k) = _checked(x, up.inputs), routing.experts.shape
        places, starts = self._output(rows, top_k, np.int32), self._output(1, up.count + 1, np.int32)
        self._call(experts.sort_pairs, rows, _ONE_THREAD, routing.experts, places, starts, up.count, top_k)
        pairs = self._output(rows * top_k, up.inputs)
        self._call(experts.gather, rows, _FEW_ROWS, x, places, pairs, up.inputs, top_k)
        pairs = self._grouped_linear(pairs, starts, up, top_k)
        if isinstance(gate, Activation):
            gated = self._output(rows * top_k, down.inputs)
            self._call(experts.activate_pairs, rows, _EACH_ROW, pairs, gated, down.inputs, gate, top_k)
        else:
            gated = _checked(gate(pairs), down.inputs)
        pairs, out = self._grouped_linear(gated, starts, down, top_k), self._output(rows, down.outputs)
        self._call(experts.combine, rows, _FEW_ROWS, pairs, places, routing.weights, out, down.outputs, top_k)
        return out

    def _grouped_linear(self, pairs: Tensor, starts: Tensor, layer: Experts, top_k: int) -> Tensor:
        assert isinstance(layer, experts.PanelExperts)
        assert layer.bias is not None
        rows, out = len(pairs) // top_k, self._output(len(pairs), layer.outputs)
        if layer.scales is None:
            sizes = layer.count, layer.inputs, layer.outputs
            self._call(experts.linear, rows, _SPREAD, pairs, starts, layer.weight, layer.bias, out, *sizes)
        else:
            groups, weights = layer.scales.shape[1], (layer.weight, layer.scales, layer.bias)
            rounded = self._output(len(pairs), int8.rounded_width(groups))
            self._call(experts.round_pairs, rows, _EACH_ROW, pairs, rounded, layer.inputs, groups, top_k)
            self._call(experts.linear_int8, rows, _SPREAD, rounded, starts, *weights, out, layer.count, layer.outputs)
        return out

    def probabilities(self, logits: Tensor, truncation: Truncation) -> Tensor:
        logits = _checked(logits)
        self._call(sampling.probabilities, len(logits), _EACH_ROW, logits, *truncation, logits.shape[1])
        return logits

    def sample(self, weights: Tensor, uniforms: NDArray[np.float64]) -> list[int]:
        tokens = np.empty(len(weights), np.int64)
        self._call(sampling.sample, len(weights), _EACH_ROW, _checked(weights), uniforms, tokens, weights.shape[1])
        return [int(token) for token in tokens]

    def capture(self, forward: Forward, width: int, metadata: AttentionMetadata) -> Forward:
        self._local.recording = recording = Recording()
        try:
            source = self._output(metadata.max_tokens, width)
            with recording:
                result = forward(source)
            inputs, outputs = source.numpy(), result.numpy()
        finally:
            self._local.recording = None

        def replay(x: Tensor) -> Tensor:
            inputs[: len(x)] = x.numpy()
            recording.program.run(len(x), self.threads)
            return torch.from_numpy(outputs[: len(x)])

        return replay

    def _output(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> Tensor:
        recording: Recording | None = getattr(self._local, "recording", None)
        return recording.buffer(rows, width, dtype) if recording else activations(rows, width, dtype)

    def _call(self, kernel: Callable[..., None], rows: int, rows_per_part: int, *arguments: Argument) -> None:
        recording: Recording | None = getattr(self._local, "recording", None)
        if recording:
            recording.program.append(kernel, rows_per_part, *arguments)
        elif rows <= rows_per_part:
            call_briefly(kernel, rows, *arguments)
        else:
            (program := Program()).append(kernel, rows_per_part, *arguments)
            program.run(rows, self.threads)

    def _no_bias(self, size: int) -> Tensor:
        if size not in self._zeros:
            # Stride 0 makes it the same for every adapter slot. It is made by NumPy, which a recording allows.
            self._zeros[size] = torch.from_numpy(
                np.lib.stride_tricks.as_strided(np.zeros(size, "f4"), (2, size), (0, 4))
            )
        return self._zeros[size]


@cache
def _no_sinks(heads: int) -> NDArray[np.float32]:
    return np.full(heads, -np.inf, np.float32)


def _cached_sizes(spec: AttentionSpec) -> tuple[int, int]:
    """The floats that one head's key and value take. Values are padded to whole panels."""
    return spec.head_size, -(-spec.head_size // matmul.PANEL) * matmul.PANEL


def _checked(x: Tensor, width: int | None = None) -> Tensor:
    """Kernels trust their pointers, and a model from outside the project may hand over any tensor."""
    if x.ndim != 2 or (width is not None and x.shape[1] != width):
        raise ValueError(f"Expected a [rows, {width or 'width'}] tensor, not {list(x.shape)}.")
    return x if x.dtype == torch.float32 and x.stride(1) == 1 else x.float().contiguous()
