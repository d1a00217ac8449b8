"""What a parser makes of a reply: pieces of reasoning, content and tool calls."""

from contextlib import suppress
from typing import NamedTuple

from tokenloft_engine.text.arguments import read_quoted
from tokenloft_engine.text.cursor import SPACE, Cursor, Reading
from tokenloft_engine.text.tools import CallRules

_UP_TO_THE_INPUT = rf'{SPACE}\{{{SPACE}"[^"]{{0,200}}"{SPACE}:{SPACE}(?=")'


class CallDelta(NamedTuple):
    number: int  # of the call within the reply
    name: str | None  # only in a call's first delta
    arguments: str  # JSON, or a custom tool's input


class ReplyPiece(NamedTuple):
    reasoning: str
    content: str
    calls: list[CallDelta]


class PieceWriter:
    """Collects what a parser finds. Unless parallel calls are allowed, those after the first are dropped."""

    def __init__(self, rules: CallRules) -> None:
        self.tools, self._parallel = rules.tools, rules.parallel
        self.calls = self.whole_calls = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[int, str | None, list[str]]] = []
        self._dropping = False
        self._custom: tuple[Cursor, Reading[None]] | None = None

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def content(self, text: str) -> None:
        self._content.append(text)

    def begin_call(self, name: str) -> None:
        self._dropping, self._custom = bool(self.calls) and not self._parallel, None
        if not self._dropping:
            self._calls.append((self.calls, name, []))
            self.calls += 1
        if name in self.tools and self.tools[name].custom:
            cursor = Cursor()
            self._custom = cursor, self._read_custom_input(cursor)

    def arguments(self, text: str, last: bool = False) -> None:
        if not self._custom:
            self._add(text)
            return
        cursor, reading = self._custom
        cursor.feed(text, last)
        with suppress(StopIteration):
            next(reading)

    def end_call(self, whole: bool) -> None:
        if whole:
            self.arguments("", last=True)
            self.whole_calls += not self._dropping

    def whole_call(self, name: str, arguments: str) -> None:
        self.begin_call(name)
        self.arguments(arguments)
        self.end_call(True)

    def take(self) -> ReplyPiece:
        """All that was found since the last time."""
        calls = [CallDelta(number, name, "".join(parts)) for number, name, parts in self._calls]
        piece = ReplyPiece("".join(self._reasoning), "".join(self._content), calls)
        self._reasoning, self._content, self._calls = [], [], []
        return piece

    def _add(self, text: str) -> None:
        if text and not self._dropping:
            if not self._calls:
                self._calls.append((self.calls - 1, None, []))
            self._calls[-1][2].append(text)

    def _read_custom_input(self, cursor: Cursor) -> Reading[None]:
        """The input is the text of the first argument. Arguments of any other shape are passed on as they are."""
        if (yield from cursor.match(_UP_TO_THE_INPUT)):
            yield from read_quoted(cursor, self._add)
        else:
            yield from cursor.through((), self._add)
