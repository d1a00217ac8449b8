"""Every change to the desired models. `fields` and `changes` are columns of ServedModel, or `prices` in dollars."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from django.db import IntegrityError, transaction

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry import stand_ins, validation
from tokenloft_apps.registry.models import ENGINE_COLUMNS, PRICE_COLUMNS, ServedModel
from tokenloft_apps.registry.names import model_name_claimed, name_taken
from tokenloft_apps.registry.prices import Prices, dollars_per_million, picodollars_per_token
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.registry.statuses import DISABLED, ModelStatus, model_status
from tokenloft_apps.registry.supervisor import models_changed
from tokenloft_apps.tenants import audit
from tokenloft_apps.tenants.audit import Actor

MAX_CONTEXT_LENGTH = 2**31 - 1


@transaction.atomic
def declare_flag_model(names: Sequence[str], source: str) -> None:
    """The first name is the one that the ledger and prices use. A flag brings back a model that was unloaded."""
    name, *aliases = names
    rows = ServedModel.with_removed.select_for_update()
    model, created = rows.get_or_create(name=name, defaults={"source": source, "from_flag": True})
    if created or model.removed:
        model = ServedModel(name=name, source=source, from_flag=True, reloads=model.reloads)
        audit.record(Actor.of_command(), "model.created", name, data={"aliases": aliases, "source": source})
    if model.from_flag and model.source != source:  # its settings were chosen for other weights
        model.source, model.max_model_len, model.sampling_defaults = source, None, None
        model.facts, model.originals = None, []
        for column in ENGINE_COLUMNS:
            setattr(model, column, "")
    model.flag_aliases, model.enabled = aliases, True
    model.save()


@transaction.atomic
def add_model(actor: Actor, name: str, source: str, **fields: Any) -> ServedModel:
    """Loading begins at once, unless it is on demand. The model's `warnings` are for the operator.

    A model that only an earlier run's flag gave is taken over, with its prices.
    """
    name = name.rstrip("/") if name == source else name  # a shell completes a folder's name with a slash
    earlier = ServedModel.with_removed.select_for_update().filter(name=name).first()
    if earlier and not earlier.removed and not is_left_over(earlier):
        raise name_taken(name, "is a model's already: change that model, or choose another")
    model = ServedModel(name=name, reloads=earlier.reloads + 1 if earlier else 0)
    if earlier and not earlier.removed:
        model.prices, model.training_price = earlier.prices, earlier.training_price
    model.warnings = _claim_name(name, model, "name") + _apply(model, {"source": source, **fields})
    try:
        model.save(force_insert=earlier is None)
    except IntegrityError:  # another request took the name in between
        raise name_taken(name, "is a model's already") from None
    _announce(actor, "model.created", model, data=_as_audited(model, {"source": source, **fields}))
    return model


@transaction.atomic
def update_model(actor: Actor, model: ServedModel, *, reload: bool = False, **changes: Any) -> None:
    """A change to the engine's settings reloads the model. It sets the model's `warnings`."""
    model.refresh_from_db(from_queryset=ServedModel.with_removed.select_for_update())
    if model.name in get_runtime().flag_models and changes.get("source", model.source) != model.source:
        raise ApiError(400, "This model is given by a flag of `serve`. Change its source there.", param="source")
    if reload:
        changes.setdefault("enabled", True)
    if is_left_over(model) and (changes.get("enabled") or "source" in changes):
        model.from_flag, model.flag_aliases = False, []  # otherwise no replica would load it
    if reload or (changes.get("enabled") and not model.enabled):
        model.reloads += 1
    previous = {name: prices_per_million(model) if name == "prices" else getattr(model, name) for name in changes}
    model.warnings = _apply(model, changes)
    model.save()
    requested = _as_audited(model, changes) | ({"reload": True} if reload else {})
    _announce(actor, "model.updated", model, changes_requested=requested, previous=previous)


@transaction.atomic
def remove_model(actor: Actor, model: ServedModel) -> None:
    """Running requests finish. Its usage stays in the ledger, and its adapters wait for the same weights."""
    ServedModel.objects.filter(name=model.name).update(removed=True, enabled=False)
    _announce(actor, "model.deleted", model)


def set_prices(actor: Actor, model: ServedModel, per_million: dict[str, Decimal]) -> None:
    update_model(actor, model, prices=per_million)


def status_of(name: str) -> ModelStatus:
    """This replica's own. Replicas may differ in their flags, their memory and their files."""
    return get_runtime().statuses.get(name, DISABLED).copy()


def served_status(model: ServedModel) -> ModelStatus:
    """This replica's status if the model is placed here, or else the best among the replicas that it is placed on."""
    catalog = get_runtime().catalog
    known = next((each for each in catalog.models if each.name == model.name), None)
    if known is None or known.status is not None:
        return status_of(model.name)
    order = ("ready", "idle", "loading", "failed")
    statuses = [peer.statuses.get(model.name, DISABLED) for peer in catalog.peers]
    waiting = model_status("loading", f"waiting for a replica in the group {' or '.join(known.replica_groups)}")
    placed = [each for each in statuses if each["status"] in order]
    return min(placed, key=lambda each: order.index(each["status"]), default=waiting)


