"""Separates tool calls from content in a reply that arrives in pieces. It reads character by character, so the cuts
between pieces cannot change the result."""

import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from tokenloft_engine.text.stops import Scanner
from tokenloft_engine.text.tool_formats import ToolFormat

_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_NAME_BEFORE_ARGUMENTS = re.compile(r"\s*([\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


class CallDelta(NamedTuple):
    number: int  # of the call within the reply
    name: str | None  # only in a call's first delta
    arguments: str


class _Nesting:
    """Follows JSON just far enough to know how deep it is."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 0, False, False

    def read(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        else:
            self._in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")


class ToolParser:
    """Markup that turns out not to be a call goes to the content, so nothing that the model wrote is lost."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str], max_calls: int | None = None) -> None:
        self._format, self._names, self._max_calls = tool_format, names, max_calls
        self.calls = 0
        self._state: Callable[[str], None] = self._start
        self._scanner, self._nesting = Scanner([tool_format.opener]), _Nesting()
        self._held = ""  # all that was read since the last thing that was passed on
        self._object_start = self._arguments_depth = 0
        self._marked = False
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        for character in text:
            self._state(character)
        return self._drain()

    def finish(self, cut: bool) -> str:
        """The last of the content. `cut` says that a limit stopped the reply: the start of a call is then dropped."""
        partial_opener = self._scanner.flush()
        if not cut or self._state == self._start:
            self._content.append(("" if self._state == self._between else self._held) + partial_opener)
        elif self._state == self._object and not self._marked and not self._may_be_header():
            self._content.append(self._held)
        return self._drain()[0]

    def _drain(self) -> tuple[str, list[CallDelta]]:
        content, deltas, self._content, self._deltas = "".join(self._content), self._deltas, [], []
        return content, deltas

    # The states

    def _start(self, character: str) -> None:
        if character.isspace():
            self._held += character
        elif character == "{" and self._format.bare:
            self._begin_object()
        else:
            self._state = self._text
            self._text(character)

    def _text(self, character: str) -> None:
        text, opener, _ = self._scanner.feed(character)
        if text:
            self._content.append(self._held + text)
            self._held = ""
        if opener:
            self._held, self._marked, self._state = self._held + opener, True, self._opened

    def _opened(self, character: str) -> None:
        named = character == "{" and _NAME_BEFORE_ARGUMENTS.fullmatch(self._held.rpartition(self._format.opener)[2])
        if named:
            self._nesting = _Nesting()
            self._nesting.read("{")
            self._begin_call(named[1], "{")
        elif character == "{":
            self._begin_object()
        else:
            self._held += character

    def _object(self, character: str) -> None:
        self._held += character
        self._nesting.read(character)
        header = character == "{" and self._nesting.depth == 2 and _HEADER.fullmatch(self._held, self._object_start)
        if header and self._is_tool(header[1]):
            self._begin_call(header[1], "{")
        elif self._nesting.depth <= 0:
            self._read_whole_object()

    def _arguments(self, character: str) -> None:
        self._nesting.read(character)
        self._add(None, character)
        if self._nesting.depth < self._arguments_depth:
            self._state = self._rest_of_object if self._nesting.depth else self._between

    def _rest_of_object(self, character: str) -> None:
        self._nesting.read(character)
        if self._nesting.depth <= 0:
            self._state = self._between

    def _between(self, character: str) -> None:
        opener, closer = self._format.opener, self._format.closer or ""
        self._held = (self._held + character).lstrip(" \t\r\n,;]")
        if self._held == closer:
            self._held = ""
        elif self._held == opener:
            self._marked, self._state = True, self._opened
        elif self._held == "{" and not closer:
            self._held = ""
            self._begin_object()
        elif not opener.startswith(self._held) and not closer.startswith(self._held):
            text, self._held, self._state = self._held, "", self._text
            for each in text:
                self._state(each)

    # What they share

    def _begin_object(self) -> None:
        self._object_start, self._nesting, self._state = len(self._held), _Nesting(), self._object
        self._object("{")

    def _begin_call(self, name: str, arguments: str) -> None:
        self.calls += 1
        self._held, self._arguments_depth, self._state = "", self._nesting.depth, self._arguments
        self._add(name, arguments)

    def _read_whole_object(self) -> None:
        """For a call that could not be streamed: its arguments come first, are a string, or are missing."""
        try:
            call = json.loads(self._held[self._object_start :])
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(name, str) and self._is_tool(name):
            self._begin_call(
                name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            )
            self._state = self._between
        else:
            self._content.append(self._held)
            self._held, self._state = "", self._text

    def _is_tool(self, name: str) -> bool:
        return name in self._names or (self._marked and name.isprintable())

    def _may_be_header(self) -> bool:
        written = "".join(self._held.split())
        headers = (f'{{"name":"{name}","parameters":' for name in self._names)
        return any(header.startswith(written) for header in headers)

    def _add(self, name: str | None, arguments: str) -> None:
        if self._max_calls is not None and self.calls > self._max_calls:
            return
        if name is None and self._deltas:
            self._deltas[-1] = self._deltas[-1]._replace(arguments=self._deltas[-1].arguments + arguments)
        else:
            self._deltas.append(CallDelta(self.calls - 1, name, arguments))
