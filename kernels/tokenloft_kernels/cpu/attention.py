"""Attention read straight from the pages, with an online softmax.

A page holds PANEL tokens and is laid out as matmul panels, so both products reuse that kernel:
    keys    [page][kv head][feature][token]
    values  [page][kv head][feature // PANEL][token][feature % PANEL]
"""

import math

from tokenloft_kernels.cpu.elementwise import exp
from tokenloft_kernels.cpu.matmul import PANEL, TILE_ROWS, add_product, clear
from tokenloft_kernels.cpu.native import Share, native, portion
from tokenloft_kernels.cpu.simd import LANES, Pointer, lane_max, lane_sum, load, scratch, splat, store, where_less

PAGE_SIZE = PANEL
MAX_HEAD_SIZE = 512
_QUERIES = 4 * TILE_ROWS  # (token, head) pairs that share one pass over the keys
_CHUNK = 256  # keys scored at a time; chunks start at its multiples, so results do not depend on the batch
_HEADS_FLOATS, _SCORES_FLOATS = _QUERIES * MAX_HEAD_SIZE, _QUERIES * _CHUNK
_PAGES_AHEAD = 2
_LOWEST = -3e38  # finite, so that a row with nothing visible yet gives 0, not NaN


@native
def padded(head_size: int) -> int:
    return (head_size + PANEL - 1) // PANEL * PANEL


@native
def store_tokens(
    share: Share, kv: Pointer, slot_mapping: Pointer, keys: Pointer, values: Pointer, kv_heads: int, head_size: int
) -> None:
    for row in portion(share, share.rows):
        page, token = divmod(slot_mapping[row], PAGE_SIZE)
        for head in range(kv_heads):
            new_key = kv + row * kv.stride + head * head_size
            new_value = new_key + kv_heads * head_size
            key = keys + page * keys.stride + head * head_size * PAGE_SIZE + token
            value = values + page * values.stride + head * padded(head_size) * PAGE_SIZE + token * PANEL
            for feature in range(head_size):
                key[feature * PAGE_SIZE] = new_key[feature]
            for first in range(0, head_size, PANEL):
                for lane in range(min(PANEL, head_size - first)):
                    value[first * PAGE_SIZE + lane] = new_value[first + lane]


@native
def _pages_at(cache: Pointer, pages: Pointer, token: int, end: int) -> tuple[Pointer, Pointer]:
    """A token's page, and a later one to prefetch."""
    later = min(token + _PAGES_AHEAD * PAGE_SIZE, end - 1)
    return cache + pages[token // PAGE_SIZE] * cache.stride, cache + pages[later // PAGE_SIZE] * cache.stride


@native
def _online_softmax(scores: Pointer, count: int, state: Pointer, output: Pointer) -> None:
    """Turns one query's scores into weights. `state` is its running maximum and total, which `output` follows."""
    best = splat(state[0])
    for at in range(0, count, LANES):
        score = load(scores + at)
        best = where_less(best, score, score, best)
    maximum, total = lane_max(best), splat(0.0)
    for at in range(0, count, LANES):
        weight = exp(load(scores + at) - maximum)
        store(scores + at, weight)
        total = total + weight
    shrink = lane_max(exp(splat(state[0] - maximum)))
    state[0], state[1] = maximum, state[1] * shrink + lane_sum(total)
    for at in range(0, output.stride, LANES):
        store(output + at, load(output + at) * shrink)


@native
def _cap(scores: Pointer, count: int, cap: float) -> None:
    for at in range(0, count, LANES):  # tanh(u) is 1 - 2 / (e^2u + 1)
        store(scores + at, cap - 2 * cap / (exp(load(scores + at) * (2 / cap)) + 1.0))


@native
def attend(
    share: Share,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    query_starts: Pointer,
    context_lengths: Pointer,
    page_table: Pointer,
    lookahead: Pointer,
    sinks: Pointer,
    out: Pointer,
    kv_heads: int,
    group: int,
    head_size: int,
    scale: float,
    window: int,
    causal: int,
    soft_cap: float,  # 0 is off
) -> None:
    width = padded(head_size)
    queries, outputs = scratch(_HEADS_FLOATS, width), scratch(_HEADS_FLOATS, width)
    scores, states = scratch(_SCORES_FLOATS, _CHUNK), scratch(_HEADS_FLOATS, 2)
    sequence = block = 0
    while query_starts[sequence] < share.rows:
        first_row, length = query_starts[sequence], context_lengths[sequence]
        tokens = query_starts[sequence + 1] - first_row
        pages = page_table + sequence * page_table.stride
        sequence += 1
        blocks_per_head = (tokens * group + _QUERIES - 1) // _QUERIES
        # Blocks are dealt out in turn, since the later ones of a prompt have more keys to read.
        for index in range((share.part - block) % share.parts, kv_heads * blocks_per_head, share.parts):
            kv_head, first = index // blocks_per_head, index % blocks_per_head * _QUERIES
            rows = min(_QUERIES, tokens * group - first)
            for row in range(rows):
                token, head = divmod(first + row, group)
                source = qkv + (first_row + token) * qkv.stride + (kv_head * group + head) * head_size
                for at in range(0, head_size, LANES):
                    store(queries + row * width + at, load(source + at, head_size - at, 0.0) * scale)
                # A sink is a key that has already been seen, with a value of zeros.
                sink = sinks[kv_head * group + head]
                states[2 * row], states[2 * row + 1] = max(sink, _LOWEST), 1.0 if sink > _LOWEST else 0.0
            clear(outputs, rows * width)

            # The keys that any of these queries sees. Values past `end` are never read: they may be anything.
            past = length - tokens
            begin = max(0, past + first // group + 1 - window) // _CHUNK * _CHUNK
            last = (first + rows - 1) // group
            end = past + last + 1 + lookahead[first_row + last] if causal else length
            for chunk in range(begin, end, _CHUNK):
                count = min(_CHUNK, end - chunk)
                for at in range(0, count, PAGE_SIZE):
                    for row in range(rows):
                        clear(scores + row * _CHUNK + at, PAGE_SIZE)
                    page, ahead = _pages_at(keys + kv_head * head_size * PAGE_SIZE, pages, chunk + at, end)
                    add_product(scores + at, queries, rows, page, head_size, ahead)
                for row in range(rows):
                    token = (first + row) // group
                    seen = (past + token + 1 if causal else length) - chunk
                    if soft_cap:
                        _cap(scores + row * _CHUNK, count, soft_cap)
                    for at in range(min(count, seen - window)):
                        scores[row * _CHUNK + at] = -math.inf
                    for at in range(max(0, seen + lookahead[first_row + token]), padded(count)):
                        scores[row * _CHUNK + at] = -math.inf
                    _online_softmax(scores + row * _CHUNK, count, states + 2 * row, outputs + row * width)
                for at in range(0, count, PAGE_SIZE):
                    for feature in range(0, width, PANEL):
                        panel, ahead = _pages_at(
                            values + (kv_head * width + feature) * PAGE_SIZE, pages, chunk + at, end
                        )
                        add_product(outputs + feature, scores + at, rows, panel, min(PAGE_SIZE, count - at), ahead)

            for row in range(rows):
                token, head = divmod(first + row, group)
                target = out + (first_row + token) * out.stride + (kv_head * group + head) * head_size
                for at in range(0, head_size, LANES):
                    store(target + at, load(outputs + row * width + at) / states[2 * row + 1], head_size - at)
        block += kv_heads * blocks_per_head
