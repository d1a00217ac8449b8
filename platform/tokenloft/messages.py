"""ASGI's types, and the messages that both the server and the middleware build."""

import json
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from tokenloft_apps.errors import ApiError

Scope = dict[str, Any]
Message = dict[str, Any]
Header = tuple[bytes, bytes]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]


def new_request_id() -> str:
    return f"req_{secrets.token_hex(16)}"


def header_value(scope: Scope, name: bytes) -> bytes | None:
    headers: Iterable[Header] = scope["headers"]
    for key, value in headers:
        if key == name:
            return value
    return None


def error_messages(error: ApiError, path: str = "") -> tuple[Message, Message]:
    body = json.dumps(error.body_for(path)).encode()
    headers = {"content-type": "application/json", "content-length": str(len(body)), **error.headers}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    start = {"type": "http.response.start", "status": error.status, "headers": encoded}
    return start, {"type": "http.response.body", "body": body}


async def send_error(send: Send, error: ApiError, path: str = "") -> None:
    for message in error_messages(error, path):
        await send(message)


def adding_headers(send: Send, headers: Iterable[Header]) -> Send:
    def send_with_headers(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *headers]}
        return send(message)

    return send_with_headers
