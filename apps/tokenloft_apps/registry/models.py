from django.db import models
from django.utils import timezone

from tokenloft_apps.registry.prices import Prices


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


class ServedModel(Priced):
    """A base model. The row stays when a run leaves out the model's flag, so its prices do."""

    name = models.TextField(primary_key=True)  # the one that the ledger uses
    aliases = models.JSONField(default=list)
    source = models.TextField()
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name
