"""The one way from a parsed request to tokens: resolve, tokenize, admit, generate, settle."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict, replace
from functools import partial

from tokenloft_apps.adapters import residency
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import footprint, targets
from tokenloft_apps.inference.calls.base import Call, StreamingCall
from tokenloft_apps.inference.metrics import Stopwatch
from tokenloft_apps.inference.queues import Ticket, get_queues
from tokenloft_apps.inference.running import Run, engine_stopped
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.inference.wire.prompts import naming_prompt
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.usage.metering import AdmissionRequest, admit
from tokenloft_engine import ContextLengthError, EngineStoppedError, Request, RequestError, SamplingParams

logger = logging.getLogger(__name__)

_LOGGED_TOKENS = 64
_SHORTEN = " Shorten it, or set truncate_prompt_tokens to -1 to keep as much as fits."
_ASK_FOR_LESS = "Ask for fewer prompts, choices, tokens or logprobs in one request."
_endings: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def run(caller: Caller, request_id: str, call: Call, ticket: Ticket | None = None) -> AsyncIterator[Run]:
    """Refusals are raised on entering. However the block is left, generation stops and the ledger is settled.

    `ticket` is the request's place in its project's queue, if it took one before it read its body.
    """
    stopwatch = Stopwatch(observed=not call.in_batch)  # nobody waits for a batch's line
    with ExitStack() as held:
        ticket = ticket or held.enter_context(get_queues().enter(f"{caller.project_id}{'/batch' * call.in_batch}"))
        call.target = target = await targets.resolve(caller, call.body.model)
        held.enter_context(target.base.in_use())
        if target.adapter:
            held.enter_context(residency.in_use(target.adapter))
        with as_api_errors(call.prompt_field):
            prepare = partial(_prepare, caller, request_id, call, target)
            if call.is_quick:
                requests, rooms = prepare()
            else:
                requests, rooms = await call.images.run_off_the_loop(ticket, prepare, call.prompt_field)
        kept_token_bytes = _reserve_memory(ticket, call, requests, rooms)

        admission = AdmissionRequest(
            request_id=request_id,
            kind=call.kind,
            model=target.base.name,
            adapter=target.name if target.adapter else None,
            prompt_tokens=sum(len(request.prompt) for request in requests[:: call.choices]),
            max_tokens=rooms,
            batch=call.in_batch,
            user=call.end_user,
            reply_id=call.reply_id,
        )
        meter = await admit(caller, admission)
        try:
            allowed = [replace(each, allowance=tokens) for each, tokens in zip(requests, meter.allowances, strict=True)]
            job = get_runtime().loop.submit(target.base.engine, allowed)
        except EngineStoppedError:
            await meter.settle("error", prompt_tokens=0, code="engine_stopped")
            raise engine_stopped() from None
        meter.attach(job)
        stopwatch.admitted(target.base.name)
        running = Run(job, meter, ticket, stopwatch, requests, call.choices, kept_token_bytes)
        try:
            yield running
        finally:
            if not running.is_settled:
                _endings.add(ending := asyncio.create_task(running.end()))
                ending.add_done_callback(_endings.discard)
                await asyncio.shield(ending)


async def wait_until_settled(seconds: float) -> None:
    """For shutting down, once the engine has stopped."""
    await asyncio.sleep(0.05)  # the streams that it cut are only now beginning to end
    if _endings:
        await asyncio.wait(set(_endings), timeout=seconds)


@contextmanager
def as_api_errors(prompt_field: str = "prompt") -> Iterator[None]:
    """Turns the engine's refusals into the API's."""
    try:
        yield
    except RequestError as error:
        # The engine calls a prompt by its own names for it, and Responses and Messages build on chat's.
        param = prompt_field if error.param in ("prompt", "input", "messages") else error.param
        if isinstance(error, ContextLengthError):
            raise ApiError(400, f"{error}{_SHORTEN}", param=param, code="context_length_exceeded") from None
        raise ApiError(400, str(error), param=param) from None


def _prepare(caller: Caller, request_id: str, call: Call, target: Target) -> tuple[list[Request], tuple[int, ...]]:
    """The engine's requests, and the most tokens that each will generate. A prompt's choices share its tuple."""
    prompts, requests, rooms = call.prepare(), [], []
    for number, prompt in enumerate(prompts):
        request = replace(
            _with_default_limit(prompt, target),
            id=f"{request_id}-{number}-0",
            adapter=target.adapter.for_engine(target.base) if target.adapter else None,
            tenant=caller.project_id or "",
            weight=caller.weight,
            priority=call.body.priority,
            cache_salt=call.body.cache_salt,
            background=call.in_batch,
        )
        with naming_prompt(call.prompt_field, number, len(prompts)):
            rooms += [target.base.engine.room_for(request)] * call.choices
        requests.append(request)
        requests += [replace(request, id=f"{request_id}-{number}-{n}", choice=n) for n in range(1, call.choices)]
    call.prepared(requests[:: call.choices])
    if get_runtime().options.log_requests:
        _log(caller, request_id, target, requests)
    return requests, tuple(rooms)


def _with_default_limit(request: Request, target: Target) -> Request:
    """A model's default `max_tokens` is only a ceiling: the caller did not ask for it, so it never causes a refusal."""
    params = request.params
    if request.embed or params.max_tokens is not None or not (limit := target.sampling_defaults.get("max_tokens")):
        return request
    room = target.base.engine.max_model_len - target.virtual_tokens - len(request.prompt)
    return replace(request, params=replace(params, max_tokens=max(min(int(limit), room), params.min_tokens, 1)))


def _reserve_memory(ticket: Ticket, call: Call, requests: list[Request], rooms: tuple[int, ...]) -> int:
    """Reserves what is certain, and returns the bytes that each generated token will add."""
    at_once, per_token = footprint.of_requests(requests, rooms, call.choices, call.streams)
    if call.streams and isinstance(call, StreamingCall) and not call.keeps_stream:
        per_token = 0
    at_once += call.extra_bytes + call.images.held_bytes
    # A request with no max_tokens seldom fills the context, so it is not refused for what it might do.
    if requests[0].params.max_tokens is not None:
        remedy = _ASK_FOR_LESS + " A streamed reply is not kept in memory." * (not call.streams and any(rooms))
        ticket.require_possible(at_once + per_token * sum(rooms), remedy)
    ticket.add_sequences(len(requests))
    ticket.reserve(at_once, _ASK_FOR_LESS)
    ticket.end_loading()
    return per_token


def _log(caller: Caller, request_id: str, target: Target, requests: list[Request]) -> None:
    first = requests[0]
    defaults, start = asdict(SamplingParams()), target.base.engine.tokenizer.decode(first.prompt[:_LOGGED_TOKENS])
    logger.info(
        "Request %s: key=%s model=%r sequences=%d params=%.500r prompt_tokens=%d prompt=%.200r",
        *(request_id, caller.key_id, target.name, len(requests)),
        {name: value for name, default in defaults.items() if (value := getattr(first.params, name)) != default},
        *(len(first.prompt), start),
    )
