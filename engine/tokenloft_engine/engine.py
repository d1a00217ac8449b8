"""One model, served synchronously: add requests, and call `step` until they have finished."""

import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from tokenloft_engine.adapters.loader import AdapterLoader
from tokenloft_engine.checkpoints.hub import Progress
from tokenloft_engine.config import EngineConfig
from tokenloft_engine.errors import ContextLengthError, RequestError
from tokenloft_engine.execution.choices import prompt_key, shared_prompt
from tokenloft_engine.execution.executor import Executor
from tokenloft_engine.execution.generation import Generation
from tokenloft_engine.execution.images import ImageEncoder
from tokenloft_engine.execution.memory import DeviceMemory, memory_of
from tokenloft_engine.execution.overlap import OverlappedStepper
from tokenloft_engine.execution.profiling import heaviest_step
from tokenloft_engine.execution.ranks import LeadingAdapterLoader, LeadingRunner
from tokenloft_engine.execution.runner import ModelRunner
from tokenloft_engine.execution.sizes import step_sizes
from tokenloft_engine.execution.stepper import Stepper
from tokenloft_engine.execution.windows import find_windows
from tokenloft_engine.loading import LoadedModel, device_for, load_model
from tokenloft_engine.request import Delta, Request, merge
from tokenloft_engine.sampling.guided import GrammarCompiler
from tokenloft_engine.sampling_params import SamplingParams
from tokenloft_engine.scheduling.adapter_slots import AdapterSlots
from tokenloft_engine.scheduling.prompt import Prompt
from tokenloft_engine.scheduling.scheduler import Scheduler
from tokenloft_engine.scheduling.sequence import Sequence
from tokenloft_engine.stats import Stats
from tokenloft_engine.text.chat import ChatTemplate
from tokenloft_kernels import AttentionMetadata

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.002  # between steps that found nothing to compute, such as while an adapter loads


