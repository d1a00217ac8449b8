"""From a request's headers to a `Caller`.

A key that was found is trusted for half a second, so another process's change arrives within one. This process's
own changes empty the cache. A miss is never cached, so a new key works everywhere at once.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from django.db import Error
from django.db.models import Q
from django.utils import timezone

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.tenants.models import ApiKey, Project

logger = logging.getLogger(__name__)

FRESH_SECONDS = 0.5
LAST_USE_PRECISION = timedelta(minutes=1)

_REFUSALS = {
    "revoked": "This API key was revoked.",
    "expired": "This API key has expired.",
    "archived": "This API key's project is archived.",
}


class _Cached(NamedTuple):
    caller: Caller
    fresh_until: float


class _Lookup(NamedTuple):
    """One that is under way. The requests of a burst wait for it, instead of each taking a trip to the database."""

    task: asyncio.Task[Caller]
    fresh_until: float


_cache: dict[str, _Cached] = {}
_lookups: dict[str, _Lookup] = {}
flag_key_ids: dict[str, str] = {}  # by digest. Only in memory, so no other process accepts these keys.


def digest_of(value: bytes) -> str:
    """An issued key is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(value).hexdigest()


def forget_callers() -> None:
    # A new dict, not clear(): a lookup that read the old state is about to store it in the old one.
    global _cache, _lookups
    _cache, _lookups = {}, {}


async def authenticate(headers: Iterable[tuple[bytes, bytes]], scope: str | None) -> Caller:
    """The holder of a project key with this scope, or with any if it is None."""
    caller = await identify(headers)
    caller.require_scope(scope)
    return caller


async def identify(headers: Iterable[tuple[bytes, bytes]]) -> Caller:
    """The holder of any valid key, an admin's too."""
    by_name = dict(headers)
    digest = presented_digest(by_name.get(b"authorization", b""), by_name.get(b"x-api-key", b""))
    try:
        return _fresh(digest) or await asyncio.shield(_shared_lookup(digest))
    except Error as error:
        logger.error("Cannot check a key, because the database failed: %s", error)
        raise database.unavailable() from error


def presented_digest(authorization: bytes, x_api_key: bytes) -> str:
    scheme, _, token = authorization.strip().partition(b" ")
    value = (token.strip() if scheme.lower() == b"bearer" else b"") or x_api_key.strip()
    if not value:
        raise _unauthorized("No API key was sent. Send it as 'Authorization: Bearer <key>' or as 'x-api-key'.")
    return digest_of(value)


def look_up(digest: str) -> Caller:
    if caller := _fresh(digest):
        return caller
    cache, asked_at, now = _cache, time.monotonic(), timezone.now()
    if digest in flag_key_ids:
        matches = Q(id=flag_key_ids[digest])
    else:
        matches = Q(digest=digest) | Q(previous_digest=digest, previous_expires_at__gt=now)
    try:
        key = ApiKey.objects.select_related("project").get(matches)
    except ApiKey.DoesNotExist:
        raise _unauthorized("This API key is not valid.") from None
    if key.state != "active":
        raise _unauthorized(_REFUSALS[key.state])

    if key.last_used_at is None or now - key.last_used_at > LAST_USE_PRECISION:
        with suppress(Error):  # not worth refusing the request for
            ApiKey.objects.filter(id=key.id).update(last_used_at=now)
    endings = (key.expires_at, key.previous_expires_at if digest == key.previous_digest else None)
    lifetime = min([FRESH_SECONDS, *((ending - now).total_seconds() for ending in endings if ending)])
    caller = caller_of(key)
    cache[digest] = _Cached(caller, asked_at + lifetime)
    return caller


def caller_of(key: ApiKey) -> Caller:
    project = key.project
    if project is None:
        return Caller(key.id, None)
    allow_lists = [] if key.allowed_models is None else [key.allowed_models]
    denies = project.model_mode == Project.ModelMode.DENY_LIST
    if not denies:
        allow_lists.append(project.model_ids)
    return Caller(
        key_id=key.id,
        project_id=project.id,
        weight=project.weight,
        scopes=frozenset(key.scopes),
        key_limits=key.limits,
        project_limits=project.limits,
        allow_lists=tuple(map(frozenset, allow_lists)),
        deny_list=frozenset(project.model_ids if denies else ()),
    )


def _shared_lookup(digest: str) -> asyncio.Task[Caller]:
    lookups, now, loop = _lookups, time.monotonic(), asyncio.get_running_loop()
    if (running := lookups.get(digest)) and now < running.fresh_until and running.task.get_loop() is loop:
        return running.task

    def forget(task: asyncio.Task[Caller]) -> None:
        lookups.pop(digest, None)
        if not task.cancelled():
            task.exception()  # or asyncio would log it, when all who waited for it have hung up

    lookups[digest] = started = _Lookup(loop.create_task(database.read(look_up, digest)), now + FRESH_SECONDS)
    started.task.add_done_callback(forget)
    return started.task


def _fresh(digest: str) -> Caller | None:
    cached = _cache.get(digest)
    return cached.caller if cached and time.monotonic() < cached.fresh_until else None


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
