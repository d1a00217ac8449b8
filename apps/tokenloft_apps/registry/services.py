from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from django.db import transaction

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.models import PRICE_COLUMNS, ServedModel
from tokenloft_apps.registry.prices import Prices, picodollars_per_token
from tokenloft_apps.tenants import audit
from tokenloft_apps.tenants.audit import Actor

Status = Literal["loading", "ready", "failed", "disabled"]

_statuses: dict[str, Status] = {}  # of this process, since flags may differ between replicas


@transaction.atomic
def declare_flag_model(names: Sequence[str], source: str, status: Status = "ready") -> None:
    """The first name is the one that the ledger and prices use; the rest are aliases."""
    name, *aliases = names
    _, created = ServedModel.objects.update_or_create(name=name, defaults={"aliases": aliases, "source": source})
    if created:
        audit.record(Actor.of_command(), "model.created", name, data={"aliases": aliases, "source": source})
    report_status(name, status)


def report_status(name: str, status: Status) -> None:
    _statuses[name] = status


def status_of(name: str) -> Status:
    return _statuses.get(name, "disabled")


def find_model(name: str) -> ServedModel:
    """By name or alias. A model that is served now wins over one that an earlier run left under that name."""
    matches = [model for model in ServedModel.objects.all() if name in (model.name, *model.aliases)]
    if not matches:
        raise ApiError(404, f"There is no model {name!r}.", param="name", code="model_not_found")
    return min(matches, key=lambda model: (status_of(model.name) == "disabled", model.name != name))


@transaction.atomic
def set_prices(actor: Actor, model: ServedModel, per_million: dict[str, Decimal]) -> None:
    """Replace all three, in dollars. A missing price is 0, except that cached input costs as much as input."""
    per_million = {"cached_input": per_million.get("input", Decimal(0)), **per_million}
    model.prices = Prices(**{name: picodollars_per_token(price) for name, price in per_million.items()})
    model.save(update_fields=PRICE_COLUMNS)
    audit.record(actor, "model.updated", model.name, changes_requested={"prices": per_million})


def prices_of(name: str) -> Prices:
    found = ServedModel.objects.filter(name=name).values_list(*PRICE_COLUMNS)
    return Prices(*next(iter(found), ()))
