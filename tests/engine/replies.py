"""Feeds replies to the parser, as a stream would."""

from typing import NamedTuple

from tokenloft_engine.text.reply import ReplyFormat, ReplyParser
from tokenloft_engine.text.tools import CallableTool, CallRules


class Read(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish_reason: str


def read(form, pieces, reason="stop"):
    parser, reasoning, content, calls = ReplyParser(form), "", "", []
    for piece in [*(parser.feed(text, None) for text in pieces), parser.feed("", reason)]:
        reasoning, content = reasoning + piece.reasoning, content + piece.content
        for number, name, arguments in piece.calls:
            assert (name is not None) == (number == len(calls))
            calls[number:] = [(name, arguments) if name else (calls[number][0], calls[number][1] + arguments)]
    return Read(reasoning, content, calls, parser.finish_reason(reason))


def parse(tool_format, pieces, cut=False, parallel=True):
    """The content and the calls, when the tools are f and g."""
    rules = CallRules({"f": CallableTool(), "g": CallableTool()}, parallel=parallel)
    return read(ReplyFormat(tool_format, rules=rules), pieces, "length" if cut else "stop")[1:3]
