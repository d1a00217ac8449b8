"""The consumer of every route whose request runs in an engine."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.inference.calls.base import Call, StreamingCall
from tokenloft_apps.inference.consumers.events import EventStream
from tokenloft_apps.inference.consumers.queued import QueuedConsumer
from tokenloft_apps.inference.running import Run
from tokenloft_apps.registry.relay import HeldElsewhere
from tokenloft_apps.tenants.caller import Caller

logger = logging.getLogger(__name__)

Made = TypeVar("Made")

_SMALL_BODY_BYTES = 2**11
_LIGHT_ITEMS = 512  # tokens and logprobs


class CallConsumer(QueuedConsumer):
    def __init__(self, call_type: type[Call]) -> None:
        super().__init__()
        self._call_type, self.kind = call_type, call_type.kind
        self._stream: EventStream | None = None

    async def answer(self, caller: Caller) -> None:
        request_id = self.scope["request_id"]
        call = self.call = self._call_type(await self.parsed_body(self._call_type.body_type), request_id)
        call.is_small = len(self._body) <= _SMALL_BODY_BYTES
        await self.look_up(call, caller)
        if isinstance(call, StreamingCall) and call.streams:
            await self._answer_in_events(caller, call)
        else:
            async with pipeline.run(caller, request_id, call, self.ticket) as self.run:
                await self._send_whole(call, self.run)

    async def send_error(self, error: ApiError) -> None:
        if not (self._stream and self._stream.has_begun and isinstance(self.call, StreamingCall)):
            await super().send_error(error)
        elif self.run:
            await self._stream.finish(self.call.encode(self.call.failure_events(error)))
        else:  # refused after a long wait, as for a model to load
            await self._stream.finish(self.call.encode([{"type": "error"} | error.body_for(self.scope["path"])]))

    async def _send_whole(self, call: Call, run: Run) -> None:
        outputs = await run.outputs()
        is_light = _is_light(call, run, len(outputs) + run.usage.completion_tokens)
        reply = await self._made(partial(call.reply, outputs, run.usage), is_light)
        del outputs
        await self._store(call)
        await self.send_encoded(await self._made(lambda: msgspec.json.encode(reply), is_light), headers=run.headers)

    async def _answer_in_events(self, caller: Caller, call: StreamingCall) -> None:
        stream = self._stream = EventStream(self.base_send, call.typed_events)
        try:
            async with pipeline.run(caller, call.request_id, call, self.ticket) as self.run:
                stream.headers = self.run.headers
                await self._send_events(call, self.run, stream)
        except HeldElsewhere:
            if stream.has_begun:  # the other replica's status and headers could no longer be sent
                raise ApiError(
                    503, "The model has moved to another replica. Try again.", code="model_loading"
                ) from None
            raise
        finally:
            await stream.close()

    async def _send_events(self, call: StreamingCall, run: Run, stream: EventStream) -> None:
        """One write for all the events that are ready. The last ones wait for the closing events."""

        encoded, is_light = b"", True
        async for deltas in run:
            if _is_light(call, run, len(deltas)):
                encoded = call.encode_deltas(deltas, lambda: run.usage)
            else:
                encoded, is_light = await self.ticket.off_the_loop(call.encode_deltas, deltas, lambda: run.usage), False
            if not run.is_settled:
                await stream.write(encoded)
                encoded = b""
        if call.stores and encoded:  # storing takes a trip to the database, which these need not wait for
            await stream.write(encoded)
            encoded = b""
        closing = call.closing_events(run.usage)
        await self._store(call)
        is_light &= not (call.keeps_stream and run.params.logprobs is not None)
        await stream.finish(encoded + await self._made(lambda: call.encode(closing), is_light))

    async def _made(self, make: Callable[[], Made], is_light: bool) -> Made:
        return make() if is_light else await self.ticket.off_the_loop(make)

    async def _store(self, call: Call) -> None:
        try:
            if call.stores:
                await database.write(call.store)
        except (Error, ApiError) as error:
            logger.error("The reply to %s was not stored: %s", call.request_id, error)
            call.store_failed()


def _is_light(call: Call, run: Run, tokens: int) -> bool:
    """Whether encoding a part of a reply with so many tokens takes less time than a trip to a thread does."""
    logprobs = sum(count + 1 for count in (run.params.logprobs, run.params.prompt_logprobs) if count is not None)
    return (tokens + run.repeated_tokens) * (1 + logprobs) + call.extra_bytes // 64 <= _LIGHT_ITEMS
