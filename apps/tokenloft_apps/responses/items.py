"""Input items: as they are sent, as they are stored and listed, and as chat messages."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from django.conf import settings

from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.inference.wire.messages import FunctionCall, Message, ToolCall
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.responses.storage import item_id

ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class ItemContent(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(msgspec.Struct):
    """The fields of all kinds, loosely typed, so that a kind that is not supported is refused by its name."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[ItemContent] | None = None
    summary: list[ItemContent] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[ItemContent] | dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def as_stored(self, response_id: str, index: int) -> Json:
        """Or raises, with the item's place in the input."""
        try:
            fields = self._fields()
        except ValueError as problem:
            raise invalid("input", f"item {index} {problem}.") from None
        own_id = self.id or item_id(ID_PREFIXES[self.kind], response_id, f"i{index}")
        return {"id": own_id, "type": self.kind, "status": "completed", **fields}

    def _fields(self) -> Json:
        match self.kind:
            case "message":
                if self.role not in _ROLES:
                    raise ValueError(f"needs a role, one of {', '.join(_ROLES)}")
                texts = _texts(self._required("content"))
                parts = [*map(output_text, texts)] if self.role == "assistant" else _parts("input_text", texts)
                return {"role": self.role, "content": parts}
            case "reasoning":
                summary, content = _texts(self.summary or []), _texts(self.content or [])
                return {"summary": _parts("summary_text", summary), "content": _parts("reasoning_text", content)}
            case "function_call":
                sent = self._required("arguments")
                arguments = sent if isinstance(sent, str) else msgspec.json.encode(sent).decode()
                return {"call_id": self._required("call_id"), "name": self._required("name"), "arguments": arguments}
            case "function_call_output":
                if isinstance(output := self._required("output"), dict):
                    raise ValueError("has an object as its output. Send it as a string of JSON")
                return {"call_id": self._required("call_id"), "output": "\n".join(_texts(output))}
        raise ValueError(f"has the type {self.kind[:40]!r}. The supported ones are {', '.join(ID_PREFIXES)}")

    def _required(self, field: str) -> Any:
        if (value := getattr(self, field)) is None:
            raise ValueError(f"is a {self.kind} with no {field}")
        return value


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def bounded(items: Iterable[Json]) -> list[Json]:
    """References and earlier turns cannot make a conversation larger than one that could be sent."""
    kept, size = [], 0
    for item in items:
        if (size := size + len(msgspec.json.encode(item))) > settings.MAX_INFERENCE_BYTES:
            raise invalid("input", f"the whole conversation has more than {settings.MAX_INFERENCE_BYTES:,} bytes.")
        kept.append(item)
    return kept


def require_calls_for_outputs(items: Sequence[Json]) -> None:
    calls = set()
    for item in items:
        if item["type"] == "function_call":
            calls.add(item["call_id"])
        elif item["type"] == "function_call_output" and item["call_id"] not in calls:
            problem = f"no function_call with the call_id {item['call_id'][:80]!r} comes before its output."
            raise invalid("input", f"{problem} Send the call too, or previous_response_id.")


def as_messages(instructions: str | None, items: Sequence[Json]) -> list[Message]:
    """The items of one reply make one assistant turn again, and leading system texts one message."""
    messages = [Message("system", instructions)] if instructions else []
    for item in items:
        kind, last = item["type"], messages[-1] if messages else Message("")
        text = "\n".join(part["text"] for part in item.get("content", ()))
        if kind == "function_call_output":
            messages.append(Message("tool", item["output"], tool_call_id=item["call_id"]))
        elif kind == "reasoning":
            if text:  # a summary alone is another server's, whose reasoning this model cannot read
                messages.append(Message("assistant", reasoning_content=text))
        elif kind == "function_call":
            if last.role != "assistant":
                messages.append(last := Message("assistant"))
            last.tool_calls = last.tool_calls or []
            last.tool_calls.append(ToolCall(FunctionCall(item["name"], item["arguments"]), item["call_id"]))
        elif item["role"] == last.role == "assistant" and (last.content is None or last.tool_calls):
            last.content = last.text + text
        elif item["role"] in ("system", "developer") and last.role == "system" and len(messages) == 1:
            last.content = f"{last.text}\n\n{text}"
        else:
            messages.append(Message("system" if item["role"] == "developer" else item["role"], text))
    return messages


def _texts(content: str | list[ItemContent]) -> list[str]:
    if isinstance(content, str):
        return [content]
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise ValueError(f"has a part of type {part.type[:40]!r}, and only text is supported")
    return [part.text or part.refusal or "" for part in content]


def _parts(kind: str, texts: list[str]) -> list[Json]:
    return [{"type": kind, "text": text} for text in texts]
