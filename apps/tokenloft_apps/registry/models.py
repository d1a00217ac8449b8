from typing import ClassVar

from django.db import models
from django.db.models import JSONField
from django.utils import timezone

from tokenloft_apps.registry.prices import Prices

DTYPES = ("auto", "float32", "bfloat16", "float16")


class Priced(models.Model):
    """The columns of `Prices`."""

    input_price = models.PositiveBigIntegerField(default=0)
    cached_input_price = models.PositiveBigIntegerField(default=0)
    output_price = models.PositiveBigIntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def prices(self) -> Prices:
        return Prices(self.input_price, self.cached_input_price, self.output_price)

    @prices.setter
    def prices(self, prices: Prices) -> None:
        self.input_price, self.cached_input_price, self.output_price = prices


PRICE_COLUMNS = ("input_price", "cached_input_price", "output_price")


class _NotRemoved(models.Manager["ServedModel"]):
    def get_queryset(self) -> "models.QuerySet[ServedModel]":
        return super().get_queryset().filter(removed=False)


class ServedModel(Priced):
    """A base model as it is wanted. Every server process converges on these rows."""

    name = models.TextField(primary_key=True)  # the one that the ledger uses
    aliases = models.JSONField(default=list)
    source = models.TextField()
    enabled = models.BooleanField(default=True)
    revision = models.PositiveIntegerField(default=0)  # a new one makes every process load it again
    # Where these are set, they take the place of the server's flags.
    max_model_len = models.PositiveIntegerField(null=True)
    dtype = models.CharField(max_length=10, blank=True, choices=[(dtype, dtype) for dtype in DTYPES])
    chat_template = models.TextField(blank=True)
    # Only processes with the flag serve such a model. The row stays when a run leaves it out, so its prices do.
    from_flag = models.BooleanField(default=False)
    flag_aliases = models.JSONField(default=list)
    # The row outlasts its removal, for the prices of requests that other replicas admit before they learn of it.
    removed = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)

    objects = _NotRemoved()
    with_removed: ClassVar[models.Manager["ServedModel"]] = models.Manager()

    class Meta:
        verbose_name = "model"

    def __str__(self) -> str:
        return self.name

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.flag_aliases, *self.aliases]))


class Replica(models.Model):
    """A server process. It is alive while it renews `seen_at`, and the others reap it when it no longer does."""

    id = models.CharField(primary_key=True, max_length=32)  # the ledger's server id
    address = models.TextField()
    version = models.CharField(max_length=40)
    state = models.CharField(max_length=10)  # loading, ready, draining or failed
    started_at = models.DateTimeField()
    seen_at = models.DateTimeField()
    memory_bytes = models.PositiveBigIntegerField()
    engines = JSONField(default=list)  # see `operations.reporter.engine_figures`
    models = JSONField(default=dict)  # by name: how far each wanted model has come, or why it failed

    class Meta:
        db_table = "operations_replica"  # as released, so that old and new replicas see each other in a rolling update

    def __str__(self) -> str:
        return self.address
