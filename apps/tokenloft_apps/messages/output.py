"""A message's content blocks and the events that describe them, built in one pass."""

from collections.abc import Callable

import msgspec

from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.messages import signatures
from tokenloft_engine import Delta
from tokenloft_engine.text.pieces import ReplyPiece
from tokenloft_engine.text.reply import ReplyParser

# For each kind of block, the type of its deltas and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class Content:
    """The blocks do not depend on how the reply was cut into deltas, because it is read character by character."""

    def __init__(self, parser: ReplyParser, new_call_id: Callable[[], str], shows_thinking: bool) -> None:
        self.blocks: list[Json] = []
        self._parser, self._new_call_id, self._shows_thinking = parser, new_call_id, shows_thinking
        self._events: list[Json] = []
        # Of the last block, while it is open:
        self._kind: str | None = None
        self._texts: list[str] = []
        self._texts_sent = 0

    def read(self, delta: Delta) -> list[Json]:
        """Returns the events."""
        for character in delta.text:
            self._add(self._parser.feed(character, None))
        if delta.finish_reason:
            self._add(self._parser.feed("", delta.finish_reason))
            if not self.blocks:  # most programs read the first block without looking whether there is one
                self._open("text", text="")
            self._close(is_cut=self._parser.finish_reason(delta.finish_reason) == "length")
        else:
            self._send_delta()
        events, self._events = self._events, []
        return events

    def _add(self, piece: ReplyPiece) -> None:
        if piece.reasoning:
            if self._kind != "thinking":
                self._open("thinking", thinking="", signature="")
            self._texts.append(piece.reasoning)
        if piece.content:
            if self._kind != "text":
                self._open("text", text="")
            self._texts.append(piece.content)
        for call in piece.calls:
            if call.name is not None:
                self._open("tool_use", id=self._new_call_id(), name=call.name, input={})
            self._texts.append(call.arguments)

    def _open(self, kind: str, **fields: object) -> None:
        self._close(is_cut=False)
        self._kind, self._texts, self._texts_sent = kind, [], 0
        self.blocks.append({"type": kind, **fields})
        self._emit("content_block_start", content_block={**self.blocks[-1]})

    def _close(self, is_cut: bool) -> None:
        if self._kind is None:
            return
        self._send_delta()
        block, text = self.blocks[-1], "".join(self._texts)
        if self._kind == "text":
            block["text"] = text
        elif self._kind == "thinking":
            block["thinking"], hidden = (text, "") if self._shows_thinking else ("", text)
            block["signature"] = signatures.sign(hidden)
            self._emit("content_block_delta", delta={"type": "signature_delta", "signature": block["signature"]})
        else:
            block["input"] = _as_input(text, is_cut)
        self._emit("content_block_stop")
        self._kind = None

    def _send_delta(self) -> None:
        if self._kind is None or (self._kind == "thinking" and not self._shows_thinking):
            return
        if text := "".join(self._texts[self._texts_sent :]):
            delta_type, field = _DELTAS[self._kind]
            self._emit("content_block_delta", delta={"type": delta_type, field: text})
        self._texts_sent = len(self._texts)

    def _emit(self, event_type: str, **fields: object) -> None:
        self._events.append({"type": event_type, "index": len(self.blocks) - 1, **fields})


def _as_input(arguments: str, is_cut: bool) -> Json:
    """The input must be an object. Malformed arguments are wrapped, so that the client's error can show them."""
    try:
        return msgspec.json.decode(arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {} if is_cut else {"INVALID_JSON": arguments}
