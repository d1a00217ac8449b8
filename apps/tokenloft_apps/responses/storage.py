"""Stored responses, as one project sees them."""

import re
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.responses.models import StoredResponse

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})[io]\d+")


def item_id(prefix: str, response_id: str, place: str) -> str:
    """It names its response, so that a reference to an item needs no table of items. `place` is i3 or o0."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{place}"


def oldest_kept() -> datetime:
    return timezone.now() - timedelta(days=settings.RESPONSE_RETENTION_DAYS)


def save(project_id: str, response: Json, input_items: list[Json]) -> None:
    StoredResponse.objects.create(
        id=response["id"],
        project_id=project_id,
        response=msgspec.json.encode(response),
        input_items=msgspec.json.encode(input_items),
    )


def find(project_id: str | None, response_id: str) -> tuple[Json, list[Json]] | None:
    """The response and its input items."""
    row = _matching(project_id, response_id).first()
    return (_decode(row.response), _decode(row.input_items)) if row else None


def find_items(project_id: str | None, item_ids: Collection[str]) -> Iterator[Json]:
    """Those that exist."""
    for digits in {match["response"] for match in map(_ITEM_ID.fullmatch, item_ids) if match}:
        if found := find(project_id, f"resp_{digits}"):
            response, input_items = found
            own = (item for item in (*input_items, *response["output"]) if digits in item["id"])
            yield from (item for item in own if item["id"] in item_ids)


def delete(project_id: str | None, response_id: str) -> bool:
    return _matching(project_id, response_id).delete()[0] > 0


def _matching(project_id: str | None, response_id: str) -> QuerySet[StoredResponse]:
    if project_id is None or not _RESPONSE_ID.fullmatch(response_id):
        return StoredResponse.objects.none()
    return StoredResponse.objects.filter(id=response_id, project_id=project_id, created_at__gt=oldest_kept())


def _decode(document: Any) -> Any:
    return msgspec.json.decode(document)
