"""What the `model` of a request means to its caller: a base model, or an adapter on one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tokenloft_apps import database
from tokenloft_apps.adapters import lookup
from tokenloft_apps.adapters.lookup import ResolvedAdapter
from tokenloft_apps.registry import placement
from tokenloft_apps.registry.catalog import KnownModel
from tokenloft_apps.registry.names import model_not_found
from tokenloft_apps.registry.runtime import LoadedModel, get_runtime
from tokenloft_apps.tenants.caller import Caller

if TYPE_CHECKING:
    from tokenloft_engine.text.chat import ChatTemplate


class Meaning(NamedTuple):
    """What a name stands for, whether or not its model is in this replica's memory."""

    name: str  # as the caller knows it
    model: KnownModel
    adapter: ResolvedAdapter | None = None

    def is_open_to(self, caller: Caller) -> bool:
        return caller.may_use_any((self.name, *self.model.names))


@dataclass(frozen=True)
class Target:
    """A name, with the engine that answers for it."""

    name: str  # as the caller knows it
    base: LoadedModel
    adapter: ResolvedAdapter | None = None

    @property
    def virtual_tokens(self) -> int:
        return self.adapter.virtual_tokens if self.adapter else 0

    @property
    def chat_template(self) -> "ChatTemplate":
        """May be slow, so use it off the event loop."""
        return self.adapter.chat_template(self.base) if self.adapter else self.base.engine.chat_template

    @property
    def end_ids(self) -> frozenset[int]:
        """Tokens that end a reply, besides the base model's own."""
        return self.adapter.end_ids if self.adapter else frozenset()

    @property
    def sampling_defaults(self) -> Mapping[str, float | int]:
        """By SamplingParams' names. An adapter's own replace the base model's."""
        return {**self.base.sampling_defaults, **(self.adapter.sampling_defaults if self.adapter else {})}


async def resolve(caller: Caller, name: str | None) -> Target:
    """Waits for an on-demand model to load. Raises HeldElsewhere if another replica must answer.

    Enter `base.in_use()` before the next await, since a model that nobody uses may be unloaded.
    """
    name, model, adapter = await meaning_of(caller, name)
    base = await placement.acquire(get_runtime(), model)
    if adapter:  # the load may have shown that the weights are not those that the model's record named
        loaded = get_runtime().catalog.find(base.name)
        if not (loaded and loaded.takes_adapters_of(adapter.base_fingerprint)):
            raise model_not_found(name, f"cannot be used: it was made for other weights than those of {base.name!r}")
    return Target(name, base, adapter)


async def meaning_of(caller: Caller, name: str | None) -> Meaning:
    """Loads nothing. With no name, the default model. Another project's adapter looks like one that does not exist.

    An adapter keeps its name when the operator later gives that name to a model, which would otherwise silently
    answer its requests.
    """
    runtime = get_runtime()
    if name is None:
        model = placement.find_permitted(runtime, caller, None)
        return Meaning(model.name, model)
    runtime.require_ready()
    adapter = await lookup.find(caller.project_id, name, cache_miss=runtime.catalog.find(name) is not None)
    if adapter is None:
        return Meaning(name, placement.find_permitted(runtime, caller, name))
    if (meaning := _on_its_base(adapter)) is None:
        raise model_not_found(name, f"cannot be used: {adapter.why_unusable}")
    if not meaning.is_open_to(caller):
        raise model_not_found(name)
    return meaning


async def visible_to(caller: Caller) -> list[Meaning]:
    """Every name for which the caller's requests would be answered."""
    get_runtime().require_ready()
    adapters = await database.read(lookup.visible_to, caller.project_id)
    taken, meanings = {adapter.name for adapter in adapters}, []
    for model in get_runtime().catalog.models:
        meanings += [Meaning(name, model) for name in model.names if name not in taken]
        taken.update(model.names)
    meanings += filter(None, map(_on_its_base, adapters))
    return [meaning for meaning in meanings if meaning.model.is_available and meaning.is_open_to(caller)]


def _on_its_base(adapter: ResolvedAdapter) -> Meaning | None:
    model = get_runtime().catalog.with_weights(adapter.base_fingerprint, adapter.base_model)
    return Meaning(adapter.name, model, adapter) if model else None
