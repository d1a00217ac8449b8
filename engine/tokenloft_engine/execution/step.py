"""One step on the host: the requests in it, the plain inputs that they come to, and each one's share of the results."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

from torch import Tensor

from tokenloft_engine.execution.generation import Generation
from tokenloft_engine.execution.inputs import Scoring, StepInputs
from tokenloft_engine.sampling.batch_sampler import Sampled
from tokenloft_engine.sampling.logprobs import Scores
from tokenloft_engine.sampling.sampler import Row
from tokenloft_engine.scheduling.sequence import Chunk, Sequence
from tokenloft_kernels import Download, Span, Ticket

ScheduledChunks = list[tuple[Chunk, Generation]]


@dataclass
class StepEntry:
    """One request's share of a step."""

    chunk: Chunk
    generation: Generation
    first_row: int  # of the step's tokens
    is_last: bool  # it reaches the end of its sequence
    logit_rows: slice = field(default_factory=lambda: slice(0, 0))  # of the step's logits
    scoring: int | None = None  # its place among the inputs' scorings, if this part of its prompt is scored
    pooled: Tensor | None = None  # on the device
    embedding: Ticket | None = None
    scores: list[Scores] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)  # after the chunk, and after each token of its draft


class Step:
    def __init__(self, work: ScheduledChunks, download: Download, awaited: Mapping[Sequence, int]) -> None:
        """`awaited` names the sequences whose newest token is known only on the device, each with its row there."""
        self.download, self.inputs = download, StepInputs()
        self.entries: list[StepEntry] = []
        self.rows: list[Row] = []  # one for each row of logits
        self.logits: Tensor | None = None  # [rows, vocabulary]
        for chunk, generation in work:
            self._add(chunk, generation, awaited)

    def only(self, entry: StepEntry) -> "Step":
        """What is left to do for one request, once the model has run."""
        alone = copy(self)
        alone.entries, alone.rows = [entry], self.rows[entry.logit_rows]
        alone.logits = None if self.logits is None else self.logits[entry.logit_rows]
        entry.logit_rows = slice(0, len(alone.rows))
        return alone

    def _add(self, chunk: Chunk, generation: Generation, awaited: Mapping[Sequence, int]) -> None:
        inputs, (sequence, start, end, draft) = self.inputs, chunk
        entry = StepEntry(chunk, generation, inputs.tokens, end == len(sequence.tokens) + (sequence in awaited))
        tokens = [*sequence.tokens[start:end], *draft]
        if end > len(sequence.tokens):
            inputs.carried.append((inputs.tokens + len(tokens), awaited[sequence]))
            tokens.append(0)
        self.entries.append(entry)
        inputs.spans.append(Span(tokens, start, sequence.pages, sequence.adapter_slot, *sequence.state_slots))
        inputs.tokens += len(tokens)
        if generation.request.embed:
            inputs.pools = True
            return
        if generation.scores_prompt and sequence.needed_from < min(end, sequence.prompt_end - 1):
            first, entry.scoring = int(sequence.needed_from), len(inputs.scorings)
            next_tokens = list(sequence.tokens[first + 1 : min(end + 1, sequence.prompt_end)])
            alternatives = generation.params.logprobs or 0
            inputs.scorings.append(
                Scoring(entry.first_row + first - start, next_tokens, alternatives, sequence.adapter_slot)
            )
        if entry.is_last and sequence.max_tokens:
            count = len(draft) + 1
            entry.logit_rows = slice(len(self.rows), len(self.rows) + count)
            self.rows += [Row(generation.sampler, draft[:ahead]) for ahead in range(count)]
            inputs.sampled_rows += range(inputs.tokens - count, inputs.tokens)
            inputs.sampled_slots += [sequence.adapter_slot] * count
            inputs.has_drafts |= bool(draft)
