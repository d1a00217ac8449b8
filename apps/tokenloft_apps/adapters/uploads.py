"""Finds an adapter's two files in what was sent: loose files, a zip, a folder or a hub id."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from django.conf import settings
from django.core.files.base import File

from tokenloft_engine import AdapterError, ModelError
from tokenloft_engine.adapters.files import CONFIG_FILE, PICKLE_FILE, WEIGHTS_FILE, convert_pickle, read_folder

_MAX_ZIP_ENTRIES = 10_000
_HOW_TO_CONVERT = (
    f"{PICKLE_FILE} is a pickle, which only the operator may load. Save the adapter again with a current PEFT, or run: "
    f"safetensors.torch.save_file(torch.load({PICKLE_FILE!r}, weights_only=True), {WEIGHTS_FILE!r})"
)


class AdapterFiles(NamedTuple):
    config: bytes
    weights: bytes  # safetensors


@dataclass(frozen=True)
class _Entry:
    path: PurePosixPath
    read: Callable[[], bytes]


def from_uploads(files: Sequence["File[bytes]"], allow_pickle: bool) -> AdapterFiles:
    """Other files, such as a tokenizer's or an optimizer's, are passed over."""
    if len(files) == 1 and files[0].read(2) == b"PK" and files[0].name != PICKLE_FILE:
        try:
            with zipfile.ZipFile(files[0]) as archive:
                return _choose(_zip_entries(archive), allow_pickle)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
            raise AdapterError(f"The zip cannot be read: {str(error)[:200]}") from None
    _check_size(sum(file.size for file in files))
    return _choose([_Entry(PurePosixPath(file.name or ""), partial(_read_whole, file)) for file in files], allow_pickle)


def from_source(source: str) -> AdapterFiles:
    """A folder on the server or a hub id, which only the operator may name."""
    from tokenloft_engine.checkpoints.hub import fetch

    try:
        folder = fetch(source, [CONFIG_FILE], [WEIGHTS_FILE, PICKLE_FILE])
        _check_size(max((path.stat().st_size for path in folder.glob("adapter_model.*")), default=0))
    except (ModelError, OSError) as error:
        raise AdapterError(str(error)) from None
    return AdapterFiles(*read_folder(folder))


def _zip_entries(archive: zipfile.ZipFile) -> list[_Entry]:
    members = archive.infolist()
    if len(members) > _MAX_ZIP_ENTRIES:
        raise AdapterError(f"The zip has more than {_MAX_ZIP_ENTRIES} entries.")
    _check_size(sum(member.file_size for member in members))

    def read(member: zipfile.ZipInfo) -> bytes:
        # Only for these does Python keep to the stated size while it unpacks.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise AdapterError("The zip must be stored or deflated, not packed in another way.")
        with archive.open(member) as file:
            return file.read(member.file_size)

    entries = (_Entry(PurePosixPath(member.filename.replace("\\", "/")), partial(read, member)) for member in members)
    return [entry for entry in entries if "__MACOSX" not in entry.path.parts]


def _choose(entries: list[_Entry], allow_pickle: bool) -> AdapterFiles:
    """The adapter nearest the top: a trainer's output also has its checkpoints, in folders below."""
    configs = sorted((each for each in entries if each.path.name == CONFIG_FILE), key=lambda each: len(each.path.parts))
    if not configs:
        raise AdapterError(
            f"There is no {CONFIG_FILE}. Send the files that PEFT's save_pretrained wrote, or a zip of them."
        )
    if len(configs) > 1 and len(configs[0].path.parts) == len(configs[1].path.parts):
        raise AdapterError(f"There is more than one adapter: {configs[0].path} and {configs[1].path}. Send one.")
    beside = {each.path.name: each for each in entries if each.path.parent == configs[0].path.parent}
    if WEIGHTS_FILE in beside:
        return AdapterFiles(configs[0].read(), beside[WEIGHTS_FILE].read())
    if PICKLE_FILE not in beside:
        raise AdapterError(f"There is no {WEIGHTS_FILE} beside {configs[0].path}.")
    if not allow_pickle:
        raise AdapterError(_HOW_TO_CONVERT)
    return AdapterFiles(configs[0].read(), convert_pickle(beside[PICKLE_FILE].read()))


def _read_whole(file: "File[bytes]") -> bytes:
    file.seek(0)
    return bytes(file.read())


def _check_size(size: int) -> None:
    if size > settings.MAX_ADAPTER_BYTES:
        raise AdapterError(
            f"The adapter takes {size:,} bytes unpacked, and the limit is {settings.MAX_ADAPTER_BYTES:,}."
        )