def is_model_name(name: str) -> bool:
    """Whether a model answers to this name, or would once it is loaded."""
    is_known = get_runtime().catalog.find(name) is not None
    return is_known or any(name in model.names and not is_left_over(model) for model in ServedModel.objects.all())


class LoadedFacts(NamedTuple):
    """A model's ModelFacts, with its names and whether it may be trained."""

    name: str
    names: list[str]
    may_be_trained: bool
    source: str
    revision: str | None
    fingerprint: str
    shapes: str
    lora_targets: list[str]
    generates: bool
    max_model_len: int
    max_lora_rank: int
    chat_template: str | None
    tool_call_parser: str | None
    reasoning_parser: str | None
    dtype: str
    quantization: str | None


def loaded_facts(name: str) -> LoadedFacts | None:
    """From the database alone. None for a model that is unknown or disabled, or that no replica has loaded yet."""
    try:
        model = find_model(name)
    except ApiError:
        return None
    if not (model.enabled and model.facts):
        return None
    return LoadedFacts(model.name, model.names, model.may_be_trained, **model.facts)


def find_model(name: str) -> ServedModel:
    """By name or alias. A model that is served now wins over one that an earlier run left under that name."""
    matches = [model for model in ServedModel.objects.all() if name in model.names]
    if not matches:
        raise ApiError(404, f"There is no model {name[:200]!r}.", param="name", code="model_not_found")
    return min(matches, key=lambda model: (is_left_over(model), model.name != name))


def prices_of(name: str) -> Prices:
    found = ServedModel.with_removed.filter(name=name).values_list(*PRICE_COLUMNS)
    return Prices(*next(iter(found), ()))


def training_price_of(name: str) -> int:
    """Picodollars a token."""
    return ServedModel.with_removed.filter(name=name).values_list("training_price", flat=True).first() or 0


def prices_per_million(model: ServedModel) -> dict[str, Decimal]:
    """In dollars, as the API takes them. The training price is left out while there is none."""
    prices = model.prices._asdict() | ({"training": model.training_price} if model.training_price else {})
    return {part: dollars_per_million(price) for part, price in prices.items()}


def _apply(model: ServedModel, changes: dict[str, Any]) -> list[str]:
    """Returns warnings for the operator."""
    warnings, weights = [], (model.source, model.revision)
    for column, value in changes.items():
        if column == "prices":
            _set_prices(model, value)
        if column in ("prices", "stands_in_for"):
            continue
        if column == "aliases":
            value = [alias for alias in dict.fromkeys(value) if alias not in (model.name, *model.flag_aliases)]
            for alias in value:
                if alias not in model.aliases:
                    warnings += _claim_name(alias, model, "aliases")
        setattr(model, column, validation.checked(column, (value or "") if column in ENGINE_COLUMNS else value))
    if (model.source, model.revision) != weights:
        if model.originals and "stands_in_for" not in changes:
            warnings.append("With other weights it no longer stands in for anything. Declare that again if it does.")
        model.facts, model.originals = None, []
    if "stands_in_for" in changes:
        model.originals = stand_ins.find_originals(model, changes["stands_in_for"] or ())
    return warnings


def _as_audited(model: ServedModel, changes: dict[str, Any]) -> dict[str, Any]:
    """A name can come to mean other weights, so the log gives the fingerprints that it meant."""
    return changes | ({"stands_in_for": model.stands_in_for} if "stands_in_for" in changes else {})


def _set_prices(model: ServedModel, per_million: Mapping[str, Decimal]) -> None:
    """All are replaced. A missing one is 0, except that cached input costs as much as input."""
    given = {"cached_input": per_million.get("input", Decimal(0)), **per_million}
    prices = {part: picodollars_per_token(price) for part, price in given.items()}
    model.training_price = prices.pop("training", 0)
    model.prices = Prices(**prices)


def _claim_name(name: str, model: ServedModel, param: str) -> list[str]:
    validation.check_name(name, param)
    for other in ServedModel.objects.exclude(name=model.name):
        if name in other.names and not is_left_over(other):
            raise name_taken(name, f"belongs to the model {other.name!r}", param)
    return [warning for _, warning in model_name_claimed.send(ServedModel, name=name, param=param) if warning]


def is_left_over(model: ServedModel) -> bool:
    """Whether only a flag gave the model, and this process does not have that flag."""
    return model.from_flag and model.name not in get_runtime().flag_models


def _announce(actor: Actor, event: str, model: ServedModel, **details: Any) -> None:
    audit.record(actor, event, model.name, **details)
    transaction.on_commit(lambda: models_changed.send(ServedModel))
