"""A step from end to end: plan it, run it, and turn what it brings back into deltas."""

import logging
import math

from tokenloft_engine.card import check_device
from tokenloft_engine.errors import AdapterError, RequestError
from tokenloft_engine.output import Generation
from tokenloft_engine.request import Delta
from tokenloft_engine.runner import Runner
from tokenloft_engine.sampling.draw import NO_TOKEN, Drawn
from tokenloft_engine.scheduler import Scheduler
from tokenloft_engine.sequence import Chunk
from tokenloft_engine.step import Part, Work

logger = logging.getLogger(__name__)


class Stepper:
    """A request that makes a step fail ends with an error, and the others go on."""

    def __init__(self, scheduler: Scheduler, runner: Runner, speculative_tokens: int) -> None:
        self._scheduler, self._runner, self._speculative_tokens = scheduler, runner, speculative_tokens
        self.generations: dict[str, Generation] = {}  # of the requests that have not ended
        self.deltas: list[Delta] = []
        self.computed_tokens = self.generated_tokens = 0

    def step(self) -> list[Delta]:
        scheduler = self._scheduler
        if scheduler.pool is not self._runner.pool:
            scheduler.move_to(self._runner.pool)
        for sequence in scheduler.running:
            if failure := scheduler.slots.failure(sequence.adapter_slot):
                self._fail(self.generations[sequence.request.id], failure)
        self._take_step()
        deltas, self.deltas = self.deltas, []
        return deltas

    def report(self, generation: Generation, delta: Delta) -> None:
        self.deltas.append(delta)
        self.generated_tokens += len(delta.token_ids)
        if delta.finish_reason:
            del self.generations[delta.request_id]
            self._scheduler.remove(generation.sequence)
            generation.sampler.guide = None  # a step under way may still draw for it, and must not trip on its grammar

    def _take_step(self) -> None:
        if work := self._work(self._scheduler.plan()):
            self._compute(self._speculate(work))

    def _work(self, chunks: list[Chunk]) -> Work:
        chunks = sorted(chunks, key=lambda chunk: chunk.sequence.adapter_slot)
        return [(chunk, self.generations[chunk.sequence.request.id]) for chunk in chunks]

    def _room_to_guess(self, rows: int, sequences: int) -> int:
        """The most draft tokens that each sequence of such a step may have."""
        if rows > sequences or rows >= self._scheduler.free_rows:
            return 0
        return min(self._speculative_tokens, (self._scheduler.max_tokens - rows) // sequences)

    def _speculate(self, work: Work) -> Work:
        """A step costs about max(its rows, the free rows), so a guess pays if its chance is above rows / free rows."""
        rows, free_rows = sum(chunk.end - chunk.start for chunk, _ in work), self._scheduler.free_rows
        if not (most := self._room_to_guess(rows, len(work))):
            return work
        return [
            (self._scheduler.with_draft(chunk, generation.drafter.propose(most, rows / free_rows)), generation)
            if generation.drafter and chunk.reaches_end and chunk.sequence.generated
            else (chunk, generation)
            for chunk, generation in work
        ]

    def _compute(self, work: Work) -> None:
        try:
            step = self._runner.run(work)
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0][1], error)
                return
            step = None  # not tried again in here, where the traceback holds on to the step's memory
        if step is None:  # halving finds the requests at fault
            self._compute(work[: len(work) // 2])
            self._compute(work[len(work) // 2 :])
            return
        for part in step.parts:
            self._advance(part)
            self._deliver(part)

    def _advance(self, part: Part) -> None:
        """Records what the next step's plan depends on. None of it needs a result from the device."""
        generation, sequence = part.generation, part.chunk.sequence
        self._scheduler.record(part.chunk)
        generation.pooled = part.pooled
        if generation.scores_prompt:
            reached = max(sequence.needed_from, part.chunk.end)
            sequence.needed_from = reached if reached < sequence.prompt_end - 1 else math.inf

    def _deliver(self, part: Part) -> None:
        chunk, generation = part.chunk, part.generation
        self.computed_tokens += chunk.end - chunk.start
        try:
            for scores in part.scores:
                generation.prompt_logprobs += scores.read()
            if part.drawn:
                self._add_tokens(chunk, generation, part.drawn)
            elif part.embedding:
                delta = Delta(generation.request.id, embedding=self._runner.pooling.finish(part.embedding(), chunk.end))
                self.report(generation, generation.finish("stop", delta=delta))
            elif part.is_last:
                self.report(generation, generation.finish("length"))
        except Exception as error:
            self._fail(generation, error)

    def _add_tokens(self, chunk: Chunk, generation: Generation, drawn: list[Drawn]) -> None:
        """The first is certain. Each later one holds only if the draft had guessed the one before it."""
        for ahead, (token, logprob) in enumerate(drawn):
            if token == NO_TOKEN:
                raise RequestError("No token is possible: all are ruled out, or the model's output is not finite.")
            self.report(generation, delta := generation.add_token(token, logprob))
            if delta.finish_reason or (token,) != chunk.draft[ahead : ahead + 1]:
                return
            self._scheduler.record(Chunk(chunk.sequence, chunk.end + ahead, chunk.end + ahead + 1))

    def _fail(self, generation: Generation, error: BaseException) -> None:
        message = str(error)
        if not isinstance(error, RequestError | AdapterError):
            logger.error("Request %s failed", generation.request.id, exc_info=error)
            check_device(self._runner.model.backend.device)
            message = f"The model failed on this request ({type(error).__name__}). The server's log has the details."
        self.report(generation, generation.finish("error", message))
