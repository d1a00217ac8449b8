"""Limits that pass with time: requests and tokens a minute, and concurrent requests."""

import math
from dataclasses import dataclass
from datetime import datetime

from django.utils import timezone

from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.caller import Caller, Owner
from tokenloft_apps.usage import counters, leases, windows
from tokenloft_apps.usage.budgets import LimitError
from tokenloft_apps.usage.models import Entry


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
    """A caller's per-minute limits as they stand. Use it under the project's lock.

    Batch lines have buckets and slots of their own, of the same size, so that they cannot lock other requests out.
    """

    def __init__(self, caller: Caller, now: datetime, batch: bool) -> None:
        self._now = now.timestamp()
        self._rates = [
            _Rate(owner, unit, f"{'batch/' * batch}{unit}/{subject_id}", limit)
            for owner, subject_id, limits in caller.limits_by_owner()
            for unit, limit in (("requests", limits.requests_per_minute), ("tokens", limits.tokens_per_minute))
            if limit is not None
        ]
        buckets = windows.read([rate.bucket_id for rate in self._rates])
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
        windows.write({rate.bucket_id: rate.used for rate in self._rates}, self._now)

    def in_use(self) -> dict[tuple[Owner, str], float]:
        return {(rate.owner, f"{rate.unit}_per_minute"): rate.used for rate in self._rates}

    def headers(self) -> dict[str, str]:
        headers = {}
        for rate in sorted(self._rates, key=lambda rate: -rate.left):  # the tighter of key and project comes last
            headers[f"x-ratelimit-limit-{rate.unit}"] = str(rate.limit)
            headers[f"x-ratelimit-remaining-{rate.unit}"] = str(max(math.floor(rate.left), 0))
            headers[f"x-ratelimit-reset-{rate.unit}"] = _duration(rate.seconds_to_drain(rate.used))
        return headers


def require_open(caller: Caller) -> None:
    """A limit of 0 lets nothing through, whatever the request and its model's price."""
    for owner, _, limits in caller.limits_by_owner():
        for name in ("requests_per_minute", "tokens_per_minute", "concurrent_requests"):
            if getattr(limits, name) == 0:
                message = f"This request can never fit, so do not retry it. This {owner}'s {name} limit is 0."
                raise LimitError(owner, name, message, headers={"x-should-retry": "false"})
        budgets = {
            "tokens_per_day": limits.tokens_per_day,
            "tokens_per_month": limits.tokens_per_month,
            "spend_limit": limits.spend_limit_cents,
        }
        for name, limit in budgets.items():
            if limit == 0:
                message = f"This {owner}'s {name} is 0, so a request can never fit. Raise the limit."
                headers = {"x-should-retry": "false"}
                raise LimitError(owner, name, message, code=name, kind="insufficient_quota", headers=headers)


def require_free_slot(caller: Caller, entry: Entry) -> None:
    for owner, _, limits in caller.limits_by_owner():
        if (limit := limits.concurrent_requests) is not None and leases.count(entry, owner) >= limit:
            name = f"this {owner}'s concurrent_requests limit of {limit:,}"
            if limit == 0:
                raise _never_fits(f"It counts as 1 against {name}.")
            message = f"You have reached {name}. Try again when a request ends."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"retry-after": "1"})


def in_use(caller: Caller) -> dict[tuple[Owner, str], float]:
    """By owner and limit, batch lines aside. A rate is known only where a limit is set."""
    use = Rates(caller, timezone.now(), batch=False).in_use()
    for owner, subject_id, _ in caller.limits_by_owner():
        key_id = subject_id if owner == "key" else None
        use[owner, "concurrent_requests"] = len(counters.open_entry_ids(caller.project_id or "", key_id, False))
    return use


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
