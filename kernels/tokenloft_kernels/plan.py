"""What one step computes, written into buffers whose addresses never change."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch


class Span(NamedTuple):
    """One sequence's part in a step: some consecutive tokens, and the pages that hold all of it so far."""

    token_ids: Sequence[int]
    start: int  # the position of token_ids[0]
    pages: Sequence[int]
    adapter_slot: int = 0  # 0 is the base model


class Plan:
    """Filled once a step and read by every layer. A captured forward pass keeps pointing at these tensors.

    Tokens are packed with no padding: sequence s owns rows query_starts[s] to query_starts[s + 1]. Only the first
    `tokens` or `sequences` entries of a tensor mean anything. All are int32 views of one buffer, so a step needs one
    copy to reach a device.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_length: int, page_size: int, device: torch.device):
        self.max_tokens, self.max_sequences, self.page_size = max_tokens, max_sequences, page_size
        self.tokens = self.sequences = 0
        self.spans: Sequence[Span] = ()

        max_pages = -(-max_length // page_size)
        sizes = [max_tokens] * 4 + [max_sequences + 1, max_sequences, max_sequences * max_pages]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self._arrays = np.split(self._host.numpy(), list(accumulate(sizes[:-1])))
        self._arrays[-1] = self._arrays[-1].reshape(max_sequences, max_pages)
        (
            self.token_ids,
            self.positions,
            self.cache_slots,  # page * page_size + offset: where each token's key and value go
            self.adapter_slots,
            self.query_starts,
            self.context_lengths,  # including this step's tokens
            page_table,
        ) = self._device.split(sizes)
        self.page_table = page_table.view(max_sequences, max_pages)

    def fill(self, spans: Sequence[Span]) -> None:
        # NumPy, because each torch call would hand the GIL to the event loop and wait to get it back.
        token_ids, positions, cache_slots, adapter_slots, query_starts, context_lengths, page_table = self._arrays
        counts = np.array([len(span.token_ids) for span in spans])
        self.spans, self.sequences, self.tokens = spans, len(spans), int(counts.sum())
        for index, span in enumerate(spans):
            page_table[index, : len(span.pages)] = span.pages
        query_starts[1 : self.sequences + 1] = counts.cumsum()
        context_lengths[: self.sequences] = counts + [span.start for span in spans]

        rows = slice(self.tokens)
        owner = np.repeat(np.arange(self.sequences), counts)
        token_ids[rows] = [token for span in spans for token in span.token_ids]
        positions[rows] = np.arange(self.tokens) + context_lengths[owner] - query_starts[owner + 1]
        page, offset = np.divmod(positions[rows], self.page_size)
        cache_slots[rows] = page_table[owner, page] * self.page_size + offset
        adapter_slots[rows] = np.array([span.adapter_slot for span in spans])[owner]
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)
