"""Attention's variants and experts against float64. The CPU's tests and the GPU's both run these."""

import torch

from tokenloft_kernels import Activation, AttentionMetadata, AttentionSpec, Span

ATTENTION = {
    "soft cap": {"soft_cap": 2.0},
    "sinks": {"sinks": torch.tensor([-3.0, 0.0, 1.0, 4.0]), "window": 20},
    "image": {"window": 30},
}
EXPERTS = [(1, Activation.SILU, True), (3, Activation.CLAMPED_SWIGLU, True), (45, Activation.SILU, False)]


def attention_and_expected(backend, variant):
    """A prompt of 70 tokens in two chunks, and then one token more."""
    options, runs = ATTENTION[variant], [(12, 40), (44, 60)] if variant == "image" else []
    on_device = {name: each.to(backend.device) if name == "sinks" else each for name, each in options.items()}
    spec, qkv = AttentionSpec(4, 2, 16, 0.4, **on_device), torch.randn(71, 128).to(backend.dtype)
    metadata, cache = AttentionMetadata(80, 2, 256, backend.page_size, backend.device), backend.allocate_cache(8, spec)
    outputs = []
    for start, end in (0, 9), (9, 70), (70, 71):
        pages = [5, 1, 3, 0, 7][: -(-end // backend.page_size)]
        metadata.fill([Span([0] * (end - start), start, pages, bidirectional=runs if start == 9 else ())])
        outputs.append(backend.attend(qkv[start:end].to(backend.device), cache, spec, metadata))

    query, key, value = qkv.double().view(71, 8, 16).transpose(0, 1).split([4, 2, 2])
    scores, behind = query @ key.repeat_interleave(2, 0).mT * 0.4, torch.arange(71)[:, None] - torch.arange(71)
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    visible = behind >= 0
    for start, end in runs:
        visible[start:end, start:end] = True
    weights = scores.exp() * (visible & (behind < (spec.window or 71)))
    totals = weights.sum(-1, keepdim=True) + (options["sinks"].exp()[:, None, None] if "sinks" in options else 0)
    return torch.cat(outputs), (weights / totals @ value.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)


def mixture_and_expected(backend, rows, activation, among_chosen):
    """Expert 0 is never chosen and holds NaN, so a kernel that used it would show."""
    sizes = (rows, 40), (rows, 6), (6, 116, 40), (6, 116), (6, 40, 58), (6, 40)
    x, logits, up, up_bias, down, down_bias = (torch.randn(size).to(backend.dtype) for size in sizes)
    logits[:, 0], up[0], down = -9, torch.nan, down / 256
    packed = backend.pack_experts(up, up_bias), backend.pack_experts(down, down_bias)
    routing = backend.route(logits.to(backend.device), 3, among_chosen)
    actual = backend.mix_experts(x.to(backend.device), routing, *packed, activation)

    weights, chosen = logits.double().softmax(-1).topk(3)
    weights = weights / weights.sum(-1, keepdim=True) if among_chosen else weights
    gate, other = (torch.einsum("rkoi,ri->rko", up.double()[chosen], x.double()) + up_bias[chosen]).chunk(2, -1)
    if activation == Activation.SILU:
        middle = gate * gate.sigmoid() * other
    else:
        middle = gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (other.clamp(-7, 7) + 1)
    each = torch.einsum("rkoi,rki->rko", down.double()[chosen], middle) + down_bias[chosen]
    return actual, (each * weights[:, :, None]).sum(1)
