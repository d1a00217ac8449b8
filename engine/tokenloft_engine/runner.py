"""Runs a model on the chunks of one step, and reads from it what each request needs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from tokenloft_engine.batch import Batch
from tokenloft_engine.blocks import BlockPool
from tokenloft_engine.models.pooling import Pooling
from tokenloft_engine.models.transformer import Transformer, is_capturable
from tokenloft_engine.sampling.draw import Draw
from tokenloft_engine.sampling.logprobs import Scores
from tokenloft_engine.sequence import Sequence
from tokenloft_engine.step import Part, Step, Work
from tokenloft_kernels import Download, Forward, Plan, Span, Upload

_SCORED_AT_ONCE = 64  # rows of prompt logits in memory at a time
_WORTH_SKIPPING = 16  # unread rows; for fewer, leaving the recorded pass for the last layer costs more than it saves


class Runner:
    """It changes nothing but the chunks' own KV pages, so a step that failed can be run again in parts.

    Each of `run`, `start` and `finish` makes at most one copy to the device and one back. All are fastest when chunks
    with the same adapter are adjacent.
    """

    pool: BlockPool  # replaced with the cache

    def __init__(self, model: Transformer, pooling: Pooling, plan: Plan, pages: int) -> None:
        self.model, self.pooling, self.plan = model, pooling, plan
        self._backend, self._device = model.backend, model.backend.device
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        """Makes the KV cache, and records the passes that point into it."""
        model, backend, plan, stock = self.model, self._backend, self.plan, is_capturable(self.model)
        caches = [backend.allocate_cache(pages, layer.attention) for layer in model.shape.layers]
        batches = {adapted: Batch(plan, caches, adapted, stock) for adapted in {False, model.generates}}
        whole: dict[bool, Forward] = {}
        early: dict[bool, Forward] = {}
        for adapted, batch in batches.items() if stock else ():
            whole[adapted] = backend.capture(partial(model.run_layers, batch=batch), model.shape.hidden_size, plan)
            early[adapted] = partial(model.run_early_layers, batch=batch)
            if model.generates and not backend.graphs:  # graphs hold only decode steps, in which every row is read
                early[adapted] = backend.capture(early[adapted], model.shape.hidden_size, plan)
        self._batches, self._whole, self._early = batches, whole, early
        self.pool = BlockPool(pages, backend.page_size)

    def release(self) -> None:
        """Nothing can run until the next `allocate`."""
        self._batches, self._whole, self._early = {}, {}, {}

    def run(self, work: Work) -> Step:
        """A whole step."""
        upload = Upload(self._device)
        step = Step(work, upload, Download(self._device), {})
        draw = self._prepare_draw(step, upload)
        self._fill_plan(step, upload)
        self._forward(step)
        self._launch_draw(step, draw)
        self._collect(step, draw)
        return step

    def start(self, work: Work) -> Step:
        """Queues a step as far as its logits."""
        upload = Upload(self._device)
        step = Step(work, upload, Download(self._device), {})
        self._fill_plan(step, upload)
        self._forward(step)
        return step

    def finish(self, step: Step, work: Work, awaited: Mapping[Sequence, int]) -> Step | None:
        """Samples a step that was started, and starts the next on its tokens before they reach the host."""
        upload = Upload(self._device)
        draw = self._prepare_draw(step, upload)
        following = Step(work, upload, Download(self._device), awaited) if work else None
        if following:
            self._fill_plan(following, upload)
        else:
            upload.send()
        self._launch_draw(step, draw)
        if following:
            if draw and following.carried:
                targets, sources = following.carried().T
                self.plan.token_ids[targets] = draw.tokens[sources].clamp_(min=0)  # NO_TOKEN must not index anything
            self._forward(following)
        self._collect(step, draw)
        return following

    def _fill_plan(self, step: Step, upload: Upload) -> None:
        spans, buckets = step.spans, self.plan.buckets
        if buckets and len(spans) < step.tokens <= buckets[-1] and any(part.chunk.draft for part in step.parts):
            # A graph can replay drafts as sequences of one token: all keys are stored before any is attended to.
            spans = [
                Span((token,), span.start + offset, span.pages, span.adapter_slot)
                for span in spans
                for offset, token in enumerate(span.token_ids)
            ]
        self.plan.fill(spans, upload)

    def _forward(self, step: Step) -> None:
        model, batch = self.model, self._batches[any(span.adapter_slot for span in step.spans)]
        sampled = step.sampled and step.sampled()
        skips_rows = not (step.reads_every_row or self.plan.bucket) and step.tokens - len(step.rows) >= _WORTH_SKIPPING
        if batch.stock and skips_rows:
            early = self._early[batch.adapted](model.embed(batch))
            hidden = model.run_last_layer(early, replace(batch, wanted=sampled))
        else:
            hidden = self._whole[batch.adapted](model.embed(batch)) if batch.stock else model(batch)  # [tokens, width]
            for part in step.parts if step.reads_every_row else ():
                if part.generation.request.embed:
                    self._pool(step, part, hidden)
                elif part.next_tokens:
                    self._score(step, part, part.next_tokens(), hidden, batch)
            if sampled is not None and step.rows:
                hidden = hidden[sampled]
        if step.rows:
            slots = [sampler.sequence.adapter_slot for sampler, _ in step.rows]
            batch = batch if sampled is None else batch.of_rows(sampled)
            step.logits = model.compute_logits(hidden, replace(batch, logit_slots=slots))

    def _pool(self, step: Step, part: Part, hidden: Tensor) -> None:
        _, start, end, _ = part.chunk
        part.pooled = self.pooling.accumulate(part.generation.pooled, hidden[part.first_row :][: end - start], start)
        if part.is_last:
            part.embedding = step.download.add(part.pooled)

    def _score(self, step: Step, part: Part, next_tokens: Tensor, hidden: Tensor, batch: Batch) -> None:
        """The output at each position scores the prompt's next token."""
        sequence, alternatives = part.chunk.sequence, part.generation.params.logprobs or 0
        row = part.first_row + int(sequence.needed_from) - part.chunk.start
        for tokens in next_tokens.split(_SCORED_AT_ONCE):
            rows, row = slice(row, row + len(tokens)), row + len(tokens)
            own = replace(batch.of_rows(rows), logit_slots=[sequence.adapter_slot] * len(tokens))
            logits = self.model.compute_logits(hidden[rows], own)
            part.scores.append(Scores(logits, tokens, [alternatives] * len(tokens), step.download))

    def _prepare_draw(self, step: Step, upload: Upload) -> Draw | None:
        return Draw(self._backend, step.rows, self.model.shape.vocab_size, upload) if step.rows else None

    def _launch_draw(self, step: Step, draw: Draw | None) -> None:
        if draw and step.logits is not None:
            draw.launch(step.logits, step.download)
        step.download.send()

    def _collect(self, step: Step, draw: Draw | None) -> None:
        step.download.wait()
        drawn = draw.read() if draw else []
        for part in step.parts:
            part.drawn = drawn[part.draws]
