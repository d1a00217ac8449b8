"""Reads a JSONL file as a stream, in any of JSON's encodings, and checks the lines of a batch."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgspec
from django.conf import settings

MAX_CUSTOM_ID_LENGTH = 512
LINES_AN_ENTRY = 10  # a limit on a file's entries allows this many lines for each, because blank ones take time too
_PADDING = " \t\r\n\x1a\N{ZERO WIDTH NO-BREAK SPACE}"  # joined files have byte order marks in the middle too
_NOT_TEXT = b"\xff"


class MalformedLineError(Exception):
    def __init__(self, code: str, problem: str, param: str | None = None) -> None:
        super().__init__(problem)
        self.code, self.param = code, param


class InputLine(NamedTuple):
    custom_id: str
    model: Any
    body: bytes


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class _Body(msgspec.Struct):
    model: Any = None


def numbered_lines(file: IO[bytes], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each line as UTF-8, and a blank one as b"". A line that is too long or not text fails `require_object`."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text, most, number = io.TextIOWrapper(file, encoding, errors), max_bytes + 1, 0
    try:
        while line := text.readline(most):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(most)
            number += 1
            is_cut = len(line) == most and not line.endswith("\n")
            yield number, (line if is_cut else line.strip(_PADDING)).encode(errors=errors)
    except UnicodeDecodeError:
        yield number + 1, _NOT_TEXT
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def require_object(line: bytes, max_bytes: int) -> None:
    """Names the common ways in which a line is not JSONL at all, which a JSON parser would report obscurely."""
    if len(line) > max_bytes:
        problem = f"is longer than the {max_bytes:,} bytes that a request may have"
        raise MalformedLineError("line_too_long", problem)
    try:
        text = line.decode()
    except UnicodeDecodeError:
        raise MalformedLineError("invalid_encoding", "is not UTF-8 text. Save the file as UTF-8") from None
    if not text.startswith("{") or text == "{":
        problem = "is not a whole JSON object. JSONL has one object on each line, with no list around them"
        raise MalformedLineError("invalid_json_line", problem)


def parse(line: bytes, endpoint: str) -> InputLine:
    """Checks a batch line's envelope. A fault inside the body fails only that request, when it runs."""
    require_object(line, settings.MAX_INFERENCE_BYTES)
    try:
        sent = msgspec.json.decode(line, type=_Envelope)
        body = bytes(sent.body)
        model = msgspec.json.decode(body, type=_Body).model if body.startswith(b"{") else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedLineError("invalid_json_line", f"is not valid JSON ({str(error)[:200]})") from None

    if not isinstance(sent.custom_id, str) or not 0 < len(sent.custom_id) <= MAX_CUSTOM_ID_LENGTH:
        problem = f"needs a custom_id: a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters"
        raise MalformedLineError("invalid_custom_id", problem, "custom_id")
    if sent.method is not None and str(sent.method).upper() != "POST":
        raise MalformedLineError("invalid_method", f"has the method {sent.method!r:.40}, and not POST", "method")
    if sent.url is not None and _route(str(sent.url)) != _route(endpoint):
        problem = f"has the url {sent.url!r:.80}, but the batch's endpoint is {endpoint}"
        raise MalformedLineError("mismatched_endpoint", problem, "url")
    if not body.startswith(b"{"):
        raise MalformedLineError("invalid_body", "needs a body: the request, as a JSON object", "body")
    return InputLine(sent.custom_id, model, body)


def _route(url: str) -> str:
    """Files that were written for Azure OpenAI leave out /v1."""
    return url.strip("/").removeprefix("v1/")
