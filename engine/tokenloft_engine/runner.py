"""Runs a model on the chunks of one step, and reads from it what each request needs."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from tokenloft_engine.batch import Batch
from tokenloft_engine.models.pooling import Pooling
from tokenloft_engine.models.transformer import Transformer, is_capturable
from tokenloft_engine.output import Generation
from tokenloft_engine.request import TokenLogprob
from tokenloft_engine.sampling import logprobs
from tokenloft_engine.sampling.sampler import Drawn, Row, sample
from tokenloft_engine.sequence import Chunk
from tokenloft_kernels import Plan, Span

_SCORED_AT_ONCE = 64  # rows of prompt logits in memory at a time


@dataclass
class Result:
    drawn: list[Drawn] = field(default_factory=list)  # after the chunk, and after each token of its draft
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    pooled: Tensor | None = None


class Runner:
    """`run` changes nothing but the chunks' own KV pages, so a step that failed can be run again in parts."""

    def __init__(self, model: Transformer, pooling: Pooling, plan: Plan, pages: int) -> None:
        self._model, self._pooling, self._plan = model, pooling, plan
        caches = [model.backend.allocate_cache(pages, layer.attention) for layer in model.shape.layers]
        self._batches = {adapted: Batch(plan, caches, adapted) for adapted in (False, True)}
        self._captured = {}
        if is_capturable(model):
            for adapted in (False, True) if model.generates else (False,):
                layers = partial(model.run_layers, batch=self._batches[adapted])
                self._captured[adapted] = model.backend.capture(layers, model.shape.hidden_size, plan)

    def run(self, work: list[tuple[Chunk, Generation]]) -> list[Result]:
        """Fastest when chunks with the same adapter are adjacent."""
        spans = [
            Span([*sequence.tokens[start:end], *draft], start, sequence.pages, sequence.adapter_slot)
            for (sequence, start, end, draft), _ in work
        ]
        self._plan.fill(spans)
        batch = self._batches[any(span.adapter_slot for span in spans)]
        captured = self._captured.get(batch.adapted)
        hidden = captured(self._model.embed(batch)) if captured else self._model(batch)  # [tokens, width]

        results = [Result() for _ in work]
        sampled: dict[int, tuple[Row, Result]] = {}  # by row of `hidden`
        end_row = 0
        for index, (chunk, generation) in enumerate(work):
            first_row, end_row = end_row, end_row + len(spans[index].token_ids)
            if generation.request.embed:
                results[index].pooled = self._pooling.accumulate(
                    generation.pooled, hidden[first_row:end_row], chunk.start
                )
                continue
            if generation.scores_prompt and chunk.sequence.needed_from < chunk.end:
                results[index].prompt_logprobs = self._score(hidden[first_row:end_row], chunk, generation, batch)
            if chunk.reaches_end and chunk.sequence.max_tokens:
                for ahead in range(len(chunk.draft) + 1):
                    sampled[end_row - 1 - len(chunk.draft) + ahead] = (
                        Row(generation.sampler, chunk.draft[:ahead]),
                        results[index],
                    )

        if sampled:
            rows = [row for row, _ in sampled.values()]
            hidden = hidden if len(sampled) == len(hidden) else hidden[list(sampled)]
            logits = self._logits(hidden, batch, [row.sampler.sequence.adapter_slot for row in rows])
            for (_, result), drawn in zip(sampled.values(), sample(self._model.backend, logits, rows), strict=True):
                result.drawn.append(drawn)
        return results

    def _score(self, hidden: Tensor, chunk: Chunk, generation: Generation, batch: Batch) -> list[TokenLogprob]:
        """The output at each position scores the prompt's next token."""
        sequence, alternatives, entries = chunk.sequence, generation.params.logprobs or 0, []
        stop = min(chunk.end, sequence.prompt_end - 1)
        for start in range(int(sequence.needed_from), stop, _SCORED_AT_ONCE):
            count = min(_SCORED_AT_ONCE, stop - start)
            logits = self._logits(hidden[start - chunk.start :][:count], batch, [sequence.adapter_slot] * count)
            entries += logprobs.score(logits, sequence.tokens[start + 1 : start + 1 + count], [alternatives] * count)
        return entries

    def _logits(self, hidden: Tensor, batch: Batch, slots: list[int]) -> Tensor:
        logits = self._model.compute_logits(hidden, replace(batch, logit_slots=slots))
        return logits if logits.dtype == torch.float32 else logits.float()
