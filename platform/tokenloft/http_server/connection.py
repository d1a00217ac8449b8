"""One HTTP/1.1 connection, with back-pressure in both directions."""

import asyncio
import io
import json
from typing import Any

from daphne.http_protocol import HTTPFactory, WebRequest
from twisted.web.http import HTTPChannel

from tokenloft.messages import Message, error_messages, new_request_id
from tokenloft_apps.errors import ApiError

MAX_UNREAD_BYTES = 256 * 2**10
LINGER_SECONDS = 10


class StreamingRequest(WebRequest):
    """Starts the application when the headers are in, and feeds it the body as fast as it reads."""

    body_pending = False
    _unread_bytes = 0

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()  # stays empty, so Twisted finds no form to parse
        if length == 0:
            return
        self.body_pending = True
        if (self.getHeader(b"upgrade") or b"").lower() == b"websocket":
            self.requestHeaders.removeHeader(b"upgrade")  # a handshake has no body
        super().requestReceived(self.channel._command, self.channel._path, self.channel._version)

    def handleContentChunk(self, data: bytes) -> None:
        self.application_queue.put_nowait({"type": "http.request", "body": data, "more_body": True})
        self._unread_bytes += len(data)
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self.transport.pauseProducing()

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        if self.body_pending:
            self.body_pending = False
            self.application_queue.put_nowait({"type": "http.request", "body": b"", "more_body": False})
        else:
            super().requestReceived(command, path, version)
            if self.transport is None:  # a WebSocket has taken it, and the channel will never hear of its end
                self.channel.factory.channels.discard(self.channel)

    @property
    def is_over(self) -> bool:
        return bool(self.finished or self._disconnected)

    async def receive(self) -> Message:
        if self.is_over and self.application_queue.empty():
            return {"type": "http.disconnect"}
        if not (self.is_over or self._response_started):
            self.channel.ask_for_body()
        message: Message = await self.application_queue.get()
        was_full = self._unread_bytes > MAX_UNREAD_BYTES
        self._unread_bytes -= len(message.get("body", b""))
        if was_full and self._unread_bytes <= MAX_UNREAD_BYTES and not self.is_over:
            self.transport.resumeProducing()
        return message

    def handle_reply(self, message: Message) -> None:
        starts_reply = message.get("type") == "http.response.start" and not self.is_over
        if starts_reply and (self.body_pending or self.server.draining):
            self.channel.persistent = False
            self.setHeader(b"connection", b"close")
        super().handle_reply(message)

    def basic_error(self, status: int, status_text: bytes, body: str) -> None:
        if self.is_over:
            return
        if self.startedWriting:
            self.channel.loseConnection()  # with no last chunk, so the client cannot take the reply for whole
            return
        self._response_started = False
        for name, _ in list(self.responseHeaders.getAllRawHeaders()):
            self.responseHeaders.removeHeader(name)
        for message in error_messages(ApiError(status, body, headers={"x-request-id": new_request_id()})):
            self.handle_reply(message)


class Channel(HTTPChannel):
    requestFactory: Any = StreamingRequest
    transport: Any
    factory: "Factory"

    def __init__(self) -> None:
        super().__init__()
        self.writable = asyncio.Event()
        self.writable.set()
        self._client_awaits_continue = False
        self._linger: asyncio.TimerHandle | None = None

    def connectionMade(self) -> None:
        super().connectionMade()
        self.factory.channels.add(self)

    def connectionLost(self, reason: Any = None) -> None:
        self.factory.channels.discard(self)
        if self._linger:
            self._linger.cancel()
        super().connectionLost(reason)
        self.writable.set()

    def pauseProducing(self) -> None:
        super().pauseProducing()
        self.writable.clear()

    def resumeProducing(self) -> None:
        super().resumeProducing()
        self.writable.set()

    def allHeadersReceived(self) -> None:
        self._client_awaits_continue = False
        super().allHeadersReceived()

    def _send100Continue(self) -> None:
        self._client_awaits_continue = self.length != 0  # put off until the application wants the body

    def ask_for_body(self) -> None:
        if self._client_awaits_continue:
            self._client_awaits_continue = False
            super()._send100Continue()

    def requestDone(self, request: StreamingRequest) -> None:
        if not request.body_pending:
            super().requestDone(request)
            return
        # Closing on unread data resets the connection, which can cost the client the refusal it was just sent.
        self.requests.remove(request)
        self._networkProducer.unregisterProducer()
        self.transport.loseWriteConnection()
        self.transport.resumeProducing()
        self._linger = asyncio.get_running_loop().call_later(LINGER_SECONDS, self.transport.abortConnection)

    def rawDataReceived(self, data: bytes) -> None:
        if self._linger is None:
            super().rawDataReceived(data)

    def lineLengthExceeded(self, line: bytes) -> None:
        self._respondToBadRequestAndDisconnect()  # Twisted would hang up without a word

    def _respondToBadRequestAndDisconnect(self) -> None:
        body = json.dumps(ApiError(400, "The request is not valid HTTP, or its URL or headers are too long.").body())
        self.transport.write(
            "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Type: application/json\r\n"
            f"X-Request-Id: {new_request_id()}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        self.loseConnection()


class Factory(HTTPFactory):
    def __init__(self, server: Any) -> None:
        super().__init__(server)
        self.channels: set[Channel] = set()

    def buildProtocol(self, addr: Any) -> Channel:
        channel = Channel()
        channel.factory = self
        channel.timeOut = self.server.stall_seconds  # drops a stalled sender, and an idle connection
        return channel

    def log(self, request: StreamingRequest) -> None:
        """Twisted would format an access line for each request, only to throw it away."""
