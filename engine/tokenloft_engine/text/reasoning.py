"""Separates a leading <think> block from the answer that follows it."""

from tokenloft_engine.text.stops import Scanner

OPENER, CLOSER = "<think>", "</think>"


class ReasoningParser:
    def __init__(self, prompt: str = "") -> None:
        """Some templates open the block themselves, at the end of the prompt."""
        self._thinking = prompt.rstrip().endswith(OPENER)
        self._undecided: str | None = None if self._thinking else ""
        self._scanner = Scanner([CLOSER])
        self._skip_space = self._thinking  # the line breaks after a tag belong to neither part

    def feed(self, text: str) -> tuple[str, str]:
        """Returns (reasoning, answer)."""
        if self._undecided is not None:
            text = self._undecided = self._undecided + text
            if text.lstrip().startswith(OPENER):
                text, self._thinking, self._skip_space = text.lstrip().removeprefix(OPENER), True, True
            elif OPENER.startswith(text.lstrip()):
                return "", ""
            self._undecided = None

        reasoning = ""
        if self._thinking:
            reasoning, closer, text = self._scanner.feed(self._trim(text))
            if closer:
                self._thinking, self._skip_space = False, True
        return reasoning, self._trim(text) if text else ""

    def finish(self) -> tuple[str, str]:
        return self._scanner.flush(), self._undecided or ""

    def _trim(self, text: str) -> str:
        if self._skip_space:
            text = text.lstrip()
            self._skip_space = not text
        return text
