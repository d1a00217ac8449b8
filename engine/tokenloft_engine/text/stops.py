"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence
from itertools import repeat


class Scanner:
    """Passes text through until one of `markers` appears, holding back whatever could be the start of one.

    The marker that is complete first wins, then the longest, so the result does not depend on how the text was cut.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""
        # For each marker, the earliest place in the held text where it could still start. Places before that are
        # never tried again, so the work for a piece does not grow with the length of what is held.
        self._starts: list[int] = []

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Returns the text that is safe to pass on, the marker that followed it if any, and the text after that."""
        pairs = list(zip(self._markers, self._starts if self._held else repeat(0), strict=False))
        text, self._held = self._held + piece, ""
        found = [(at + len(marker), at, marker) for marker, start in pairs if (at := text.find(marker, start)) >= 0]
        if found:
            end, start, marker = min(found)
            return text[:start], marker, text[end:]
        starts = [_start_of_overlap(text, marker, start) for marker, start in pairs]
        safe = min(starts, default=len(text))
        if safe < len(text):
            self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, marker: str, earliest: int) -> int:
    """The first place from which the rest of `text` is the beginning of `marker`, or else the end of `text`."""
    at = text.find(marker[0], max(earliest, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
