"""Every change to the wanted models. `fields` and `changes` are columns of ServedModel, or `prices` in dollars."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from django.db import IntegrityError, transaction

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.models import PRICE_COLUMNS, ServedModel
from tokenloft_apps.registry.names import model_name_claimed, name_taken
from tokenloft_apps.registry.prices import Prices, picodollars_per_token
from tokenloft_apps.registry.runtime import DISABLED, ModelStatus, get_runtime
from tokenloft_apps.registry.supervisor import models_changed
from tokenloft_apps.tenants import audit
from tokenloft_apps.tenants.audit import Actor

MAX_NAME_LENGTH = 200
MAX_CONTEXT_LENGTH = 2**31 - 1


@transaction.atomic
def declare_flag_model(names: Sequence[str], source: str) -> None:
    """The first name is the one that the ledger and prices use. A flag brings back a model that was unloaded."""
    name, *aliases = names
    rows = ServedModel.with_removed.select_for_update()
    model, created = rows.get_or_create(name=name, defaults={"source": source, "from_flag": True})
    if created or model.removed:
        model = ServedModel(name=name, source=source, from_flag=True, revision=model.revision)
        audit.record(Actor.of_command(), "model.created", name, data={"aliases": aliases, "source": source})
    if model.from_flag and model.source != source:  # these were chosen for other weights
        model.source, model.max_model_len, model.dtype, model.chat_template = source, None, "", ""
    model.flag_aliases, model.enabled = aliases, True
    model.save()


@transaction.atomic
def add_model(actor: Actor, name: str, source: str, **fields: Any) -> ServedModel:
    """Loading begins at once. A model that only an earlier run's flag gave is taken over, with its prices."""
    earlier = ServedModel.with_removed.select_for_update().filter(name=name).first()
    if earlier and not earlier.removed and not is_left_over(earlier):
        raise name_taken(name, "is a model's already: change that model, or choose another")
    model = ServedModel(name=name, revision=earlier.revision + 1 if earlier else 0)
    if earlier and not earlier.removed:
        model.prices = earlier.prices
    _check_name(name, model, "name")
    _apply(model, {"source": source, **fields})
    try:
        model.save(force_insert=earlier is None)
    except IntegrityError:  # another request took the name in between
        raise name_taken(name, "is a model's already") from None
    _announce(actor, "model.created", model, data={"source": source, **fields})
    return model


@transaction.atomic
def update_model(actor: Actor, model: ServedModel, *, reload: bool = False, **changes: Any) -> None:
    """A new source, context length, dtype or template reloads the model. `enabled` loads or unloads it."""
    model.refresh_from_db(from_queryset=ServedModel.with_removed.select_for_update())
    if model.name in get_runtime().flag_models and changes.get("source", model.source) != model.source:
        raise ApiError(400, "This model is given by a flag of `serve`. Change its source there.", param="source")
    if reload:
        changes.setdefault("enabled", True)
    if is_left_over(model) and (changes.get("enabled") or "source" in changes):
        model.from_flag, model.flag_aliases = False, []  # or no process would load it
    if reload or (changes.get("enabled") and not model.enabled):
        model.revision += 1
    _apply(model, changes)
    model.save()
    _announce(actor, "model.updated", model, changes_requested=changes | ({"reload": True} if reload else {}))


@transaction.atomic
def remove_model(actor: Actor, model: ServedModel) -> None:
    """Running requests finish. Its usage stays in the ledger, and its adapters wait for the same weights."""
    ServedModel.objects.filter(name=model.name).update(removed=True, enabled=False)
    _announce(actor, "model.deleted", model)


def set_prices(actor: Actor, model: ServedModel, per_million: dict[str, Decimal]) -> None:
    update_model(actor, model, prices=per_million)


def status_of(name: str) -> ModelStatus:
    """In this process: replicas may differ in their flags, their memory and their files."""
    return get_runtime().statuses.get(name, DISABLED).copy()


def find_model(name: str) -> ServedModel:
    """By name or alias. A model that is served now wins over one that an earlier run left under that name."""
    matches = [model for model in ServedModel.objects.all() if name in model.names]
    if not matches:
        raise ApiError(404, f"There is no model {name[:200]!r}.", param="name", code="model_not_found")
    return min(matches, key=lambda model: (is_left_over(model), model.name != name))


def prices_of(name: str) -> Prices:
    found = ServedModel.with_removed.filter(name=name).values_list(*PRICE_COLUMNS)
    return Prices(*next(iter(found), ()))


def _apply(model: ServedModel, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        if name == "prices":  # all three are replaced: a missing one is 0, but cached input costs as much as input
            per_million = {"cached_input": value.get("input", Decimal(0)), **value}
            value = Prices(**{part: picodollars_per_token(price) for part, price in per_million.items()})
        elif name == "aliases":
            value = [alias for alias in dict.fromkeys(value) if alias not in (model.name, *model.flag_aliases)]
            for alias in value:
                if alias not in model.aliases:
                    _check_name(alias, model, "aliases")
        elif name == "chat_template" and value and "{{" not in value and "{%" not in value:
            raise ApiError(400, "Invalid 'chat_template': send the Jinja text itself, not a file's name.", param=name)
        setattr(model, name, value)


def _check_name(name: str, model: ServedModel, param: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and " " not in name and not name.endswith("/")):
        rule = f"up to {MAX_NAME_LENGTH} printable characters, with no space and no slash at the end"
        raise ApiError(400, f"Invalid model name {name[:200]!r}: use {rule}.", param=param)
    for other in ServedModel.objects.exclude(name=model.name):
        if name in other.names and not is_left_over(other):
            raise name_taken(name, f"belongs to the model {other.name!r}", param)
    model_name_claimed.send(ServedModel, name=name, param=param)


def is_left_over(model: ServedModel) -> bool:
    return model.from_flag and model.name not in get_runtime().flag_models


def _announce(actor: Actor, event: str, model: ServedModel, **details: Any) -> None:
    audit.record(actor, event, model.name, **details)
    transaction.on_commit(lambda: models_changed.send(ServedModel))
