"""A response's output items and the events that describe them, built in one pass."""

from collections import deque
from collections.abc import Callable

import msgspec

from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.inference.wire.logprobs import LogprobWriter
from tokenloft_apps.responses.items import ID_PREFIXES, output_text
from tokenloft_apps.responses.storage import item_id
from tokenloft_engine import Delta, TokenLogprob
from tokenloft_engine.text.pieces import ReplyPiece
from tokenloft_engine.text.reply import ReplyParser

_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input", "tool_search_call": "arguments"}


class Output:
    """The items do not depend on how the reply was cut into deltas, because it is read character by character."""

    def __init__(
        self, response_id: str, parser: ReplyParser, logprobs: LogprobWriter, call_fields: Callable[[str], Json]
    ) -> None:
        """`call_fields` gives the type, id and names of the item for a call to the named tool."""
        self.items: list[Json] = []
        self.is_complete = False
        self._response_id, self._parser = response_id, parser
        self._logprob_writer, self._call_fields = logprobs, call_fields
        self._events: list[Json] = []
        self._position = 0  # characters read
        self._unplaced: deque[TokenLogprob] = deque()
        # Of the last item, while it is open:
        self._kind: str | None = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._texts_sent = self._logprobs_sent = 0

    def read(self, delta: Delta) -> list[Json]:
        """Returns the events, without sequence numbers."""
        self._unplaced += delta.logprobs
        for character in delta.text:
            self._position += 1
            self._add(self._parser.feed(character, None))
        if delta.finish_reason:
            self._add(self._parser.feed("", delta.finish_reason))
            if not self.items:
                self._open("message")
            self.is_complete = self._parser.finish_reason(delta.finish_reason) in ("stop", "tool_calls")
            self.close("completed" if self.is_complete else "incomplete")
        else:
            self._send_delta()
        return self.take_events()

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def close(self, status: str) -> None:
        if self._kind is None:
            return
        self._send_delta()
        item, text, done = self.items[-1], "".join(self._texts), f"{_TEXT_EVENTS.get(self._kind)}.done"
        item["status"] = status
        if self._kind == "function_call":
            item["arguments"] = text
            self._emit(done, name=item["name"], arguments=text)
        elif self._kind == "custom_tool_call":
            item["input"] = text
            self._emit(done, input=text)
        elif self._kind == "tool_search_call":  # it has no events of its own, and its arguments are an object
            item["arguments"] = _as_object(text)
        else:
            logprobs = self._described(self._logprobs)
            item["content"] = [self._part() | {"text": text, **logprobs}]
            self._emit(done, text=text, **logprobs)
            self._emit("response.content_part.done", part=item["content"][0])
        self._emit_item("response.output_item.done")
        self._kind = None

    def _add(self, piece: ReplyPiece) -> None:
        for kind, text in (("reasoning", piece.reasoning), ("message", piece.content)):
            if text:
                if kind != self._kind:
                    self._open(kind)
                    self._take_logprobs(before=self._position - len(text))  # drops those of tags and of other items
                self._texts.append(text)
                self._logprobs += self._take_logprobs(before=self._position)
        for call in piece.calls:
            if call.name is not None:
                fields = self._call_fields(call.name)
                kind = fields.pop("type")
                self._open(kind, **fields, **{_CALL_TEXTS[kind]: {} if kind == "tool_search_call" else ""})
            self._texts.append(call.arguments)

    def _open(self, kind: str, **fields: object) -> None:
        self.close("completed")
        self._kind, self._texts, self._logprobs, self._texts_sent, self._logprobs_sent = kind, [], [], 0, 0
        if kind not in _CALL_TEXTS:
            fields = {"role": "assistant", "content": []} if kind == "message" else {"summary": [], "content": []}
        own_id = item_id(ID_PREFIXES[kind], self._response_id, f"o{len(self.items)}")
        self.items.append({"id": own_id, "type": kind, "status": "in_progress", **fields})
        self._emit_item("response.output_item.added")
        if kind not in _CALL_TEXTS:
            self._emit("response.content_part.added", part=self._part())

    def _send_delta(self) -> None:
        if self._kind in _TEXT_EVENTS and (text := "".join(self._texts[self._texts_sent :])):
            logprobs = self._described(self._logprobs[self._logprobs_sent :])
            self._emit(f"{_TEXT_EVENTS[self._kind]}.delta", delta=text, **logprobs)
            self._texts_sent, self._logprobs_sent = len(self._texts), len(self._logprobs)

    def _take_logprobs(self, before: int) -> list[TokenLogprob]:
        taken = []
        while self._unplaced and self._unplaced[0].offset < before:
            taken.append(self._unplaced.popleft())
        return taken

    def _described(self, entries: list[TokenLogprob]) -> Json:
        return {"logprobs": list(map(self._logprob_writer.described, entries))} if self._kind == "message" else {}

    def _part(self) -> Json:
        return output_text("") if self._kind == "message" else {"type": "reasoning_text", "text": ""}

    def _emit(self, event_type: str, **fields: object) -> None:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        part = {} if self._kind in _CALL_TEXTS else {"content_index": 0}
        self._events.append({"type": event_type, **place, **part, **fields})

    def _emit_item(self, event_type: str) -> None:
        self._events.append({"type": event_type, "output_index": len(self.items) - 1, "item": {**self.items[-1]}})


def _as_object(arguments: str) -> object:
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):  # the call was cut short
        return arguments
