"""Runs the application for each request, and sees that the client always gets an ending."""

import asyncio
import logging
from functools import partial
from typing import Any

import daphne.server  # installs Twisted's asyncio reactor, so it comes before all else from Twisted

from tokenloft.http_server.connection import StreamingRequest
from tokenloft.messages import Application, Message, Scope

logger = logging.getLogger(__name__)

WRITE_BYTES = 64 * 2**10


class Server(daphne.server.Server):
    def __init__(self, application: Application, stall_seconds: float) -> None:
        super().__init__(application, endpoints=["required"], signal_handlers=False, server_name="tokenloft")
        self.endpoints: list[str] = []  # Daphne would listen with its own request class
        self.stall_seconds = stall_seconds
        self.draining = False
        self.open_requests: set[asyncio.Task[None]] = set()

    def create_application(self, protocol: Any, scope: Scope) -> Any:
        if not isinstance(protocol, StreamingRequest):
            return super().create_application(protocol, scope)
        if protocol.body_pending:
            protocol.content.close()  # keeps Daphne from queueing it as the whole body
        task = asyncio.create_task(self._answer(protocol, {**scope, "asgi": {"version": "3.0"}}))
        self.connections[protocol]["application_instance"] = task
        self.open_requests.add(task)
        task.add_done_callback(self.open_requests.discard)
        return asyncio.Queue()

    async def _answer(self, request: StreamingRequest, scope: Scope) -> None:
        try:
            await self.application(scope, request.receive, partial(self._send, request))
        except Exception:
            logger.exception("%s %s failed", scope["method"], scope["path"])
        finally:
            request.basic_error(500, b"", "The server failed before it could answer.")  # unless the reply is whole

    async def _send(self, request: StreamingRequest, message: Message) -> None:
        # A large body goes in pieces, so that a slow reader's progress shows and only a stalled one is dropped.
        body = message.get("body", b"")
        last_piece = max(len(body) - 1, 0) // WRITE_BYTES * WRITE_BYTES
        for start in range(0, last_piece, WRITE_BYTES):
            await self._write(request, {**message, "body": body[start : start + WRITE_BYTES], "more_body": True})
        await self._write(request, {**message, "body": body[last_piece:]} if last_piece else message)

    async def _write(self, request: StreamingRequest, message: Message) -> None:
        if not request.is_over and not request.channel.writable.is_set():
            try:
                await asyncio.wait_for(request.channel.writable.wait(), self.stall_seconds)
            except TimeoutError:
                request.transport.abortConnection()
        if request.is_over or request.transport.disconnecting:
            await asyncio.sleep(0)  # an application that only sends must not keep the loop from telling it
        else:
            await self.handle_reply(request, message)

    def protocol_disconnected(self, protocol: Any) -> None:
        if protocol in self.connections:
            super().protocol_disconnected(protocol)

    def kill_all_applications(self) -> None:
        """Daphne's fails on a connection with no application. Only WebSockets are left by now."""
        for details in self.connections.values():
            if task := details.get("application_instance"):
                task.cancel()
