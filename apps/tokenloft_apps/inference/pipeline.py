"""The one way from a parsed request to tokens: resolve, tokenize, admit, generate, settle."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from tokenloft_apps.adapters import residency
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import targets
from tokenloft_apps.inference.calls.base import Call, Usage
from tokenloft_apps.inference.metrics import Stopwatch
from tokenloft_apps.inference.queues import place_in_queue
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.registry.runtime import get_runtime, unavailable
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.usage.metering import AdmissionRequest, Meter, admit
from tokenloft_engine import ContextLengthError, Delta, EngineStoppedError, Request, RequestError, merge

if TYPE_CHECKING:
    from tokenloft_engine import Job

logger = logging.getLogger(__name__)

_LOGGED_TOKENS = 64
_endings: set[asyncio.Task[None]] = set()


class Run:
    """A request in the engine. Iterating gives each step's (index, delta) pairs, and bills before the last of them."""

    def __init__(
        self, job: "Job", meter: Meter, requests: Sequence[Request], choices: int, stopwatch: Stopwatch | None
    ) -> None:
        self.headers = meter.headers
        self._job, self._meter, self._choices = job, meter, choices
        self._background, self._stopwatch = requests[0].background, stopwatch
        self._prompt_lengths = [len(request.prompt) for request in requests[::choices]]
        self._cached: dict[int, int] = {}  # by prompt, once the engine has begun on it
        self._generated, self._unfinished, self._failed = 0, len(requests), False

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(self._prompt_lengths[prompt] for prompt in self._cached)
        return Usage(prompt_tokens, sum(self._cached.values()), self._generated)

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        async for deltas in self._job:
            self._count(deltas)
            if failure := next((delta.error for _, delta in deltas if delta.error), None):
                if sound := [(index, replace(delta, finish_reason=None)) for index, delta in deltas if delta.token_ids]:
                    yield sound  # they are billed, so a stream gets them
                raise ApiError(500, failure, code="generation_failed") if get_runtime().alive else _stopped()
            if self._stopwatch:
                self._stopwatch.output()
            if not (self._unfinished or self._background):
                await self._settle("completed")
            yield deltas

    async def outputs(self) -> list[Delta]:
        """The same deltas, merged: one for each of the request's sequences."""
        parts: list[list[Delta]] = [[] for _ in range(self._unfinished)]
        async for deltas in self:
            for index, delta in deltas:
                parts[index].append(delta)
        return [merge(deltas) for deltas in parts]

    async def deliver(self, store: Callable[[], bool]) -> bool:
        """A batch's line is billed only here, in one transaction with `store`, and only if that returns true."""
        return await self._meter.deliver(store, self.usage.cached_tokens, self.usage.prompt_tokens)

    async def end(self) -> None:
        """Stops what is still running, and bills every token that was made."""
        if self._stopwatch:
            self._stopwatch.stop("error" if self._failed else "cancelled" if self._unfinished else "completed")
        self._job.abort()
        async for deltas in self._job:
            self._count(deltas)
        await self._settle("error" if self._failed else "cancelled")

    def _count(self, deltas: list[tuple[int, Delta]]) -> None:
        for index, delta in deltas:
            self._generated += len(delta.token_ids)
            self._unfinished -= delta.finish_reason is not None
            self._failed |= delta.error is not None
            if delta.cached_tokens is not None:  # later choices find the first one's pages: that is no cache hit
                prompt = index // self._choices
                self._cached[prompt] = min(delta.cached_tokens, self._cached.get(prompt, delta.cached_tokens))
            self._meter.record(index, len(delta.token_ids), delta.finish_reason is not None)

    async def _settle(self, outcome: Literal["completed", "cancelled", "error"]) -> None:
        await self._meter.settle(outcome, self.usage.cached_tokens, self.usage.prompt_tokens)


@asynccontextmanager
async def run(caller: Caller, request_id: str, call: Call) -> AsyncIterator[Run]:
    """Refusals are raised on entering. However the block is left, generation stops and the ledger is settled."""
    started = time.perf_counter()
    with ExitStack() as held:
        queue = held.enter_context(place_in_queue(f"{caller.project_id}{'/batch' * call.in_batch}"))
        target = await targets.resolve(caller, call.body.model)
        held.enter_context(target.base.in_use())
        if target.adapter:
            held.enter_context(residency.in_use(target.adapter))
        with refusals(call.prompt_field):
            requests, rooms = await queue.off_the_loop(_prepare, caller, request_id, call, target)
        held.enter_context(queue.holding(len(requests)))

        admission = AdmissionRequest(
            request_id=request_id,
            kind=call.kind,
            model=target.base.name,
            adapter=target.name if target.adapter else None,
            prompt_tokens=sum(len(request.prompt) for request in requests[:: call.choices]),
            max_tokens=rooms,
            batch=call.in_batch,
        )
        meter = await admit(caller, admission)
        try:
            allowed = [replace(each, allowance=tokens) for each, tokens in zip(requests, meter.allowances, strict=True)]
            job = get_runtime().loop.submit(target.base.engine, allowed)
        except EngineStoppedError:
            await meter.settle("error", prompt_tokens=0)
            raise _stopped() from None
        meter.attach(job)
        stopwatch = None if call.in_batch else Stopwatch(target.base.name, started)  # nobody waits for a batch's line
        running = Run(job, meter, requests, call.choices, stopwatch)
        try:
            yield running
        finally:
            _endings.add(ending := asyncio.create_task(running.end()))
            ending.add_done_callback(_endings.discard)
            await asyncio.shield(ending)


async def wait_until_settled(seconds: float) -> None:
    """For shutting down, once the engine has stopped."""
    await asyncio.sleep(0.05)  # the streams that it cut are only now beginning to end
    if _endings:
        await asyncio.wait(set(_endings), timeout=seconds)


@contextmanager
def refusals(prompt_field: str = "prompt") -> Iterator[None]:
    """Turns the engine's refusals into the API's."""
    try:
        yield
    except RequestError as error:
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        raise ApiError(
            400, str(error), param=prompt_field if error.param == "prompt" else error.param, code=code
        ) from None


def _prepare(caller: Caller, request_id: str, call: Call, target: Target) -> tuple[list[Request], tuple[int, ...]]:
    """The engine's requests, and the most tokens that each will generate."""
    call.target, requests, rooms = target, [], []
    for number, prompt in enumerate(call.prepare()):
        request = replace(
            prompt,
            adapter=target.adapter.for_engine(target.base) if target.adapter else None,
            tenant=caller.project_id or "",
            weight=caller.weight,
            priority=call.body.priority,
            cache_salt=call.body.cache_salt,
            background=call.in_batch,
        )
        rooms += [target.base.engine.room_for(request)] * call.choices
        requests += [replace(request, id=f"{request_id}-{number}-{n}", choice=n) for n in range(call.choices)]
    if get_runtime().options.log_requests:
        _log(caller, request_id, target, requests)
    return requests, tuple(rooms)


def _log(caller: Caller, request_id: str, target: Target, requests: list[Request]) -> None:
    first = requests[0]
    defaults, start = vars(type(first.params)()), target.base.engine.tokenizer.decode(first.prompt[:_LOGGED_TOKENS])
    logger.info(
        "Request %s: key=%s model=%r sequences=%d params=%.500r prompt_tokens=%d prompt=%.200r",
        *(request_id, caller.key_id, target.name, len(requests)),
        {name: value for name, value in vars(first.params).items() if value != defaults[name]},
        *(len(first.prompt), start),
    )


def _stopped() -> ApiError:
    return unavailable("The engine stopped before this request could finish.", "engine_stopped")
