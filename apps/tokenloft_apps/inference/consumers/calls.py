"""The consumer of every route whose request runs in an engine."""

import asyncio
import logging
from typing import Any

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.inference.calls.base import Call, StreamingCall
from tokenloft_apps.inference.consumers.base import ApiConsumer
from tokenloft_apps.inference.wire.parsing import parse

logger = logging.getLogger(__name__)


class CallConsumer(ApiConsumer):
    def __init__(self, call_type: type[Call]) -> None:
        super().__init__()
        self._call_type = call_type

    async def handle(self, body: bytes) -> None:
        caller, request_id = await self.caller(), self.scope["request_id"]
        call = self._call = self._call_type(await parse(body, self._call_type.body_type), request_id)
        await call.look_up(caller)
        async with pipeline.run(caller, request_id, call) as run:
            if isinstance(call, StreamingCall) and call.body.stream:
                self.typed_events = call.typed_events
                async for deltas in run:
                    await self.send_events([event for pair in deltas for event in call.events(*pair)], run.headers)
                closing = call.closing_events(run.usage)
                await self._store()
                await self.send_events(closing, last=True)
            else:
                outputs = await run.outputs()
                reply = await asyncio.to_thread(call.reply, outputs, run.usage)
                await self._store()
                await self.send_json(reply, headers=run.headers)

    def failure_events(self, error: ApiError) -> list[Any]:
        assert isinstance(self._call, StreamingCall)
        return self._call.failure_events(error)

    async def _store(self) -> None:
        try:
            if self._call.stores:
                await database.write(self._call.store)
        except Error as error:
            logger.error("The reply to %s was not stored: %s", self._call.request_id, error)
            self._call.store_failed()
