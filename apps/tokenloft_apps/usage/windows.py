"""Where rate buckets are kept: in Redis if there is one, else in the database. Use them under the project's lock.

A replica remembers each bucket that it wrote to Redis, and believes the newer copy. So while Redis is down it goes on
from what it last knew, and a Redis that comes back empty or stale is filled again by the next request.
"""

import json
from collections.abc import Mapping, Sequence

from tokenloft_apps.usage import counters
from tokenloft_apps.usage.sharing import shared_state

_KEPT_SECONDS = 86_400  # far longer than a minute, because a bucket can be in debt

_own: dict[str, tuple[float, float]] = {}


def read(ids: Sequence[str]) -> dict[str, tuple[float, float]]:
    """How much was in use and when, for those that exist."""
    if not (ids and (redis := shared_state())):
        return counters.read_buckets(ids)
    buckets = {bucket_id: _own[bucket_id] for bucket_id in ids if bucket_id in _own}
    if replies := redis.exchange(lambda commands: commands.mget(map(_key, ids))):
        for bucket_id, stored in zip(ids, replies[0], strict=True):
            if stored:
                used, as_of = json.loads(stored)
                if bucket_id not in buckets or as_of >= buckets[bucket_id][1]:
                    buckets[bucket_id] = used, as_of
    return buckets


def write(used_by_id: Mapping[str, float], as_of: float) -> None:
    if not (used_by_id and (redis := shared_state())):
        counters.write_buckets(used_by_id, as_of)
        return
    _own.update(buckets := {bucket_id: (used, as_of) for bucket_id, used in used_by_id.items()})
    redis.exchange(
        lambda commands: [commands.set(_key(name), json.dumps(buckets[name]), ex=_KEPT_SECONDS) for name in buckets]
    )


def _key(bucket_id: str) -> str:
    return f"tokenloft:rate:{bucket_id}"
