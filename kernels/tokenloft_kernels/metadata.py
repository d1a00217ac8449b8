"""A step's tokens and attention metadata, written into buffers whose addresses never change."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloft_kernels.transfer import Upload, is_remote


class Span(NamedTuple):
    """One sequence's part in a step: some consecutive tokens, and the pages that hold all of it so far."""

    token_ids: Sequence[int]
    start: int  # the position of token_ids[0]
    pages: Sequence[int]
    adapter_slot: int = 0  # 0 is the base model
    state: int | None = None  # for recurrent layers: the slot with the state before these tokens, if any came before
    next_state: int | None = None  # and the slot for the state after them
    position_offset: int = 0  # added to its rows of `positions`, to reach another part of a rotary table
    bidirectional: Sequence[tuple[int, int]] = ()  # runs of positions whose tokens all see each other, as in an image
    features: Sequence[tuple[int, Tensor]] = ()  # (first position, [tokens, ...]): what stands in for their embeddings
    axis_positions: Tensor | None = None  # [axes, tokens], where positions count rows and columns of images too


class AttentionMetadata:
    """Filled once a step and read by every layer. A captured forward pass keeps pointing at these tensors.

    Tokens are packed with no padding: sequence s owns rows query_starts[s] to query_starts[s + 1]. Only the first
    `tokens` or `sequences` entries of a tensor mean anything. All are int32 views of one buffer.

    The one exception is a step in which each sequence has one token, once `buckets` is set: it is padded to the next
    of those sizes with sequences that are valid to read, and whose cache slot is -1 so that nothing is written.
    """

    def __init__(self, max_tokens: int, max_sequences: int, max_length: int, page_size: int, device: torch.device):
        self.max_tokens, self.max_sequences, self.page_size = max_tokens, max_sequences, page_size
        self.tokens = self.sequences = self.shortest_span = self.longest_span = 0
        self.spans: Sequence[Span] = ()
        self.looks_ahead = False  # whether any of `lookahead` is not 0
        self.buckets: Sequence[int] = ()  # ascending
        self.bucket: int | None = None  # this step's, if it is padded

        max_pages = -(-max_length // page_size)
        sizes = [max_tokens] * 5 + [max_sequences + 1] * 3
        sizes = [-(-size // 4) * 4 for size in sizes] + [max_sequences * max_pages]  # each starts on 16 bytes
        host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device, self._is_remote = device, is_remote(device)
        whole = torch.zeros_like(host, device=device) if self._is_remote else host
        self._host_vectors, self._vectors = host.numpy()[: -sizes[-1]], whole[: -sizes[-1]]
        self._arrays = np.split(host.numpy(), list(accumulate(sizes[:-1])))
        self._arrays[-1] = self._arrays[-1].reshape(max_sequences, max_pages)
        (
            self.token_ids,
            self.positions,
            self.slot_mapping,  # page * page_size + offset: where each token's key and value go
            self.adapter_slots,
            self.lookahead,  # how many later tokens each one sees under a causal mask
            self.query_starts,
            self.context_lengths,  # including this step's tokens
            self.context_starts,  # their running sum, from 0
            page_table,
        ) = whole.split(sizes)
        self.page_table = page_table.view(max_sequences, max_pages)

    @property
    def decoding(self) -> bool:
        """Each sequence has one new token."""
        return self.longest_span == 1

    def fill(self, spans: Sequence[Span], upload: Upload | None = None) -> None:
        """Adds the metadata to `upload` and sends that, so that a step needs only one copy."""
        # NumPy, because each torch call would hand the GIL to the event loop and wait to get it back.
        token_ids, positions, slot_mapping, adapter_slots, lookahead, query_starts, context_lengths, _, page_table = (
            self._arrays
        )
        sizes = [len(span.token_ids) for span in spans]
        counts, self.shortest_span, self.longest_span = np.array(sizes), min(sizes), max(sizes)
        self.spans, self.sequences, self.tokens = spans, len(spans), sum(sizes)
        for index, span in enumerate(spans):
            page_table[index, : len(span.pages)] = span.pages
        query_starts[1 : self.sequences + 1] = counts.cumsum()
        context_lengths[: self.sequences] = counts + [span.start for span in spans]

        rows = slice(self.tokens)
        owner = np.repeat(np.arange(self.sequences), counts)
        token_ids[rows] = [token for span in spans for token in span.token_ids]
        positions[rows] = np.arange(self.tokens) + context_lengths[owner] - query_starts[owner + 1]
        page, offset = np.divmod(positions[rows], self.page_size)
        slot_mapping[rows] = page_table[owner, page] * self.page_size + offset
        adapter_slots[rows] = np.array([span.adapter_slot for span in spans])[owner]
        if self.looks_ahead:
            lookahead[:], self.looks_ahead = 0, False
        for index, span in enumerate(spans):
            for start, end in span.bidirectional:
                row, self.looks_ahead = query_starts[index] + start - span.start, True
                lookahead[row : row + end - start] = np.arange(end - start)[::-1]
            if span.position_offset:
                positions[query_starts[index] : query_starts[index + 1]] += span.position_offset
        self.bucket = next((size for size in self.buckets if size >= self.tokens), None) if self.decoding else None
        self._finish(upload)

    def fill_with_padding(self, bucket: int) -> None:
        """A step that changes no page, to record a graph on."""
        self.spans, self.sequences, self.tokens, self.bucket = (), 0, 0, bucket
        self.shortest_span = self.longest_span = 1
        self._finish(None)

    def _finish(self, upload: Upload | None) -> None:
        _, positions, slot_mapping, adapter_slots, _, query_starts, lengths, context_starts, page_table = self._arrays
        sequences = self.bucket or self.sequences
        if self.bucket:
            spare = slice(self.sequences, self.bucket)
            positions[spare], slot_mapping[spare], adapter_slots[spare], lengths[spare] = 0, -1, 0, 1
            page_table[spare, 0] = 0  # an older entry may lie outside a cache that has shrunk since
            query_starts[: sequences + 1] = np.arange(sequences + 1)
        context_starts[1 : sequences + 1] = lengths[:sequences].cumsum()
        if not self._is_remote:
            return

        used = slice(sequences), slice(-(-int(lengths[:sequences].max()) // self.page_size))  # the whole can be MBs
        upload = upload or Upload(self._device)
        vectors, table = upload.add(self._host_vectors), upload.add(page_table[used])
        upload.send()
        self._vectors.copy_(vectors())
        self.page_table[used] = table()
