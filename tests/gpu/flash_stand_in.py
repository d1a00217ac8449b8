"""FlashAttention's paged entry points on the CPU, as strict as the real ones.

The signatures are those of flash-attn 2.8.3's flash_attn_interface.py, and the constraints those of its flash_api.cpp,
from which torch's copy derives. For torch only the innermost operator is replaced, so its own varlen_attn runs.
"""

import sys
from types import SimpleNamespace

import torch


def attend(q, k, v, query_starts, lengths, table, longest_query, longest_key, scale, causal, window):
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert query_starts.dtype == lengths.dtype == table.dtype == torch.int32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == table.stride(-1) == 1
    assert query_starts.is_contiguous()
    assert lengths.is_contiguous()
    (tokens, heads, size), (pages, page_size, kv_heads, _) = q.shape, k.shape
    assert k.shape == v.shape == (pages, page_size, kv_heads, size)
    assert page_size % 256 == size % 8 == heads % kv_heads == 0
    assert size <= 256
    assert len(query_starts) - 1 == len(lengths) == len(table) > 0
    assert type(longest_query) is type(longest_key) is int
    # The library does not check these, and reads or writes out of bounds if they are false.
    assert q.data_ptr() % 16 == q.stride(0) % 8 == 0
    assert (query_starts[0], query_starts[-1]) == (0, tokens)
    assert query_starts.diff().max() <= longest_query
    assert lengths.max() <= longest_key <= table.shape[1] * page_size

    left, right = window[0], 0 if causal else window[1]
    out = torch.full_like(q, torch.nan)
    for start, end, length, own in zip(query_starts, query_starts[1:], lengths.tolist(), table, strict=False):
        own = own[: -(-length // page_size)]
        assert 0 <= own.min() <= own.max() < pages
        key, value = (x[own].flatten(0, 1)[:length].repeat_interleave(heads // kv_heads, 1).double() for x in (k, v))
        # The last query lines up with the last key.
        ahead = torch.arange(length) - torch.arange(length - int(end - start), length)[:, None]
        hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].double(), key) * (size**-0.5 if scale is None else scale)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)
    return out


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    assert not any([dropout_p, softcap, alibi_slopes, return_attn_probs])
    assert cu_seqlens_k.is_contiguous()
    layout = cu_seqlens_q, cu_seqlens_k.diff(), block_table, max_seqlen_q, max_seqlen_k
    return attend(q, k, v, *layout, softmax_scale, causal, window_size)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    rotary_interleaved=True,
    alibi_slopes=None,
    num_splits=0,
    return_softmax_lse=False,
):
    assert all(each is None for each in (k, v, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad, alibi_slopes))
    assert not any([softcap, return_softmax_lse])
    sequences, count, _, _ = q.shape
    starts = torch.arange(sequences + 1, dtype=torch.int32) * count
    layout = starts, cache_seqlens, block_table, count, block_table.shape[1] * k_cache.shape[1]
    return attend(q.flatten(0, 1), k_cache, v_cache, *layout, softmax_scale, causal, window_size).view(q.shape)


def torch_operator(q, k, v, starts, key_starts, max_q, max_k, causal, scale, window, gqa, lengths, table, splits):
    assert splits == 1
    assert key_starts.dtype == torch.int32
    assert key_starts.shape == starts.shape
    return attend(q, k, v, starts, lengths, table, max_q, max_k, scale, causal, window), None, None


def install(monkeypatch, source):
    """`source` is "package" or "torch"."""
    if source == "package":
        functions = flash_attn_varlen_func, flash_attn_with_kvcache
        package = SimpleNamespace(__spec__=object(), **{function.__name__: function for function in functions})
        monkeypatch.setitem(sys.modules, "flash_attn", package)
    else:
        import torch.nn.attention.varlen

        monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", torch_operator)
