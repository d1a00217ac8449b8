"""Limits on request bodies. The server calls the application at the headers, so a refusal costs no upload."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from django.conf import settings

from tokenloft.messages import Application, Message, Receive, Scope, Send, header_value, send_error
from tokenloft_apps.dashboard.sessions import logged_in_user
from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.authentication import identify
from tokenloft_apps.usage import refusals

_FORM_BYTES = 16 * 2**10  # of a multipart body, beside its file


async def _may_upload_adapters(scope: Scope) -> None:
    if not (caller := await identify(scope["headers"])).is_admin:
        caller.require_scope("adapters")


async def _may_upload_files(scope: Scope) -> None:
    """A key for adapters uploads fine-tuning files. The view checks the purpose."""
    caller = await identify(scope["headers"])
    caller.require_scope("adapters" if "adapters" in caller.scopes else "inference")


@dataclass(frozen=True)
class BodyLimits:
    application: Application
    is_inference: Callable[[Scope], bool]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.application(scope, receive, send)
        elif header_value(scope, b"transfer-encoding") and not header_value(scope, b"content-length"):
            await self._count_as_it_arrives(await self._admit(scope, None), scope, receive, send)
        else:
            if (length := int(header_value(scope, b"content-length") or 0)) > settings.MAX_BODY_BYTES:
                await self._admit(scope, length)
            await self.application(scope, receive, send)

    async def _admit(self, scope: Scope, length: int | None) -> int:
        """Return the route's limit, or refuse. Only the holder of a key or a login may send more than a small body."""
        limit, authorize = self._rule_for(scope)
        if length is not None and length > limit:
            raise await self._refusal(scope, limit)
        if authorize:
            await authorize(scope)
        return limit

    async def _refusal(self, scope: Scope, limit: int) -> ApiError:
        message = f"The body is larger than the {limit:,} bytes that this route takes."
        error = ApiError(413, message, code="body_too_large")
        if self.is_inference(scope):
            with suppress(ApiError):  # only a known key's refusals are recorded
                refusals.record(await identify(scope["headers"]), scope["request_id"], error, kind="")
        return error

    def _rule_for(self, scope: Scope) -> tuple[int, Callable[[Scope], Awaitable[object]] | None]:
        if scope["method"] == "POST":
            if scope["path"] == "/v1/adapters":
                return settings.MAX_ADAPTER_BYTES, _may_upload_adapters
            if scope["path"].startswith("/admin/adapters/adapter/"):
                return settings.MAX_ADAPTER_BYTES, logged_in_user
            if scope["path"] == "/admin/finetuning/job/add/":  # a training file and a validation file
                return 2 * settings.MAX_FILE_BYTES + _FORM_BYTES, logged_in_user
            if scope["path"] == "/v1/files":
                return settings.MAX_FILE_BYTES + _FORM_BYTES, _may_upload_files
            if scope["path"].startswith("/admin/playground/"):
                return settings.MAX_INFERENCE_BYTES, logged_in_user
            if self.is_inference(scope):
                return settings.MAX_INFERENCE_BYTES, lambda scope: identify(scope["headers"])
        return settings.MAX_BODY_BYTES, None

    async def _count_as_it_arrives(self, limit: int, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0
        replied = refused = False

        async def counting_receive() -> Message:
            nonlocal received, refused
            message = await receive()
            received += len(message.get("body", b""))
            if received <= limit:
                return message
            if not (replied or refused):
                refused = True
                await send_error(send, await self._refusal(scope, limit), scope["path"])
            return {"type": "http.disconnect"}  # the one ending that every application already handles

        async def send_unless_refused(message: Message) -> None:
            nonlocal replied
            if not refused:
                replied = True
                await send(message)

        await self.application(scope, counting_receive, send_unless_refused)
