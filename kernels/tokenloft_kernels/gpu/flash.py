"""The Triton back end with FlashAttention for its attention: the flash-attn package, or else the copy in torch."""

import importlib
import inspect
import logging
from types import ModuleType

import torch
from torch import Tensor

from tokenloft_kernels.backend import AttentionSpec, BackendError, KVCache
from tokenloft_kernels.gpu.backend import TritonBackend
from tokenloft_kernels.metadata import AttentionMetadata

logger = logging.getLogger(__name__)
PAGE_SIZE = 256  # the least that FlashAttention takes


class FlashBackend(TritonBackend):
    name = "flash"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise BackendError("FlashAttention takes only float16 and bfloat16")
        super().__init__(device, dtype, PAGE_SIZE)
        self.package = _import_package()
        self._bundled = None if self.package else _import_bundled()

    def allocate_cache(self, pages: int, spec: AttentionSpec) -> KVCache:
        if spec.head_size % 8:
            raise BackendError(f"it takes heads whose size is a multiple of 8, not {spec.head_size}")
        return super().allocate_cache(pages, spec)

    def _attend_to_cache(
        self, queries: Tensor, cache: KVCache, spec: AttentionSpec, metadata: AttentionMetadata
    ) -> Tensor:
        if spec.soft_cap or spec.sinks is not None or metadata.looks_ahead:  # not every FlashAttention has these
            return super()._attend_to_cache(queries, cache, spec, metadata)
        sequences = len(queries) if metadata.decoding else metadata.sequences  # padding counts
        queries, table = queries.unflatten(1, (spec.heads, spec.head_size)), metadata.page_table[:sequences]
        lengths = metadata.context_lengths[:sequences]
        starts = metadata.query_starts[: sequences + 1], metadata.context_starts[: sequences + 1]
        # An upper bound on the keys will do, and unlike the true maximum it holds for every replay of a graph.
        longest = metadata.longest_span, table.shape[1] * self.page_size
        # FlashAttention counts the keys on each side of a query, without the query's own.
        window = (spec.window - 1, 0) if spec.causal and spec.window else (-1, -1)

        if self.package:
            options = {"softmax_scale": spec.scale, "causal": spec.causal, "window_size": window, "block_table": table}
            if metadata.decoding:  # this entry point splits the keys between programs for every model
                out = self.package.flash_attn_with_kvcache(queries[:, None], *cache, cache_seqlens=lengths, **options)
            else:
                out = self.package.flash_attn_varlen_func(queries, *cache, *starts, *longest, **options)
        else:
            assert self._bundled
            out = self._bundled.varlen_attn(
                queries,
                *cache,
                *starts,
                *longest,
                scale=spec.scale,
                window_size=(window[0], 0) if spec.causal else window,
                enable_gqa=True,
                seqused_k=lengths,
                block_table=table,
                num_splits=1,  # with more, only the first sequence's rows are written: pytorch/pytorch#194167
            )
        return torch.flatten(out, 1)


def _import_package() -> ModuleType | None:
    try:
        package = importlib.import_module("flash_attn")
    except ImportError as error:
        if error.name != "flash_attn":  # usually a build for another version of torch
            logger.warning("flash-attn is installed but cannot be imported: %s", error)
        return None
    return package if hasattr(package, "flash_attn_with_kvcache") else None  # FlashAttention 4 shares the name


def _import_bundled() -> ModuleType:
    try:
        bundled = importlib.import_module("torch.nn.attention.varlen")
        if {"block_table", "num_splits", "enable_gqa"} <= inspect.signature(bundled.varlen_attn).parameters.keys():
            return bundled
    except ImportError:
        pass
    raise BackendError(f"it needs the flash-attn package, or torch 2.12 or later in place of {torch.__version__}")
