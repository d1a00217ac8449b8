"""Decode steps as CUDA graphs: one for each of a few batch sizes, to which a step is padded."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tokenloft_kernels.backend import Forward
from tokenloft_kernels.metadata import AttentionMetadata

Pass = Callable[[], Tensor]
_MAX_ROWS = 512  # a larger step takes the GPU longer to run than the host to launch


def bucket_sizes(max_rows: int) -> list[int]:
    """Close together where the matrix products are bound by memory and a padding row still costs an attention."""
    max_rows = min(max_rows, _MAX_ROWS)
    return [*(rows for rows in (1, 2, 4, *range(8, 64, 8), *range(64, max_rows, 32)) if rows < max_rows), max_rows]


def record(run: Pass, pool: "torch.cuda._POOL_HANDLE") -> Pass:
    """A function that repeats the launches of `run`, with the same arguments and addresses."""
    run()  # compiling a kernel or starting cuBLAS is not allowed inside a capture
    graph = torch.cuda.CUDAGraph()
    # Local to this thread, because others go on serving. torch stays on its capture stream if a capture fails.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        out = run()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def recorder(device: torch.device) -> Callable[[Pass], Pass]:
    """Its recordings share their scratch memory, so one's result must be used before another runs."""
    if device.type != "cuda":
        return lambda run: run  # the same padding and buffers, without the graph
    return partial(record, pool=torch.cuda.graph_pool_handle())


class DecodeGraphs:
    """A `Forward` that replays decode steps, and runs any other step in the ordinary way."""

    def __init__(
        self, forward: Forward, width: int, metadata: AttentionMetadata, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._forward, self._metadata, self._replays = forward, metadata, {}
        metadata.buckets = bucket_sizes(min(metadata.max_sequences, metadata.max_tokens))
        self._inputs = torch.zeros(metadata.buckets[-1], width, device=device, dtype=dtype)
        record_pass = recorder(device)
        for rows in reversed(metadata.buckets):  # the smaller ones fit into the memory that the largest took
            metadata.fill_with_padding(rows)
            self._replays[rows] = record_pass(partial(forward, self._inputs[:rows]))

    def __call__(self, x: Tensor) -> Tensor:
        if self._metadata.bucket is None:
            return self._forward(x)
        self._inputs[: len(x)] = x
        return self._replays[self._metadata.bucket]()[: len(x)]
