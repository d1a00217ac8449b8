"""Flash attention over the paged cache, in Triton.

A program takes one KV head and a tile of queries. The query heads that share that KV head are rows of the same tile,
so keys and values are read once for all of them. Sequences with several new tokens are tiled along their queries.
Those with one would leave most of the GPU idle, so their keys are split between programs, and the parts are merged.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloft_kernels.backend import AttentionSpec, KVCache
from tokenloft_kernels.metadata import AttentionMetadata

MAX_HEAD_SIZE = 256
_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30


@triton.jit
def find_tile(
    query_starts: tl.tensor, sequences: tl.tensor, tile: tl.tensor, group: tl.constexpr, tile_rows: tl.constexpr
) -> tl.tensor:
    """The tile's sequence and first row. Sequence s starts at tile (rows before it) // tile_rows + s."""
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(query_starts + middle) * group // tile_rows + middle <= tile
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low, (tile - tl.load(query_starts + low) * group // tile_rows - low) * tile_rows


@triton.jit(do_not_specialize=["table_stride", "sequences", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,  # [pages, page_size, kv_heads, head_size], as are the values
    values: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    page_table: tl.tensor,
    lookahead: tl.tensor,  # this and the next may be None
    sinks: tl.tensor,
    out: tl.tensor,  # [tokens, heads, head_size], or when splitting [sequences, heads, splits, head_size]
    log_totals: tl.tensor,  # [sequences, heads, splits] when splitting, else None
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,  # for powers of 2, not of e
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    page_size: tl.constexpr,
    causal: tl.constexpr,
    soft_cap: tl.constexpr,  # in the same units as `scale`, or None
    padded_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if log_totals is None:
        sequence, first_row = find_tile(query_starts, sequences, tl.program_id(0), group, tile_rows)
    else:
        sequence, first_row = tl.program_id(0), 0
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if log_totals is None:
        if (count == 1) | (first_row >= count * group):
            return
    elif count != 1:
        return

    length = tl.load(context_lengths + sequence)
    rows, features = first_row + tl.arange(0, tile_rows), tl.arange(0, padded_size)[None, :]
    tokens, heads = (first_token + rows // group).to(tl.int64), kv_head * group + rows % group
    positions = length - count + rows // group
    inside = (rows < count * group)[:, None] & (features < head_size)
    query = tl.load(queries + (tokens * query_stride + heads * head_size)[:, None] + features, inside, 0)

    # The keys that any row of the tile sees, and of those this split's share.
    start = tl.maximum(length - count + first_row // group + 1 - window, 0)
    end = length
    if causal:
        end = tl.minimum(length, length - count + (first_row + tile_rows - 1) // group + 1)
    last_seen = positions
    if lookahead is not None:
        last_seen += tl.load(lookahead + tokens, rows < count * group, 0)
        end = tl.minimum(length, tl.max(last_seen, 0) + 1)
    share = ((end - start - 1) // (splits * tile_keys) + 1) * tile_keys
    start += split * share
    end = tl.minimum(end, start + share)

    best = tl.full([tile_rows], -1e30, tl.float32)  # finite, so that a row that has seen no key yet stays a number
    total = tl.full([tile_rows], 0, tl.float32)
    mixed = tl.full([tile_rows, padded_size], 0, tl.float32)
    if sinks is not None:  # a key that the first split has already seen, with a value of zeros
        best = tl.where(split == 0, tl.load(sinks + heads) * 1.4426950408889634, best)
        total += (split == 0).to(tl.float32)
    for first_key in range(start, end, tile_keys):
        places = first_key + tl.arange(0, tile_keys)
        pages = tl.load(page_table + sequence * table_stride + places // page_size, places < end, 0).to(tl.int64)
        cached = (((pages * page_size + places % page_size) * kv_heads + kv_head) * head_size)[:, None] + features
        written = (places < end)[:, None] & (features < head_size)  # the rest of a page may hold NaN
        scores = tl.dot(query, tl.trans(tl.load(keys + cached, written, 0)), input_precision="ieee")
        visible = (places < end)[None, :]
        if causal:
            behind = positions[:, None] - places[None, :]
            visible = visible & (places[None, :] <= last_seen[:, None]) & (behind < window)
        scores *= scale
        if soft_cap is not None:  # tanh(u) is 1 - 2 / (e^2u + 1)
            scores = soft_cap - 2 * soft_cap / (tl.exp(tl.minimum(scores * (2 / soft_cap), 80.0)) + 1)
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        value = tl.load(values + cached, written, 0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1, total)  # a split with no keys: its `best` gives it no weight in the merge
    if log_totals is None:
        targets = tokens * kv_heads * group + heads
    else:
        targets = (sequence * kv_heads * group + heads) * splits + split
        tl.store(log_totals + targets, best + tl.log2(total), rows < group)
    tl.store(out + targets[:, None] * head_size + features, mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token = tl.load(query_starts + sequence).to(tl.int64)
    if tl.load(query_starts + sequence + 1) - token != 1:
        return
    split, features = tl.arange(0, max_splits), tl.arange(0, padded_size)
    sources = (sequence * heads + head) * splits + split
    logs = tl.load(log_totals + sources, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (features < head_size)[None, :]
    mixed = tl.load(parts + sources[:, None] * head_size + features[None, :], inside, 0)
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + (token * heads + head) * head_size + features, merged, features < head_size)


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int


# By the bytes in a padded head. All fit the 99 KiB of shared memory that the smallest Ampere GPUs give a program.
_PREFILL_TILES = {128: _Tile(128, 64, 8), 256: _Tile(128, 64, 8), 512: _Tile(64, 32, 4)}
_FLOAT32_TILE = _Tile(16, 16, 4)  # exact float32 products do not use the matrix units, and large tiles spill


def attend(
    queries: Tensor, cache: KVCache, spec: AttentionSpec, metadata: AttentionMetadata, processors: int
) -> Tensor:
    """[tokens, heads * head_size] over a cache that already holds this step's keys and values."""
    sequences = len(queries) if metadata.decoding else metadata.sequences  # padding counts
    group, padded_size = spec.heads // spec.kv_heads, max(16, triton.next_power_of_2(spec.head_size))
    tile = _FLOAT32_TILE if queries.dtype == torch.float32 else _PREFILL_TILES[max(128, padded_size * 2)]
    out = queries.new_empty(queries.shape)
    lookahead = metadata.lookahead if metadata.looks_ahead else None
    soft_cap = spec.soft_cap and spec.soft_cap * math.log2(math.e)

    def launch(grid: tuple[int, ...], target: Tensor, log_totals: Tensor | None, tile: _Tile) -> None:
        tensors = (
            queries,
            *cache,
            metadata.query_starts,
            metadata.context_lengths,
            metadata.page_table,
            lookahead,
            spec.sinks,
            target,
            log_totals,
        )
        window = spec.window if spec.window and spec.causal else _NO_WINDOW
        numbers = queries.stride(0), metadata.page_table.stride(0), sequences, window, spec.scale * math.log2(math.e)
        shape = spec.kv_heads, group, spec.head_size, metadata.page_size, spec.causal, soft_cap, padded_size
        _attend[grid](*tensors, *numbers, *shape, tile.rows, tile.keys, num_warps=tile.warps, num_stages=3)

    if not metadata.decoding:
        launch((len(queries) * group // tile.rows + sequences, spec.kv_heads), out, None, tile)
    if metadata.shortest_span == 1:
        # Not from the contexts' lengths, which a graph cannot follow.
        splits = min(_MAX_SPLITS, triton.cdiv(4 * processors, sequences * spec.kv_heads))
        parts = queries.new_empty(sequences, spec.heads, splits, spec.head_size, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:-1])
        rows = max(16, triton.next_power_of_2(group))
        launch((sequences, spec.kv_heads, splits), parts, log_totals, _Tile(rows, tile.keys, 4))
        sizes = spec.head_size, padded_size, _MAX_SPLITS
        _merge[sequences, spec.heads](parts, log_totals, metadata.query_starts, out, splits, *sizes)
    return out
