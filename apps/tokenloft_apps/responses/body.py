"""The body of POST /v1/responses, and the chat request that it amounts to."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls import chat
from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.inference.wire.generation import GenerationBody, JsonSchemaFormat, ResponseFormat
from tokenloft_apps.inference.wire.messages import Message
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.tools import AllowedTools, Function, NamedChoice, Tool
from tokenloft_apps.inference.wire.tools import ToolChoice as ChatToolChoice
from tokenloft_apps.responses.items import Item

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ResponseTool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self, param: str) -> Tool:
        if self.type != "function":
            message = f"The tool type {self.type[:40]!r} is not supported: this server has only function tools."
            raise ApiError(400, message, param=param, code="unsupported_value")
        if not self.name:
            raise invalid(param, "a function needs a name, beside its type and not under 'function' as in chat.")
        return Tool(Function(self.name, self.description, self.parameters))


class ToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponseTool] | None = None

    def for_chat(self) -> ChatToolChoice:
        if self.type != "allowed_tools":
            named = ResponseTool(self.type, self.name).for_chat("tool_choice")
            return ChatToolChoice(function=NamedChoice(named.function.name))
        if self.mode is None or self.tools is None:
            raise invalid("tool_choice", "allowed_tools needs mode and tools.")
        tools = [tool.for_chat("tool_choice") for tool in self.tools]
        return ChatToolChoice(allowed_tools=AllowedTools(self.mode, tools))


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Any = None
    strict: bool | None = None


class Text(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponseBody(GenerationBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=16_384)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None

    tools: Annotated[list[ResponseTool], Meta(max_length=256)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    chat_template_kwargs: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0

    store: bool = True
    metadata: Metadata = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    messages: Any = None
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def refuse_unsupported(self) -> None:
        self.refuse("messages", instead=" Send them as input.")
        self.refuse("background", instead=" Use a batch.")
        self.refuse("conversation", instead=" Use previous_response_id.")
        self.refuse("context_management", instead=' Use truncation "auto".')
        self.refuse("response_format", instead=" Use text.format.")
        self.refuse("prompt", "moderation", "echo")
        if self.n > 1:
            self.refuse("n", instead=" A response has one answer.")

    def for_chat(self, messages: list[Message]) -> chat.ChatBody:
        fields = {name: getattr(self, name) for name in GenerationBody.__struct_fields__}
        if self.max_output_tokens:
            fields["max_completion_tokens"] = self.max_output_tokens
        if form := self.text.format:
            if form.type == "json_schema" and form.schema is None:
                raise invalid("text", "format.schema is required, beside the format's type.")
            fields["response_format"] = ResponseFormat(form.type, JsonSchemaFormat(form.schema))
        return chat.ChatBody(
            **fields,
            messages=messages,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            tools=[tool.for_chat("tools") for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def echoed(self) -> Json:
        """The settings that a response repeats."""
        names = (
            *("instructions", "previous_response_id", "truncation", "max_output_tokens", "top_logprobs", "reasoning"),
            *("tools", "tool_choice", "parallel_tool_calls", "text"),
            *("metadata", "user", "safety_identifier", "prompt_cache_key"),
        )
        settings: Json = msgspec.to_builtins({name: getattr(self, name) for name in names})
        form = settings["text"]["format"] = settings["text"]["format"] or {"type": "text"}
        if form["type"] == "json_schema":
            form.setdefault("name", "response")
        return settings
