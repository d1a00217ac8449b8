"""POST /v1/messages: translated into a chat request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls.base import Json, Usage
from tokenloft_apps.inference.calls.translated import TranslatedCall
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.messages import translation
from tokenloft_apps.messages.body import MessageBody
from tokenloft_apps.messages.output import Content
from tokenloft_engine import ContextLengthError, Delta, Request, merge


class MessageCall(TranslatedCall):
    body: MessageBody
    body_type, prompt_field = MessageBody, "messages"
    own_names: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    def __init__(self, body: MessageBody, request_id: str) -> None:
        super().__init__(body, request_id)
        body.refuse_unsupported()
        self._deltas: list[Delta] = []

    @property
    def reply_id(self) -> str:
        return f"msg_{self.request_id.removeprefix('req_')}"

    def prepare(self) -> list[Request]:
        if (ceiling := self.body.token_limit) is None:
            raise invalid("max_tokens", "it is required.")
        context = self.target.base.engine.max_model_len - self.target.virtual_tokens
        try:
            with self.naming_own_fields():
                self.chat = self.chat_for(translation.for_chat(self.body))
                [request] = self.chat.prepare()
        except ContextLengthError:
            raise _too_long(f"over {context}", context) from None
        self._prompt_tokens, self._room = len(request.prompt), context - len(request.prompt)
        if self._room < 1:
            raise _too_long(str(self._prompt_tokens), context)
        self.extra_bytes = self.chat.extra_bytes
        shows_thinking = not (self.body.thinking and self.body.thinking.display == "omitted")
        self._content = Content(self.chat.parsers[0], self.chat.new_call_id, shows_thinking)
        return [replace(request, params=replace(request.params, max_tokens=min(ceiling, self._room)))]

    def token_count(self) -> Json:
        with self.naming_own_fields():
            return {"input_tokens": self.chat_for(translation.for_chat(self.body)).count_tokens()}

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        [whole] = outputs
        self._content.read(whole)
        return self._message(self._final_usage(whole, usage)) | {"content": self._content.blocks} | self._ending(whole)

    def events(self, index: int, delta: Delta) -> list[Json]:
        opening = []
        if not self._deltas:
            usage = Usage(self._prompt_tokens, delta.cached_tokens or 0, 0)
            opening.append({"type": "message_start", "message": self._message(_usage(usage))})
        self._deltas.append(delta)
        return [*opening, *self._content.read(delta)]

    def closing_events(self, usage: Usage) -> list[Json]:
        whole = merge(self._deltas)
        ending = {"type": "message_delta", "delta": self._ending(whole), "usage": self._final_usage(whole, usage)}
        return [ending, {"type": "message_stop"}]

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _message(self, usage: Json) -> Json:
        return {
            "id": self.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self.target.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self, whole: Delta) -> Json:
        reason = self.chat.parsers[0].finish_reason(whole.finish_reason)
        if reason != "tool_calls" and whole.finish_reason == "stop" and isinstance(whole.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": whole.stop_reason}
        is_context_full = len(whole.token_ids) >= self._room and self._room < (self.body.token_limit or 0)
        cut = "model_context_window_exceeded" if is_context_full else "max_tokens"
        return {
            "stop_reason": {"tool_calls": "tool_use", "stop": "end_turn"}.get(reason or "", cut),
            "stop_sequence": None,
        }

    def _final_usage(self, whole: Delta, usage: Usage) -> Json:
        return _usage(usage) | {"output_tokens_details": {"thinking_tokens": self.reasoning_tokens([whole])}}


def _usage(usage: Usage) -> Json:
    """Anthropic's input_tokens leaves out the cached ones. Writing to the cache costs nothing here."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _too_long(tokens: str, context: int) -> ApiError:
    """In Anthropic's words, by which Claude Code knows to shorten the conversation."""
    message = f"prompt is too long: {tokens} tokens > {context - 1} maximum"
    return ApiError(400, message, param="messages", code="context_length_exceeded")
