"""One model, served synchronously: add requests, and call `step` until they have finished."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenloft_engine.adapters.loader import AdapterLoader
from tokenloft_engine.adapters.slot_table import SlotTable
from tokenloft_engine.blocks import BlockPool
from tokenloft_engine.capacity import cache_pages
from tokenloft_engine.config import EngineConfig
from tokenloft_engine.errors import AdapterError, ContextLengthError, RequestError
from tokenloft_engine.models.loading import LoadedModel, load_model
from tokenloft_engine.output import Generation
from tokenloft_engine.request import Delta, Request, merge
from tokenloft_engine.runner import Result, Runner
from tokenloft_engine.sampling.guided import GrammarCompiler
from tokenloft_engine.sampling.params import SamplingParams
from tokenloft_engine.sampling.sampler import NO_TOKEN, Drawn
from tokenloft_engine.scheduler import Scheduler
from tokenloft_engine.sequence import Chunk, Sequence
from tokenloft_engine.text.chat import ChatTemplate
from tokenloft_kernels import Plan

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.002  # between steps that found nothing to compute, such as while an adapter loads


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens: int
    preemptions: int
    adapters: tuple[str, ...]  # digests of those in slots
    prompt_tokens: int  # this and the next two count from the engine's start
    cached_tokens: int
    generated_tokens: int


class Engine:
    """Not thread-safe, except for `room_for` and the text attributes. EngineLoop shares it with asyncio."""

    def __init__(self, loaded: LoadedModel, config: EngineConfig) -> None:
        self.model, self.tokenizer, self.pooling = loaded.model, loaded.tokenizer, loaded.pooling
        self.fingerprint = loaded.fingerprint
        self.chat_template = ChatTemplate(self.tokenizer, config.chat_template)
        self.grammars = GrammarCompiler(self.tokenizer)
        self.adapters = AdapterLoader(self.model, config)

        backend, shape = self.model.backend, self.model.shape
        self._causal = shape.layers[0].attention.causal
        # An encoder's sequences are whole in one step, and its pages are only scratch space for that step.
        budget = max(config.max_num_batched_tokens or 256, 0 if self._causal else self.model.max_length)
        token_bytes = sum(backend.cache_bytes_per_token(layer.attention) for layer in shape.layers)
        pages = cache_pages(config, self.model.max_length, backend.page_size, token_bytes)
        self.max_model_len = min(self.model.max_length, pages * backend.page_size)
        if self.max_model_len < self.model.max_length:
            logger.warning("The KV cache holds %d tokens, so the context is cut to that.", self.max_model_len)

        slots = SlotTable(config.max_loras, self.adapters.fill)
        free_rows = (3 if config.quantization else 5) if backend.device.type == "cpu" else 32
        self._scheduler = Scheduler(BlockPool(pages, backend.page_size), slots, config.max_num_seqs, budget, free_rows)
        plan = Plan(budget, self._scheduler.seats, self.max_model_len, backend.page_size, backend.device)
        self._runner = Runner(self.model, self.pooling, plan, pages)
        self._speculative_tokens = config.speculative_tokens
        self._generations: dict[str, Generation] = {}
        self._deltas: list[Delta] = []
        self.computed_tokens = self._generated_tokens = 0

    @classmethod
    def load(cls, source: str | Path, config: EngineConfig | None = None) -> "Engine":
        """`source` is a hub id or a folder."""
        config = config or EngineConfig()
        return cls(load_model(source, config), config)

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._deltas)

    @property
    def only_background(self) -> bool:
        return self._scheduler.only_background

    def stats(self) -> Stats:
        scheduler, pool, running = self._scheduler, self._scheduler.pool, len(self._scheduler.running)
        used, size = (pool.pages - pool.free) * pool.page_size, pool.pages * pool.page_size
        waiting = len(self._generations) - running
        tokens = scheduler.prompt_tokens, scheduler.cached_tokens, self._generated_tokens
        return Stats(running, waiting, used, size, scheduler.preemptions, tuple(scheduler.slots.digests), *tokens)

    def room_for(self, request: Request) -> int:
        """The most tokens that a request will generate. Raises RequestError if it cannot be served."""
        params, field = request.params, "input" if request.embed else "prompt"
        if not request.embed and not self.model.generates:
            raise RequestError("This model makes embeddings and cannot generate text.", "model")
        if not request.prompt:
            raise RequestError(f"{field} is empty.", field)
        length = len(request.prompt) + (request.adapter.virtual_tokens if request.adapter else 0)
        wanted = 0 if request.embed else max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens
        if length + wanted > self.max_model_len:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the request needs "
                f"{length + wanted}: {length} in the {field} and {wanted} to generate.",
                field,
            )
        self.tokenizer.check_ids(request.prompt, field)
        self.tokenizer.check_ids(params.logit_bias, "logit_bias")
        self.tokenizer.check_ids(params.stop_token_ids, "stop_token_ids")
        if not 0 < request.weight < math.inf:
            raise RequestError("weight must be positive.", "weight")
        return self.max_model_len - length if params.max_tokens is None and not request.embed else wanted

    def add(self, request: Request) -> None:
        if request.id in self._generations:
            raise RequestError(f"A request with id {request.id!r} is already running.", "id")
        sequence = Sequence(request, self.room_for(request), divisible=self._causal)
        self._generations[request.id] = generation = Generation(sequence, self.tokenizer)
        if generation.scores_prompt:
            sequence.needed_from = sequence.virtual
        elif request.embed and self.pooling.needs_every_token:
            sequence.needed_from = 0
        self._scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        """The next step reports it as ended. Like `extend` and `cap`, does nothing to a request that has ended."""
        if generation := self._generations.get(request_id):
            self._report(generation, generation.finish("abort"))

    def extend(self, request_id: str, tokens: int) -> None:
        """Adds to a request's allowance."""
        if generation := self._generations.get(request_id):
            self._scheduler.extend(generation.sequence, tokens)

    def cap(self, request_id: str, error: str | None = None) -> None:
        """Ends a request when its allowance is used: with finish reason "length", or else with `error`."""
        generation = self._generations.get(request_id)
        if generation and generation.sequence.allowance < generation.sequence.max_tokens:
            paused, generation.failure_at_limit = generation.sequence.paused, error
            generation.sequence.max_tokens = int(generation.sequence.allowance)
            if paused:
                self._report(generation, generation.finish("length"))

    def retire_adapter(self, digest: str) -> None:
        """Frees the memory of an adapter that is unlikely to be asked for again."""
        self._scheduler.slots.retire(digest)
        self.adapters.forget(digest)

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        for sequence in self._scheduler.running:
            if failure := self._scheduler.slots.failure(sequence.adapter_slot):
                self._fail(self._generations[sequence.request.id], failure)
        chunks = sorted(self._scheduler.plan(), key=lambda chunk: chunk.sequence.adapter_slot)
        if chunks:
            self._compute(self._speculate([(chunk, self._generations[chunk.sequence.request.id]) for chunk in chunks]))
        deltas, self._deltas = self._deltas, []
        return deltas

    def generate(self, requests: Iterable[Request]) -> list[Delta]:
        """Runs requests to their ends, and returns each one's whole output."""
        deltas: dict[str, list[Delta]] = {}
        for request in requests:
            self.add(request)
            deltas[request.id] = []
        while self.busy:
            computed = self.computed_tokens
            for delta in self.step():
                deltas[delta.request_id].append(delta)
            if computed == self.computed_tokens:
                time.sleep(POLL_SECONDS)
        return [merge(parts) for parts in deltas.values()]

    def warm_up(self) -> None:
        """Compiles what the first request would otherwise wait for, and shows that the model runs."""
        (output,) = self.generate(
            [Request("warm-up", (0,), SamplingParams(max_tokens=1), embed=not self.model.generates)]
        )
        if output.error:
            raise RuntimeError(output.error)

    def _speculate(self, work: list[tuple[Chunk, Generation]]) -> list[tuple[Chunk, Generation]]:
        """A step costs about max(its rows, the free rows), so a guess pays if its chance is above rows / free rows."""
        rows, free_rows = sum(chunk.end - chunk.start for chunk, _ in work), self._scheduler.free_rows
        most = min(self._speculative_tokens, (self._scheduler.max_tokens - rows) // len(work))
        if not most or rows > len(work) or rows >= free_rows:
            return work
        return [
            (self._scheduler.with_draft(chunk, generation.drafter.propose(most, rows / free_rows)), generation)
            if generation.drafter and chunk.reaches_end and chunk.sequence.generated
            else (chunk, generation)
            for chunk, generation in work
        ]

    def _compute(self, work: list[tuple[Chunk, Generation]]) -> None:
        try:
            results = self._runner.run(work)
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0][1], error)
                return
            results = None
        if results is None:  # halving finds the requests at fault, and lets the others go on
            self._compute(work[: len(work) // 2])
            self._compute(work[len(work) // 2 :])
            return
        for (chunk, generation), result in zip(work, results, strict=True):
            try:
                self._record(chunk, generation, result)
            except Exception as error:
                self._fail(generation, error)

    def _record(self, chunk: Chunk, generation: Generation, result: Result) -> None:
        sequence, request = chunk.sequence, generation.request
        self.computed_tokens += chunk.end - chunk.start
        self._scheduler.record(chunk)
        generation.pooled = result.pooled
        if generation.scores_prompt:
            generation.prompt_logprobs += result.prompt_logprobs
            scored = len(generation.prompt_logprobs)
            sequence.needed_from = sequence.virtual + scored - 1 if scored < len(request.prompt) else math.inf

        if result.drawn:
            self._add_tokens(chunk, generation, result.drawn)
        elif chunk.reaches_end and result.pooled is not None:
            embedding = self.pooling.finish(result.pooled, chunk.end)
            self._report(generation, generation.finish("stop", delta=Delta(request.id, embedding=embedding)))
        elif chunk.reaches_end:
            self._report(generation, generation.finish("length"))

    def _add_tokens(self, chunk: Chunk, generation: Generation, drawn: list[Drawn]) -> None:
        """The first is certain. Each later one holds only if the draft had guessed the one before it."""
        for ahead, (token, logprob) in enumerate(drawn):
            if token == NO_TOKEN:
                raise RequestError("No token is possible: all are ruled out, or the model's output is not finite.")
            self._report(generation, delta := generation.add_token(token, logprob))
            if delta.finish_reason or (token,) != chunk.draft[ahead : ahead + 1]:
                return
            self._scheduler.record(Chunk(chunk.sequence, chunk.end + ahead, chunk.end + ahead + 1))

    def _fail(self, generation: Generation, error: BaseException) -> None:
        message = str(error)
        if not isinstance(error, RequestError | AdapterError):
            logger.error("Request %s failed", generation.request.id, exc_info=error)
            message = f"The model failed on this request ({type(error).__name__}). The server's log has the details."
        self._report(generation, generation.finish("error", message))

    def _report(self, generation: Generation, delta: Delta) -> None:
        self._deltas.append(delta)
        self._generated_tokens += len(delta.token_ids)
        if delta.finish_reason:
            del self._generations[delta.request_id]
            self._scheduler.remove(generation.sequence)
