"""The rules for a model's settings, which the API, the dashboard and the flags of `serve` share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.models import DTYPES, QUANTIZATIONS
from tokenloft_engine import RequestError, SamplingParams
from tokenloft_engine.config import MODEL_IMPLS
from tokenloft_engine.text.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

SOURCE_HELP = "A hub id such as Qwen/Qwen3-0.6B, owner/repo:Q4_K_M for a GGUF file there, or a path on the server."
MAX_NAME_LENGTH = 200
MAX_IDLE_SECONDS = 2**31 - 1
MAX_GROUPS = 100
CHOICES: dict[str, Sequence[str]] = {
    "dtype": DTYPES,
    "quantization": QUANTIZATIONS,
    "model_impl": MODEL_IMPLS,
    "tool_call_parser": TOOL_CALL_PARSERS,
    "reasoning_parser": REASONING_PARSERS,
}
SAMPLING_FIELDS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("top_k", "max_tokens"), int),
}
_GROUP = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_REVISION = re.compile(r"\w[\w./+-]{0,199}")


def checked(column: str, value: Any) -> Any:
    """The value as it is stored. Raises ApiError, with the column as its `param`."""
    try:
        return _checked(column, value)
    except ValueError as error:
        raise ApiError(400, f"Invalid {column!r}: {error}", param=column) from None


def check_name(name: str, param: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and " " not in name and not name.endswith("/")):
        rule = f"up to {MAX_NAME_LENGTH} printable characters, with no space and no slash at the end"
        rule += ". The source is the name unless you give one" * (param == "name")
        raise ApiError(400, f"Invalid model name {name[:200]!r}: use {rule}.", param=param)


def group_name(name: str) -> str:
    if not _GROUP.fullmatch(name):
        raise ValueError(f"{name[:100]!r} is not a group's name, which has up to 63 letters, digits and . _ - signs.")
    return name


def sampling_values(given: object) -> dict[str, float | int]:
    """Takes SamplingParams' names, and generation_config.json's `max_new_tokens`. Raises ValueError."""
    if not isinstance(given, Mapping):
        raise ValueError('give "auto", or an object such as {"temperature": 0.6}.')
    values: dict[str, Any] = {}
    for spelling, value in given.items():
        name = "max_tokens" if spelling == "max_new_tokens" else spelling
        if name not in SAMPLING_FIELDS:
            raise ValueError(f"{name[:100]!a} can have no default. Those that can are {', '.join(SAMPLING_FIELDS)}.")
        if type(value) not in (int, SAMPLING_FIELDS[name]) or not abs(value) < 2**31:
            raise ValueError(f"{name} must be a {'whole ' * (SAMPLING_FIELDS[name] is int)}number below {2**31:,}.")
        values[name] = value
    if values.get("max_tokens") == 0:
        raise ValueError("max_tokens must be at least 1.")
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise ValueError(str(error)) from None
    return values


def _checked(column: str, value: Any) -> Any:
    if column in CHOICES and value and value not in CHOICES[column]:
        raise ValueError(f"choose from {', '.join(CHOICES[column])}.")
    if column == "chat_template" and value and "{{" not in value and "{%" not in value:
        raise ValueError("send the Jinja text itself, not a file's name.")
    if column == "revision" and value and (".." in value or not _REVISION.fullmatch(value)):
        raise ValueError("give a commit, tag or branch of the hub's repository.")
    if column == "idle_seconds" and value is not None and not 1 <= value <= MAX_IDLE_SECONDS:
        raise ValueError(
            f"give from 1 to {MAX_IDLE_SECONDS:,} seconds, or none to keep the model until its room is needed."
        )
    if column == "sampling_defaults" and value not in (None, "auto"):
        return sampling_values(value)
    if column == "replica_groups":
        if len(value or ()) > MAX_GROUPS:
            raise ValueError(f"a model may be placed on at most {MAX_GROUPS} groups.")
        return list(dict.fromkeys(map(group_name, value or ())))
    return value
