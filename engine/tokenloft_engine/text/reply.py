"""Splits a chat reply into reasoning, content and tool calls."""

from typing import NamedTuple

from tokenloft_engine.request import FinishReason
from tokenloft_engine.text.reasoning import ReasoningParser
from tokenloft_engine.text.tool_parser import CallDelta, ToolParser


class ReplyPiece(NamedTuple):
    reasoning: str
    content: str
    calls: list[CallDelta]


class ReplyParser:
    """Feeding a reply whole gives what feeding it in pieces adds up to."""

    def __init__(self, reasoning: ReasoningParser | None, tools: ToolParser | None) -> None:
        self._reasoning, self._tools = reasoning, tools

    @property
    def has_calls(self) -> bool:
        return bool(self._tools and self._tools.calls)

    def feed(self, text: str, finish_reason: FinishReason | None) -> ReplyPiece:
        thought, calls = "", list[CallDelta]()
        if self._reasoning:
            thought, text = self._reasoning.feed(text)
            if finish_reason:
                last_thought, last_text = self._reasoning.finish()
                thought, text = thought + last_thought, text + last_text
        if self._tools:
            text, calls = self._tools.feed(text)
            if finish_reason:
                text += self._tools.finish(cut=finish_reason != "stop")
        return ReplyPiece(thought, text, calls)
