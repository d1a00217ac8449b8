"""The routes that Channels serves."""

import asyncio
import logging
from typing import Any, ClassVar

from django.db import Error
from django.urls import URLPattern, re_path

from tokenloft_apps import __version__, database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline, targets
from tokenloft_apps.inference.calls.base import Call, StreamingCall
from tokenloft_apps.inference.calls.chat import ChatCall
from tokenloft_apps.inference.calls.completions import CompletionCall
from tokenloft_apps.inference.calls.embeddings import EmbeddingCall
from tokenloft_apps.inference.calls.tokens import DetokenizeBody, TokenizeBody
from tokenloft_apps.inference.consumers import ApiConsumer
from tokenloft_apps.inference.queues import place_in_queue
from tokenloft_apps.inference.runtime import runtime
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.inference.wire.parsing import parse

logger = logging.getLogger(__name__)


class Inference(ApiConsumer):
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


class Tokens(ApiConsumer):
    def __init__(self, body_type: type[TokenizeBody | DetokenizeBody]) -> None:
        super().__init__()
        self._body_type = body_type

    async def handle(self, body: bytes) -> None:
        caller = await self.caller()
        with place_in_queue(caller.project_id or "") as queue, pipeline.refusals():
            parsed: TokenizeBody | DetokenizeBody = await parse(body, self._body_type)
            target = await targets.resolve(caller, parsed.model)
            await self.send_json(await queue.off_the_loop(parsed.answer, target.base.engine))


class Reading(ApiConsumer):
    methods: ClassVar[tuple[str, ...]] = ("GET", "HEAD")


class Models(Reading):
    async def handle(self, body: bytes) -> None:
        caller = await self.caller(scope=None)
        if name := self.scope["url_route"]["kwargs"].get("name"):
            await self.send_json(_card(await targets.resolve(caller, name)))
        else:
            await self.send_json({"object": "list", "data": [_card(each) for each in await targets.visible_to(caller)]})


class Health(Reading):
    async def handle(self, body: bytes) -> None:
        runtime.require_ready()
        await self.send_json({"status": "ok"})


class Liveness(Reading):
    async def handle(self, body: bytes) -> None:
        if not runtime.alive:
            runtime.require_ready()
        await self.send_json({"status": "ok"})


class Version(Reading):
    async def handle(self, body: bytes) -> None:
        await self.send_json({"version": __version__})


def _card(target: Target) -> dict[str, Any]:
    created = target.adapter.created if target.adapter else target.base.created
    generates = target.base.engine.model.generates
    permission = {
        "object": "model_permission",
        "allow_sampling": generates,
        "allow_logprobs": generates,
        "allow_view": True,
    }
    return {
        "id": target.name,
        "object": "model",
        "created": created,
        "owned_by": (target.adapter and target.adapter.project_id) or "tokenloft",
        "root": target.name if target.adapter else target.base.source,
        "parent": target.base.name if target.adapter else None,
        "max_model_len": target.base.engine.max_model_len,
        "permission": [{"id": f"modelperm-{target.name}", "created": created, **permission}],
    }


routes: list[URLPattern] = [
    re_path(r"^v1/chat/completions\Z", Inference.as_asgi(call_type=ChatCall)),
    re_path(r"^v1/completions\Z", Inference.as_asgi(call_type=CompletionCall)),
    re_path(r"^v1/embeddings\Z", Inference.as_asgi(call_type=EmbeddingCall)),
    re_path(r"^(?:v1/)?tokenize\Z", Tokens.as_asgi(body_type=TokenizeBody)),
    re_path(r"^(?:v1/)?detokenize\Z", Tokens.as_asgi(body_type=DetokenizeBody)),
    re_path(r"^v1/models(?:/(?P<name>.+))?\Z", Models.as_asgi()),
    re_path(r"^health\Z", Health.as_asgi()),
    re_path(r"^health/live\Z", Liveness.as_asgi()),
    re_path(r"^version\Z", Version.as_asgi()),
]