class Engine:
    """Not thread-safe, except for `room_for`, `stats` and what is fixed at load. EngineLoop shares it with asyncio."""

    def __init__(self, loaded: LoadedModel, config: EngineConfig, memory: DeviceMemory | None = None) -> None:
        self.model, self.tokenizer, self.pooling = loaded.model, loaded.tokenizer, loaded.pooling
        self.fingerprint, self.generation_defaults = loaded.fingerprint, loaded.generation_defaults
        self.generates, self.embedding_size = self.model.generates, self.pooling.width(self.model.embedding_size)
        self.vision, self.pairs, self.takes_images = loaded.vision, loaded.pairs, loaded.vision is not None
        template = config.chat_template or (self.vision.chat_template if self.vision else None)
        self.chat_template = ChatTemplate(
            self.tokenizer, template, tool_call_parser=config.tool_call_parser, reasoning_parser=config.reasoning_parser
        )
        self.grammars = GrammarCompiler(self.tokenizer)
        self._ranks = ranks = loaded.ranks
        self.adapters = LeadingAdapterLoader(ranks, self.model, config) if ranks else AdapterLoader(self.model, config)

        backend = self.model.backend
        self.backend_name, self.device = backend.name, backend.device
        self._memory = memory or memory_of(backend.device.type)
        sizes = step_sizes(self.model, config)
        rows = sizes.tokens + (self.vision.longest_bidirectional if self.vision else 0)  # such an image is never cut
        windows = find_windows(self.model, config, rows, sizes.sequences)
        windowed = windows.layers if windows else ()
        metadata = AttentionMetadata(
            rows,
            sizes.sequences,
            self.model.max_length,
            backend.page_size,
            backend.device,
            windowed,
        )
        parts = self.model, metadata, sizes.state_slots, windows
        self._runner = runner = LeadingRunner(ranks, *parts) if ranks else ModelRunner(*parts)
        self._executor = executor = Executor(runner, self.pooling)
        self._memory.admit(runner, lambda: executor.run(heaviest_step(runner, self.tokenizer)), config)
        self.adapters.make_room = partial(self._memory.admit_adapter, runner, slots=config.max_loras)
        self.max_model_len = min(self.model.max_length, runner.longest_sequence)
        if self.max_model_len < self.model.max_length:
            logger.warning("The KV cache holds %d tokens, so the context is cut to that.", self.max_model_len)

        self._scheduler = Scheduler(
            runner.pool,
            AdapterSlots(config.max_loras, self.adapters.fill),
            sizes.sequences,
            sizes.tokens,
            sizes.free_rows,
            states=runner.state_pool,
            windows=runner.windows,
            prepare=ImageEncoder().start if self.vision else None,
            attention_cost=sizes.attention_cost,
        )
        self._prompts: WeakValueDictionary[Hashable, Prompt] = WeakValueDictionary()  # of the requests that are here
        # Overlap feeds a step with tokens that exist only on this rank's device.
        stepper = OverlappedStepper if backend.queues_work and not ranks else Stepper
        self._stepper = stepper(self._scheduler, executor, config.speculative_tokens)
        self._generations = self._stepper.generations
        self._publish_stats()

    @classmethod
    def load(
        cls,
        source: str | Path,
        config: EngineConfig | None = None,
        progress: Progress | None = None,
        memory: DeviceMemory | None = None,
    ) -> "Engine":
        """`source` is a hub id or a folder. Any thread may call it while other engines step."""
        config = config or EngineConfig()
        memory = memory or memory_of(device_for(config).type)
        return memory.load(lambda: cls(load_model(source, config, progress=progress, memory=memory), config, memory))

    @property
    def alive(self) -> bool:
        """False for good once a process that holds a share of the model has ended. Any thread may ask."""
        return not self._ranks or self._ranks.alive

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._stepper.deltas)

    @property
    def computed_tokens(self) -> int:
        return self._stepper.computed_tokens

    @property
    def memory_bytes(self) -> int:
        """About how much a later load would gain if this engine were dropped."""
        return self._memory.held_by(self._runner)

    @property
    def only_background(self) -> bool:
        return self._scheduler.only_background

    def stats(self) -> Stats:
        """As of the last change. The cache's size is read afresh, since another model's load can alter it."""
        pool = self._runner.pool
        return replace(self._stats, kv_tokens=pool.pages * pool.page_size)

    def room_for(self, request: Request) -> int:
        """The most tokens that a request will generate. Raises RequestError if it cannot be served."""
        room = self._room_for(request)
        self._check_prompt(request)
        return room

    def call_while_computing(self, callback: Callable[[], None]) -> None:
        """From now on, a step calls `callback` just before it lets go of the GIL to wait for the model."""
        self._executor.before_waiting = callback

    def add(self, request: Request) -> None:
        if request.id in self._generations:
            raise RequestError(f"A request with id {request.id!r} is already running.", "id")
        room, key = self._room_for(request), prompt_key(request)
        if (prompt := self._prompts.get(key)) is None:
            self._check_prompt(request)
            prompt = self._prompts[key] = shared_prompt(request, self.tokenizer)
        sequence = Sequence(request, room, divisible=self.model.causal, long_from=self.model.long_from, prompt=prompt)
        self._generations[request.id] = Generation(sequence, self.tokenizer)
        if request.embed and self.pooling.needs_every_token:
            sequence.needed_from = 0
        self._scheduler.add(sequence)
        self._publish_stats()

    def abort(self, request_id: str) -> None:
        """The next step reports it as ended. Like `extend` and `cap`, does nothing to a request that has ended."""
        if generation := self._generations.get(request_id):
            self._stepper.report(generation, generation.finish("abort"))
            self._publish_stats()

    def extend(self, request_id: str, tokens: int) -> None:
        """Adds to a request's allowance."""
        if generation := self._generations.get(request_id):
            self._scheduler.extend(generation.sequence, tokens)

    def cap(self, request_id: str, error: str | None = None) -> None:
        """Ends a request when its allowance is used: with finish reason "length", or else with `error`."""
        generation = self._generations.get(request_id)
        if generation and generation.sequence.allowance < generation.sequence.max_tokens:
            paused, generation.failure_at_limit = generation.sequence.paused, error
            generation.sequence.end_at_allowance()
            if paused:
                self._stepper.report(generation, generation.finish("length"))

    def retire_adapter(self, digest: str) -> None:
        """Frees the memory of an adapter that is unlikely to be asked for again."""
        self._scheduler.slots.retire(digest)
        self.adapters.forget(digest)
        self._publish_stats()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        with self._memory.lock:
            deltas = self._stepper.step()
        self._publish_stats()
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

    def _check_prompt(self, request: Request) -> None:
        self.tokenizer.check_ids(request.prompt, "input" if request.embed else "prompt")

    def _room_for(self, request: Request) -> int:
        params, field = request.params, "input" if request.embed else "prompt"
        if not request.embed and not self.model.generates:
            raise RequestError("This model makes embeddings and cannot generate text.", "model")
        if request.images and not self.takes_images:
            raise RequestError("This model does not take images.", "messages")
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
        for name, bounds in params.token_bounds.items():
            self.tokenizer.check_ids(bounds, name)
        if params.token_bounds:
            _ = params.tables  # a server's call of `room_for` thus builds them off the engine's thread
        if not 0 < request.weight < math.inf:
            raise RequestError("weight must be positive.", "weight")
        return self.max_model_len - length if params.max_tokens is None and not request.embed else wanted

    def _publish_stats(self) -> None:
        """Other threads read only this snapshot: the scheduler's own lists change while they would be counted."""
        scheduler, pool, counts = self._scheduler, self._scheduler.pool, self._scheduler.admission
        running, used = counts.running_count, (pool.pages - pool.free) * pool.page_size
        tokens = counts.prompt_tokens, counts.cached_tokens, self._stepper.generated_tokens
        waiting, size = len(self._generations) - running, pool.pages * pool.page_size
        self._stats = Stats(running, waiting, used, size, counts.preemptions, tuple(scheduler.slots.digests), *tokens)
