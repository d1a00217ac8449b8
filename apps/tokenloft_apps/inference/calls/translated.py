"""The base of the APIs that are translated into chat requests: Responses and Messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls.base import Json, StreamingCall
from tokenloft_apps.inference.calls.chat import ChatBody, ChatCall
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.messages import ContentPart
from tokenloft_apps.inference.wire.prompts import refuse_fields
from tokenloft_engine import Delta, RequestError


class TranslatedCall(StreamingCall):
    """An inner chat call makes the prompt and reads the reply, so all three APIs give the same text."""

    typed_events = True
    own_names: ClassVar[dict[str, str]]  # this API's names for the fields of chat, for errors
    chat: ChatCall  # set by `prepare`

    def __init__(self, body: GenerationBody, request_id: str) -> None:
        super().__init__(body, request_id)
        refuse_fields(body, "echo", "return_token_ids", instead=" Use chat completions.")
        if body.prompt_logprobs is not None:
            message = "prompt_logprobs is not supported. Use chat completions."
            raise ApiError(400, message, param="prompt_logprobs", code="unsupported_parameter")
        if body.n > 1:
            refuse_fields(body, "n", instead=" A request gets one answer.")

    def reasoning_tokens(self, outputs: Sequence[Delta]) -> int:
        return self.chat.reasoning_tokens(outputs)

    def chat_for(self, body: ChatBody) -> ChatCall:
        chat = ChatCall(body, self.request_id)
        chat.target, chat.images = self.target, self.images
        return chat

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        """A refusal by the chat call names the field that the client sent."""
        try:
            yield
        except (RequestError, ApiError) as error:
            if not (own_name := self.own_names.get(error.param or "")):
                raise
            message = str(error).replace(error.param or "", own_name, 1)
            if isinstance(error, ApiError):
                raise ApiError(error.status, message, param=own_name, code=error.code, headers=error.headers) from None
            raise type(error)(message, own_name) from None


def generation_fields(body: GenerationBody) -> Json:
    """The sampling options and the other extra fields, which mean the same as in chat."""
    return {name: getattr(body, name) for name in GenerationBody.__struct_fields__}


def chat_content(parts: Sequence[ContentPart]) -> str | list[ContentPart]:
    return list(parts) if any(part.image_url for part in parts) else "\n".join(part.text or "" for part in parts)
