"""The model's own log-probabilities, before any bias, penalty, grammar or temperature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloft_engine.request import TokenLogprob

_FLOOR = -9999.0  # stands in for minus infinity, which JSON cannot carry


def score(logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[TokenLogprob]:
    """For each row of logits, its token's logprob and that many of the best alternatives."""
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=_FLOOR).clamp_(min=_FLOOR)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None]).flatten().tolist()
    values, ids = (best.tolist() for best in logprobs.topk(min(max(alternatives), logits.shape[1])))
    return [
        TokenLogprob(token, chosen[row], tuple(zip(ids[row][:count], values[row][:count], strict=True)))
        for row, (token, count) in enumerate(zip(tokens, alternatives, strict=True))
    ]
