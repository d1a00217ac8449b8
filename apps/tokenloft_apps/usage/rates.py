"""Limits that pass with time: requests and tokens a minute, and concurrent requests."""

import math
from dataclasses import dataclass
from datetime import datetime

from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.caller import Caller, Owner
from tokenloft_apps.usage.models import IS_OPEN, Entry, RateBucket


@dataclass
class _Rate:
    owner: Owner
    unit: str
    bucket_id: str
    limit: int
    used: float = 0.0  # above the limit after a long generation: a debt that later requests wait out

    @property
    def left(self) -> float:
        return self.limit - self.used

    def seconds_to_drain(self, quantity: float) -> float:
        return quantity * 60 / self.limit if self.limit else 0.0

    def __str__(self) -> str:
        return f"this {self.owner}'s {self.unit}_per_minute limit of {self.limit:,}"


class Rates:
    """A caller's per-minute limits as they stand. Use it under the project's lock."""

    def __init__(self, caller: Caller, now: datetime) -> None:
        self._now = now
        self._rates = [
            _Rate(owner, unit, f"{unit}/{subject_id}", limit)
            for owner, subject_id, limits in caller.limits_by_owner()
            for unit, limit in (("requests", limits.requests_per_minute), ("tokens", limits.tokens_per_minute))
            if limit is not None
        ]
        buckets = RateBucket.objects.in_bulk([rate.bucket_id for rate in self._rates]) if self._rates else {}
        for rate in self._rates:
            if bucket := buckets.get(rate.bucket_id):
                seconds = max((now - bucket.as_of).total_seconds(), 0)
                rate.used = max(bucket.used - seconds * rate.limit / 60, 0)

    def require_possible(self, **need: int) -> None:
        for rate in self._rates:
            if need[rate.unit] > rate.limit:
                raise _never_fits(f"It counts as {need[rate.unit]:,} against {rate}.")

    def require(self, **need: int) -> None:
        waits = [(rate.seconds_to_drain(need[rate.unit] - rate.left), str(rate)) for rate in self._rates]
        seconds, limit = max(waits, default=(0.0, ""))
        if seconds > 0:
            headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(seconds * 1000))}
            message = f"You have reached {limit}. Try again in {_duration(seconds)}."
            raise ApiError(429, message, code="rate_limit_exceeded", headers=headers)

    def take(self, *, requests: int = 0, tokens: int = 0) -> None:
        buckets = []
        for rate in self._rates:
            rate.used = max(rate.used + (requests if rate.unit == "requests" else tokens), 0)
            buckets.append(RateBucket(rate.bucket_id, rate.used, self._now))
        RateBucket.objects.bulk_create(
            buckets, update_conflicts=True, unique_fields=["id"], update_fields=["used", "as_of"]
        )

    def headers(self) -> dict[str, str]:
        headers = {}
        for rate in sorted(self._rates, key=lambda rate: -rate.left):  # the tighter of key and project comes last
            headers[f"x-ratelimit-limit-{rate.unit}"] = str(rate.limit)
            headers[f"x-ratelimit-remaining-{rate.unit}"] = str(max(math.floor(rate.left), 0))
            headers[f"x-ratelimit-reset-{rate.unit}"] = _duration(rate.seconds_to_drain(rate.used))
        return headers


def require_free_slot(caller: Caller) -> None:
    for owner, subject_id, limits in caller.limits_by_owner():
        if (limit := limits.concurrent_requests) is None:
            continue
        name = f"this {owner}'s concurrent_requests limit of {limit:,}"
        if limit == 0:
            raise _never_fits(f"It counts as 1 against {name}.")
        if (
            Entry.objects.filter(IS_OPEN, **{"project_id": caller.project_id, f"{owner}_id": subject_id}).count()
            >= limit
        ):
            message = f"You have reached {name}. Try again when a request ends."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"retry-after": "1"})


def _never_fits(reason: str) -> ApiError:
    message = f"This request can never fit, so do not retry it. {reason}"
    return ApiError(429, message, code="rate_limit_exceeded", headers={"x-should-retry": "false"})


def _duration(seconds: float) -> str:
    """As OpenAI writes them: 20ms, 1.5s, 6m0s."""
    milliseconds = math.ceil(seconds * 1000)
    if milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
