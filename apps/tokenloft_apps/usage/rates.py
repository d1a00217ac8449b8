"""Limits that pass with time: requests and tokens a minute, and concurrent requests."""

import math
from dataclasses import dataclass
from datetime import datetime

from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.caller import Caller, Owner
from tokenloft_apps.usage import counters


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
        self._now = now.timestamp()
        self._rates = [
            _Rate(owner, unit, f"{unit}/{subject_id}", limit)
            for owner, subject_id, limits in caller.limits_by_owner()
            for unit, limit in (("requests", limits.requests_per_minute), ("tokens", limits.tokens_per_minute))
            if limit is not None
        ]
        buckets = counters.read_buckets([rate.bucket_id for rate in self._rates])
        for rate in self._rates:
            used, as_of = buckets.get(rate.bucket_id, (0.0, self._now))
            rate.used = max(used - max(self._now - as_of, 0) * rate.limit / 60, 0)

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
        for rate in self._rates:
            rate.used = max(rate.used + (requests if rate.unit == "requests" else tokens), 0)
        counters.write_buckets({rate.bucket_id: rate.used for rate in self._rates}, self._now)

    def headers(self) -> dict[str, str]:
        headers = {}
        for rate in sorted(self._rates, key=lambda rate: -rate.left):  # the tighter of key and project comes last
            headers[f"x-ratelimit-limit-{rate.unit}"] = str(rate.limit)
            headers[f"x-ratelimit-remaining-{rate.unit}"] = str(max(math.floor(rate.left), 0))
            headers[f"x-ratelimit-reset-{rate.unit}"] = _duration(rate.seconds_to_drain(rate.used))
        return headers


def require_free_slot(caller: Caller) -> None:
    limits = {owner: limits.concurrent_requests for owner, _, limits in caller.limits_by_owner()}
    if all(limit is None for limit in limits.values()):
        return
    counts = counters.count_open_entries(caller.key_id, caller.project_id)
    for (owner, limit), count in zip(limits.items(), counts, strict=True):
        if limit is not None and count >= limit:
            name = f"this {owner}'s concurrent_requests limit of {limit:,}"
            if limit == 0:
                raise _never_fits(f"It counts as 1 against {name}.")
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
