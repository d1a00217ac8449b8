"""Bytes to a typed body. Null fields count as absent, and unknown ones are ignored."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

import msgspec

from tokenloft_apps.errors import ApiError

Body = TypeVar("Body")

MAX_DEPTH = 64
_LARGE = 64 * 2**10  # bytes worth a trip to another thread
_PLACE = re.compile(r"(?P<cause>.*) - at `(?:key` in `)?\$\.(?P<path>(?P<field>\w+).*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"Invalid '{param}': {problem}", param=param)


async def parse(data: bytes, body_type: type[Body]) -> Body:
    return await asyncio.to_thread(_parse, data, body_type) if len(data) > _LARGE else _parse(data, body_type)


def _parse(data: bytes, body_type: type[Body]) -> Body:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_depth(fields)
    try:
        sent = {name: _whole(value) for name, value in fields.items() if value is not None}
        return msgspec.convert(sent, body_type, str_keys=True)
    except msgspec.ValidationError as error:
        if place := _PLACE.fullmatch(str(error)):
            raise ApiError(400, f"Invalid '{place['path']}': {place['cause'][:300]}.", param=place["field"]) from None
        missing = _MISSING.match(str(error))
        raise (invalid(missing[1], "it is required.") if missing else ApiError(400, f"{error}.")) from None


def _whole(value: Any) -> Any:
    """Data frames write 16 as 16.0. A field that wants a float takes an int too."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _check_depth(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.")
