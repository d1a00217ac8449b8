"""One step's work, from what the host prepares for it to what it brings back."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tokenloft_engine.output import Generation
from tokenloft_engine.sampling.draw import Drawn
from tokenloft_engine.sampling.logprobs import Scores
from tokenloft_engine.sampling.sampler import Row
from tokenloft_engine.sequence import Chunk, Sequence
from tokenloft_kernels import Download, Span, Ticket, Upload

Work = list[tuple[Chunk, Generation]]


@dataclass
class Part:
    """One request's share of a step."""

    chunk: Chunk
    generation: Generation
    first_row: int  # of the step's tokens
    is_last: bool  # it reaches the end of its sequence
    draws: slice = field(default_factory=lambda: slice(0, 0))  # of the step's rows of logits
    next_tokens: Ticket | None = None  # what the outputs from `needed_from` on score, if the prompt is scored

    pooled: Tensor | None = None  # on the device
    embedding: Ticket | None = None
    scores: list[Scores] = field(default_factory=list)
    drawn: list[Drawn] = field(default_factory=list)  # after the chunk, and after each token of its draft


class Step:
    def __init__(self, work: Work, upload: Upload, download: Download, awaited: Mapping[Sequence, int]) -> None:
        """`awaited` names the sequences whose newest token is known only on the device, each with its row there."""
        self.download = download
        self.parts: list[Part] = []
        self.spans: list[Span] = []
        self.rows: list[Row] = []
        self.logits: Tensor | None = None  # [rows, vocabulary]
        self.tokens, self.reads_every_row = 0, False
        sampled: list[int] = []
        carried: list[tuple[int, int]] = []

        for chunk, generation in work:
            sequence, start, end, draft = chunk
            part = Part(chunk, generation, self.tokens, end == len(sequence.tokens) + (sequence in awaited))
            tokens = [*sequence.tokens[start:end], *draft]
            if end > len(sequence.tokens):
                carried.append((self.tokens + len(tokens), awaited[sequence]))
                tokens.append(0)
            self.parts.append(part)
            self.spans.append(Span(tokens, start, sequence.pages, sequence.adapter_slot))
            self.tokens += len(tokens)

            if generation.request.embed:
                self.reads_every_row = True
                continue
            if generation.scores_prompt and sequence.needed_from < min(end, sequence.prompt_end - 1):
                scored = sequence.tokens[int(sequence.needed_from) + 1 : min(end + 1, sequence.prompt_end)]
                part.next_tokens, self.reads_every_row = upload.add(np.array(scored, np.int32)), True
            if part.is_last and sequence.max_tokens:
                part.draws = slice(len(self.rows), len(self.rows) + len(draft) + 1)
                self.rows += [Row(generation.sampler, draft[:ahead]) for ahead in range(len(draft) + 1)]
                sampled += range(self.tokens - 1 - len(draft), self.tokens)

        # None stands for all. A step that samples nothing still has to fill the cache, and so to compute one row.
        self.sampled = upload.add(np.array(sampled or [0])) if len(sampled) < self.tokens else None
        self.carried = upload.add(np.array(carried)) if carried else None  # [(row of this step, row of that draw)]

    def only(self, part: Part) -> "Step":
        """What is left to do for one request, once the model has run."""
        alone = copy(self)
        alone.parts, alone.rows = [part], self.rows[part.draws]
        alone.logits = None if self.logits is None else self.logits[part.draws]
        part.draws = slice(0, len(alone.rows))
        return alone
