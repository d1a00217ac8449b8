from collections.abc import Sequence
from typing import ClassVar

from django.conf import settings
from django.db import models
from django.db.models import JSONField
from django.utils import timezone

from tokenloft_apps.registry.prices import Prices

DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("none", "int8", "int4")  # "none" overrides the server's flag
DEFAULT_IDLE_SECONDS = 900
# The columns that take the place of a flag of `serve` when they are not blank. A change to one reloads the model.
ENGINE_COLUMNS = (
    *("dtype", "quantization", "model_impl", "revision"),
    *("chat_template", "tool_call_parser", "reasoning_parser"),
)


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
    """A desired model. Every replica loads and unloads its engines until they match these rows."""

    name = models.TextField(primary_key=True)  # the one that the ledger uses
    aliases = models.JSONField(default=list)
    source = models.TextField()
    enabled = models.BooleanField(default=True)
    reloads = models.PositiveIntegerField(default=0, db_column="revision")  # raising it reloads the model everywhere
    # Where these are set, they take the place of the server's flags.
    max_model_len = models.PositiveIntegerField(null=True)
    dtype = models.CharField(max_length=10, blank=True, choices=[(dtype, dtype) for dtype in DTYPES])
    chat_template = models.TextField(blank=True)
    # Columns that came after the first release have a default in the database, so that its replicas can still insert.
    quantization = models.TextField(blank=True, default="", db_default="")
    model_impl = models.TextField(blank=True, default="", db_default="")
    revision = models.TextField(blank=True, default="", db_default="", db_column="hub_revision")
    tool_call_parser = models.TextField(blank=True, default="", db_default="")
    reasoning_parser = models.TextField(blank=True, default="", db_default="")
    sampling_defaults = models.JSONField(null=True, blank=True)  # "auto", or values by SamplingParams' names

    on_demand = models.BooleanField(default=False, db_default=False)
    idle_seconds = models.PositiveIntegerField(
        null=True, blank=True, default=DEFAULT_IDLE_SECONDS, db_default=DEFAULT_IDLE_SECONDS
    )
    replica_groups = models.JSONField(blank=True, default=list, db_default=models.Value([], models.JSONField()))
    trainable = models.BooleanField(null=True, blank=True)
    training_price = models.PositiveBigIntegerField(default=0, db_default=0)  # picodollars a token
    facts = models.JSONField(null=True, editable=False)  # the ModelFacts of its latest load on any replica
    # The weights that it stands in for, each an Original: it serves their adapters as well as its own.
    originals = models.JSONField(editable=False, default=list, db_default=models.Value([], models.JSONField()))

    # Only replicas with the flag load such a model. When a run leaves the flag out, the row stays and keeps its prices.
    from_flag = models.BooleanField(default=False)
    flag_aliases = models.JSONField(default=list)
    # A removed model's row is kept, because other replicas may admit and price a request before they see the removal.
    removed = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)

    warnings: Sequence[str] = ()  # not stored: what the service that last changed this object has to tell the operator

    objects = _NotRemoved()
    with_removed: ClassVar[models.Manager["ServedModel"]] = models.Manager()

    class Meta:
        verbose_name = "model"

    def __str__(self) -> str:
        return self.name

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.flag_aliases, *self.aliases]))

    @property
    def stands_in_for(self) -> list[str]:
        return [original["fingerprint"] for original in self.originals]

    @property
    def may_be_trained(self) -> bool:
        """Training takes a machine for long, so a shared install allows it only where the operator has said so."""
        is_shared = settings.REDIS_URL or settings.PUBLIC_URL or "postgresql" in settings.DATABASES["default"]["ENGINE"]
        return not is_shared if self.trainable is None else self.trainable


class KnownWeights(models.Model):
    """Weights that have been served here. The row outlasts its model, so that another can still stand in for them."""

    fingerprint = models.TextField()
    name = models.TextField()  # of the model that served them
    source = models.TextField()
    shapes = models.TextField()  # as in ModelFacts

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fingerprint", "name"], name="known_weights_once")]

    def __str__(self) -> str:
        return f"{self.name} ({self.source})"


class Replica(models.Model):
    """A server process. It is alive while it renews `seen_at`, and the others reap it when it no longer does."""

    id = models.CharField(primary_key=True, max_length=32)  # the ledger's server id
    address = models.TextField()  # its host name and port, for people
    url = models.TextField(default="", db_default="")  # where other replicas reach it
    group = models.TextField(default="", db_default="")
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
