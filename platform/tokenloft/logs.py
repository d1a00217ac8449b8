"""A log format that users' text cannot forge and that keys cannot leak into."""

import logging
import re

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_ISSUED_KEY = re.compile(r"sk-(loft|admin)-\w{20,}")


def _escaped(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class SafeFormatter(logging.Formatter):
    """Only a record's first line starts in the first column: a traceback is indented below it."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return _escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return _ISSUED_KEY.sub("sk-...", "\n    ".join(map(_escaped, lines)))
