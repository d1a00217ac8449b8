"""Checks a batch's input file, and copies its requests into rows that any server can claim."""

import hashlib
from collections.abc import Iterator
from typing import IO, Any

import msgspec
from django.conf import settings
from django.core.files.storage import default_storage

from tokenloft_apps import database
from tokenloft_apps.batches import jsonl, leases
from tokenloft_apps.batches.jsonl import MalformedLineError
from tokenloft_apps.batches.models import Batch, File, Line

MAX_ERRORS = 100
_CHUNK_LINES, _CHUNK_BYTES = 200, 2 * 2**20  # small, because requests wait behind each write


def batch_error(code: str | None, message: str, line: int | None = None, param: str | None = None) -> dict[str, Any]:
    return {"code": code, "message": message, "line": line, "param": param}


class Validation:
    """Safe to kill, or to run twice at once: rows that exist are skipped, and the first run to end sets the status."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._errors: list[dict[str, Any]] = []
        self._first_uses: dict[bytes, int] = {}  # a digest of each custom_id, and its line
        self._model: str | None = None

    def run(self) -> None:
        path = File(id=self._batch.input_file_id).path
        if not default_storage.exists(path):
            self._errors.append(batch_error("file_not_found", "The input file is no longer in storage."))
        else:
            with default_storage.open(path) as file:
                for chunk in self._chunks(file):
                    if not (leases.renew(self._batch) and database.queue_write(self._insert, chunk).result()):
                        return
        if not (self._first_uses or self._errors):
            self._errors.append(batch_error("empty_file", "The input file holds no requests."))
        database.queue_write(self._conclude).result()

    def _chunks(self, file: IO[bytes]) -> Iterator[list[Line]]:
        chunk, size = list[Line](), 0
        for number, text in jsonl.numbered_lines(file, settings.MAX_INFERENCE_BYTES):
            try:
                chunk += [self._line(number, text)] if text else []
            except MalformedLineError as error:
                self._errors.append(batch_error(error.code, f"Line {number} {error}.", number, error.param))
                if len(self._errors) == MAX_ERRORS:
                    return
            size += len(text)
            if len(chunk) >= _CHUNK_LINES or size >= _CHUNK_BYTES:
                yield [] if self._errors else chunk
                chunk, size = [], 0
        yield [] if self._errors else chunk

    def _line(self, number: int, text: bytes) -> Line:
        request = jsonl.parse(text, self._batch.endpoint)
        custom_id = msgspec.json.encode(request.custom_id)
        if (first := self._first_uses.setdefault(hashlib.blake2b(custom_id, digest_size=12).digest(), number)) < number:
            problem = f"has the custom_id {request.custom_id!r:.80}, which line {first} has too"
            raise MalformedLineError("duplicate_custom_id", problem, "custom_id")
        model = request.model if isinstance(request.model, str) and request.model.isprintable() else ""
        self._model = model[:200] if self._model in (None, model[:200]) else ""
        return Line(batch_id=self._batch.id, number=number, custom_id=custom_id, content=request.body)

    def _insert(self, chunk: list[Line]) -> bool:
        if is_wanted := Batch.locked(self._batch.id, Batch.Status.VALIDATING) is not None:
            Line.objects.bulk_create(chunk, ignore_conflicts=True)
        return is_wanted

    def _conclude(self) -> None:
        if (batch := Batch.locked(self._batch.id, Batch.Status.VALIDATING)) is None:
            return
        if self._errors:
            batch.errors = self._errors
            batch.move_to(Batch.Status.FAILED, ending=Batch.Status.FAILED)
        else:
            batch.total, batch.model = len(self._first_uses), self._model or ""
            batch.move_to(Batch.Status.IN_PROGRESS)
