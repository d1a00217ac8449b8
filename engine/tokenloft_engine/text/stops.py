"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class Scanner:
    """Passes text through until one of `markers` appears, holding back whatever could be the start of one.

    The marker that is complete first wins, then the longest, so the result does not depend on how the text was cut.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Returns the text that is safe to pass on, the marker that followed it if any, and the text after that."""
        text, self._held = self._held + piece, ""
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, start, marker = min(found)
            return text[:start], marker, text[end:]
        safe = min((_start_of_overlap(text, marker) for marker in self._markers), default=len(text))
        self._held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, marker: str) -> int:
    """Where the longest ending of `text` that `marker` begins with starts."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
