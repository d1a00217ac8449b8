"""The base of the inference routes: Channels consumers that cost no thread and notice a hang-up at once."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from channels.consumer import AsyncConsumer
from channels.exceptions import StopConsumer
from django.db import InterfaceError, OperationalError

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.wire.lines import encode_line
from tokenloft_apps.tenants.authentication import authenticate
from tokenloft_apps.tenants.caller import Caller

logger = logging.getLogger(__name__)

_EVENT_STREAM = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class ApiConsumer(AsyncConsumer):  # type: ignore[misc]
    """`handle` runs as a task beside the connection's messages, and is cancelled when the client goes."""

    channel_layer_alias = None  # tokens never cross the channel layer, so a dead Redis cannot hold them up
    methods: ClassVar[tuple[str, ...]] = ("POST",)

    def __init__(self) -> None:
        self._body = bytearray()
        self._work: asyncio.Task[None] | None = None
        self._streaming = False
        self.typed_events = False

    async def handle(self, body: bytes) -> None:
        raise NotImplementedError

    async def __call__(self, *args: Any) -> None:
        try:
            await super().__call__(*args)
        finally:
            if self._work:
                self._work.cancel()
                await asyncio.wait([self._work])

    async def dispatch(self, message: Mapping[str, Any]) -> None:
        # Channels' own first closes database connections on a shared thread, where any slow call delays every request.
        if message["type"] == "http.disconnect":
            raise StopConsumer
        self._body += message.get("body", b"")
        if not message.get("more_body"):
            self._work = asyncio.create_task(self._answer())

    async def caller(self, scope: str | None = "inference") -> Caller:
        return await authenticate(self.scope["headers"], scope)

    async def send_json(self, content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        body = msgspec.json.encode(content)
        await self._start(
            status, {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})}
        )
        await self.send({"type": "http.response.body", "body": b"" if self.scope["method"] == "HEAD" else body})

    async def send_events(
        self, events: list[Any], headers: Mapping[str, str] | None = None, last: bool = False
    ) -> None:
        """One write for all of them. The first call sends the headers, so until then an error can be a status."""
        if not self._streaming:
            self._streaming = True
            await self._start(200, {**_EVENT_STREAM, **(headers or {})})
        body = b"".join(map(self._frame, events)) + b"data: [DONE]\n\n" * (last and not self.typed_events)
        if body or last:
            await self.send({"type": "http.response.body", "body": body, "more_body": not last})

    def failure_events(self, error: ApiError) -> list[Any]:
        return [error.body()]

    def _frame(self, event: Any) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if self.typed_events else b""
        return b"%bdata: %b\n\n" % (name, encode_line(event))

    async def _answer(self) -> None:
        try:
            if self.scope["method"] not in self.methods:
                raise ApiError(405, f"This route takes {self.methods[0]}.", headers={"allow": ", ".join(self.methods)})
            body, self._body = bytes(self._body), bytearray()
            await self.handle(body)
        except ApiError as error:
            await self._fail(error)
        except (OperationalError, InterfaceError):
            await self._fail(database.unavailable())
        except Exception:
            logger.exception("Request %s failed", self.scope["request_id"])
            await self._fail(ApiError(500, f"The server failed. Its log has more on {self.scope['request_id']}."))

    async def _fail(self, error: ApiError) -> None:
        if self._streaming:
            await self.send_events(self.failure_events(error), last=True)
        else:
            await self.send_json(error.body(), error.status, error.headers)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": encoded})


class GetConsumer(ApiConsumer):
    methods: ClassVar[tuple[str, ...]] = ("GET", "HEAD")
