"""A batch's input file, read as a stream, however it was saved."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgspec
from django.conf import settings

MAX_CUSTOM_ID_LENGTH = 512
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


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line as UTF-8, and a blank one as b"". What is too long or not text is passed on for `parse` to refuse."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text, most, number = io.TextIOWrapper(file, encoding, errors), settings.MAX_INFERENCE_BYTES + 1, 0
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


def parse(line: bytes, endpoint: str) -> InputLine:
    """Checks the envelope. What is wrong inside the body is that one request's fault, and shows when it runs."""
    if len(line) > settings.MAX_INFERENCE_BYTES:
        problem = f"is longer than the {settings.MAX_INFERENCE_BYTES:,} bytes that a request may have"
        raise MalformedLineError("line_too_long", problem)
    try:
        text = line.decode()
    except UnicodeDecodeError:
        raise MalformedLineError("invalid_encoding", "is not UTF-8 text. Save the file as UTF-8") from None
    if not text.startswith("{") or text == "{":
        problem = "is not a whole JSON object. JSONL has one object on each line, with no list around them"
        raise MalformedLineError("invalid_json_line", problem)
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
    if sent.url is not None and str(sent.url).strip("/") != endpoint.strip("/"):
        problem = f"has the url {sent.url!r:.80}, but the batch's endpoint is {endpoint}"
        raise MalformedLineError("mismatched_endpoint", problem, "url")
    if not body.startswith(b"{"):
        raise MalformedLineError("invalid_body", "needs a body: the request, as a JSON object", "body")
    return InputLine(sent.custom_id, model, body)
