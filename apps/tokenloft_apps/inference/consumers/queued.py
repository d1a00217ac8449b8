"""The base of the routes that work for a project: what can be refused from the key is refused before the body."""

from contextlib import suppress
from typing import TypeVar

from tokenloft_apps.inference.consumers.base import ApiConsumer
from tokenloft_apps.inference.queues import Ticket, get_queues
from tokenloft_apps.inference.wire.parsing import parse
from tokenloft_apps.registry.relay import HeldElsewhere
from tokenloft_apps.tenants.caller import Caller

Body = TypeVar("Body")

_BODY_COPIES = 2  # its pieces and their join; later the body and the prompt that a template makes of it


class QueuedConsumer(ApiConsumer):
    """Holds a ticket in the project's queue from before the body is read until the reply is sent."""

    ticket: Ticket

    async def answer(self, caller: Caller) -> None:
        raise NotImplementedError

    async def respond(self) -> None:
        caller = await self.caller(scope=None)
        caller.require_scope("inference")
        with get_queues().enter(caller.project_id or "") as self.ticket:
            self._body = await self._read_within_limits()
            try:
                await self.answer(caller)
            except HeldElsewhere as elsewhere:
                with suppress(ConnectionError):  # the server cuts the connection of a reply that is left unfinished
                    await elsewhere.relay(self.scope, self._body, self.base_send)

    async def parsed_body(self, body_type: type[Body]) -> Body:
        return await parse(self._body, body_type, self.ticket)

    async def _read_within_limits(self) -> bytes:
        headers = dict(self.scope["headers"])
        if b"content-length" not in headers:
            return await self.read_body(lambda size: self.ticket.reserve(size * _BODY_COPIES))
        self.ticket.reserve(int(headers[b"content-length"]) * _BODY_COPIES)
        return await self.read_body()
