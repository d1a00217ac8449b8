"""These tables name projects, keys and adapters as text, with no foreign key, so that history outlives them."""

from django.db import models
from django.db.models import Q

from tokenloft_apps.registry.models import PRICE_COLUMNS, Priced

DIMENSIONS = ("kind", "project_id", "key_id", "model", "adapter", "outcome", "batch", *PRICE_COLUMNS)
TOKEN_COLUMNS = ("prompt_tokens", "cached_tokens", "generated_tokens")
TIME_COLUMNS = ("first_token_ms", "duration_ms")
SUM_COLUMNS = ("requests", *TOKEN_COLUMNS, "timed_requests", *TIME_COLUMNS)
IS_OPEN = Q(server_id__isnull=False)
IS_CLOSED = Q(server_id__isnull=True)


class UsageRecord(Priced):
    """What a ledger row and a roll-up share, so that a report reads both alike."""

    started_at = models.DateTimeField()
    kind = models.CharField(max_length=20)
    project_id = models.CharField(max_length=40)
    key_id = models.CharField(max_length=40)
    model = models.TextField()
    adapter = models.TextField(blank=True)
    outcome = models.CharField(max_length=20, blank=True)  # completed, cancelled, error or interrupted
    batch = models.BooleanField(default=False)  # a line of a batch, which is billed only with its stored answer
    prompt_tokens = models.PositiveBigIntegerField(default=0)  # the cached ones included
    cached_tokens = models.PositiveBigIntegerField(default=0)
    generated_tokens = models.PositiveBigIntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def cost(self) -> int:
        """In picodollars, at the prices that held when the request was admitted."""
        return self.prices.cost(self.prompt_tokens, self.cached_tokens, self.generated_tokens)


class Entry(UsageRecord):
    """One request in the ledger. While open it is also the request's concurrency slot and its hold on the budgets."""

    request_id = models.TextField()
    server_id = models.CharField(max_length=32, null=True)  # noqa: DJ001 (null once closed: see IS_OPEN)
    granted_tokens = models.PositiveBigIntegerField(default=0)  # how many it may generate, in all
    first_token_ms = models.PositiveBigIntegerField(null=True)
    duration_ms = models.PositiveBigIntegerField(null=True)
    rolled_up = models.BooleanField(default=False)

    class Meta:
        verbose_name, verbose_name_plural = "request", "usage"
        indexes = [
            models.Index(name="usage_entry_time", fields=["started_at"]),
            models.Index(name="usage_entry_project_time", fields=["project_id", "started_at"]),
            models.Index(name="usage_entry_key_time", fields=["key_id", "started_at"]),
            models.Index(name="usage_entry_open", fields=["project_id", "key_id"], condition=IS_OPEN),
            models.Index(name="usage_entry_not_rolled_up", fields=["started_at"], condition=Q(rolled_up=False)),
        ]

    def __str__(self) -> str:
        return self.request_id


class Rollup(UsageRecord):
    """The sum of the closed entries that share a minute, hour or day and every dimension."""

    seconds = models.PositiveIntegerField()
    requests = models.PositiveBigIntegerField()
    timed_requests = models.PositiveBigIntegerField(default=0)  # those with a first token, over which the next two sum
    first_token_ms = models.PositiveBigIntegerField(default=0)
    duration_ms = models.PositiveBigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(name="usage_rollup_once", fields=["seconds", "started_at", *DIMENSIONS])]

    def __str__(self) -> str:
        return f"{self.seconds} s from {self.started_at}"


class Tally(models.Model):
    """What a key or project has used in a day or a month, with what its open entries hold."""

    id = models.CharField(primary_key=True, max_length=60)  # "2026-03/proj_..." or "2026-03-14/key_..."
    tokens = models.BigIntegerField()
    cost = models.BigIntegerField()

    def __str__(self) -> str:
        return self.id


class RateBucket(models.Model):
    """How much of a per-minute limit was in use at a moment. It drains evenly, by the limit each minute."""

    id = models.CharField(primary_key=True, max_length=60)  # "requests/key_..." or "tokens/proj_..."
    used = models.FloatField()
    as_of = models.FloatField()  # Unix time

    def __str__(self) -> str:
        return self.id
