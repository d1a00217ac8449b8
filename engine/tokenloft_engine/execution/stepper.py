"""A step from end to end: schedule it, run it, and turn what it brings back into deltas."""

import logging
import math

from tokenloft_engine.errors import AdapterError, RequestError
from tokenloft_engine.execution.executor import Executor
from tokenloft_engine.execution.generation import Generation
from tokenloft_engine.execution.gpu_memory import check_device
from tokenloft_engine.execution.step import ScheduledChunks, StepEntry
from tokenloft_engine.request import Delta
from tokenloft_engine.sampling.batch_sampler import NO_TOKEN, Sampled
from tokenloft_engine.scheduling.scheduler import Scheduler
from tokenloft_engine.scheduling.sequence import Chunk

logger = logging.getLogger(__name__)


class Stepper:
    """A request that makes a step fail ends with an error, and the others go on."""

    def __init__(self, scheduler: Scheduler, executor: Executor, speculative_tokens: int) -> None:
        self._scheduler, self._executor, self._runner = scheduler, executor, executor.runner
        # A recurrent state cannot be rolled back to before a wrong guess.
        self._speculative_tokens = 0 if self._runner.state_pool else speculative_tokens
        self.generations: dict[str, Generation] = {}  # of the requests that have not ended
        self.deltas: list[Delta] = []
        self.computed_tokens = self.generated_tokens = 0

    def step(self) -> list[Delta]:
        scheduler = self._scheduler
        if scheduler.pool is not self._runner.pool:
            scheduler.move_to(self._runner.pool, self._runner.state_pool)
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
            generation.sampler.guide = (
                None  # a step under way may still sample for it, and must not trip on its grammar
            )

    def _take_step(self) -> None:
        if work := self._work(self._scheduler.schedule()):
            self._compute(self._speculate(work))

    def _work(self, chunks: list[Chunk]) -> ScheduledChunks:
        chunks = sorted(chunks, key=lambda chunk: chunk.sequence.adapter_slot)
        return [(chunk, self.generations[chunk.sequence.request.id]) for chunk in chunks]

    def _room_to_guess(self, rows: int, sequences: int) -> int:
        """The most draft tokens that each sequence of such a step may have."""
        if rows > sequences or rows >= self._scheduler.free_rows:
            return 0
        return min(self._speculative_tokens, (self._scheduler.max_tokens - rows) // sequences)

    def _speculate(self, work: ScheduledChunks) -> ScheduledChunks:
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

    def _compute(self, work: ScheduledChunks) -> None:
        try:
            step = self._executor.run(work)
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0][1], error)
                return
            step = None  # not tried again in here, where the traceback holds on to the step's memory
        if step is None:  # halving finds the requests at fault
            self._compute(work[: len(work) // 2])
            self._compute(work[len(work) // 2 :])
            return
        for entry in step.entries:
            self._advance(entry)
            self._deliver(entry)

    def _advance(self, entry: StepEntry) -> None:
        """Records what the next step's schedule depends on. None of it needs a result from the device."""
        generation, sequence = entry.generation, entry.chunk.sequence
        self._scheduler.record(entry.chunk)
        generation.pooled = entry.pooled
        if generation.scores_prompt:
            reached = max(sequence.needed_from, entry.chunk.end)
            sequence.needed_from = reached if reached < sequence.prompt_end - 1 else math.inf

    def _deliver(self, entry: StepEntry) -> None:
        chunk, generation = entry.chunk, entry.generation
        self.computed_tokens += chunk.end - chunk.start
        try:
            for scores in entry.scores:
                generation.prompt_logprobs += scores.read()
            if entry.sampled:
                self._add_tokens(chunk, generation, entry.sampled)
            elif entry.embedding:
                delta = Delta(
                    generation.request.id, embedding=self._executor.pooling.finish(entry.embedding(), chunk.end)
                )
                self.report(generation, generation.finish("stop", delta=delta))
            elif entry.is_last:
                self.report(generation, generation.finish("length"))
        except Exception as error:
            self._fail(generation, error)

    def _add_tokens(self, chunk: Chunk, generation: Generation, sampled: list[Sampled]) -> None:
        """The first is certain. Each later one holds only if the draft had guessed the one before it."""
        for ahead, (token, logprob) in enumerate(sampled):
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
