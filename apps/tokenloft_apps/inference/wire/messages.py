"""Chat messages and tools, and the prompt that they make."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import msgspec

from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.registry.runtime import get_runtime

if TYPE_CHECKING:
    from tokenloft_engine import Engine

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class Message(msgspec.Struct):
    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.type not in ("text", "refusal"):
                raise invalid("messages", f"only text is supported, not a part of type {part.type[:40]!r}.")
        return "\n".join(part.text or part.refusal or "" for part in self.content)

    def for_template(self) -> dict[str, Any]:
        if self.role not in (*_ROLES, get_runtime().options.response_role):
            raise invalid("messages", f"the role {self.role[:40]!r} is none of {', '.join(_ROLES)}.")
        calls = [
            {
                "id": call.id or "",
                "type": "function",
                "function": {"name": call.function.name, "arguments": _as_object(call.function.arguments)},
            }
            for call in self.tool_calls or ()
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.text} | {key: value for key, value in optional.items() if value}


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] | None = None


Messages = Annotated[list[Message], msgspec.Meta(min_length=1, max_length=16_384)]
Tools = Annotated[list[Tool], msgspec.Meta(max_length=256)]


class Conversation(Protocol):
    """The fields from which a chat prompt is made."""

    tools: Tools
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template: Any
    chat_template_kwargs: dict[str, Any]


def starts_a_new_turn(conversation: Conversation) -> bool:
    if conversation.continue_final_message and conversation.add_generation_prompt:
        raise invalid("continue_final_message", "it cannot be true together with add_generation_prompt.")
    return conversation.add_generation_prompt is not False and not conversation.continue_final_message


def render(engine: "Engine", messages: Sequence[Message], conversation: Conversation) -> str:
    if conversation.chat_template:
        raise invalid("chat_template", "a request cannot bring a template. The operator sets it with --chat-template.")
    names = [tool.function.name for tool in conversation.tools]
    for name in names:
        if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
            raise invalid(
                "tools", f"the name {name[:140]!r} must be unique, and 1 to 128 letters, digits or _.:/- signs."
            )
    return engine.chat_template.render(
        [message.for_template() for message in messages],
        [{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in conversation.tools],
        add_generation_prompt=starts_a_new_turn(conversation),
        continue_final_message=conversation.continue_final_message,
        variables=conversation.chat_template_kwargs,
    )


def encode_rendered(engine: "Engine", prompt: str, add_special_tokens: bool | None) -> list[int]:
    """Templates write their own special tokens, so a BOS that both would add stands once."""
    ids = engine.tokenizer.encode(prompt, bool(add_special_tokens))
    return ids[1:] if ids[:2] == [engine.tokenizer.pretrained.bos_token_id] * 2 and add_special_tokens else ids


def _as_object(arguments: str | dict[str, Any] | None) -> Any:
    """Templates expect an object. A call that was cut short comes back as it was sent."""
    try:
        return msgspec.json.decode(arguments) if arguments and isinstance(arguments, str) else arguments or {}
    except (msgspec.DecodeError, RecursionError):
        return arguments
