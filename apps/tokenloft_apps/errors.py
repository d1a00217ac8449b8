"""The one error type that every route answers with, in OpenAI's shape or, on its routes, Anthropic's."""

import re
from collections.abc import Mapping
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_ANTHROPIC_PATH = re.compile(r"/+(?:v1/+)?messages(?:/|\Z)")


def is_anthropic_path(path: str) -> bool:
    return _ANTHROPIC_PATH.match(path) is not None


class ApiError(Exception):
    """A refusal or failure whose message is meant for the caller: it names the field and the cause."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        kind: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.kind = kind or _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.headers = dict(headers or {})

    def body(self) -> dict[str, dict[str, str | None]]:
        return {"error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def body_for(self, path: str) -> dict[str, Any]:
        """In the shape that the clients of this route read."""
        return self.anthropic_body() if is_anthropic_path(path) else self.body()


def storage_unavailable() -> ApiError:
    message = "The server's file storage is full or unavailable. Try again later."
    return ApiError(503, message, code="storage_unavailable", headers={"retry-after": "5"})
