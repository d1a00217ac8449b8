"""What the `model` of a request means to its caller: a base model, or an adapter on one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloft_apps import database
from tokenloft_apps.adapters import lookup
from tokenloft_apps.adapters.lookup import ResolvedAdapter
from tokenloft_apps.registry.names import model_not_found
from tokenloft_apps.registry.runtime import LoadedModel, get_runtime, unavailable
from tokenloft_apps.tenants.caller import Caller

if TYPE_CHECKING:
    from tokenloft_engine.text.chat import ChatTemplate

# Takes a request's ASGI scope, its body and its `send`.
Relay = Callable[[dict[str, Any], bytes, Callable[[dict[str, Any]], Awaitable[None]]], Awaitable[None]]


class HeldElsewhere(Exception):  # noqa: N818
    """Another replica holds the model. The consumer passes the request on through `relay`, and bills nothing."""

    def __init__(self, relay: Relay) -> None:
        super().__init__("Another replica holds this model.")
        self.relay = relay


@dataclass(frozen=True)
class Target:
    name: str  # as the caller knows it
    base: LoadedModel
    adapter: ResolvedAdapter | None = None

    @property
    def virtual_tokens(self) -> int:
        return self.adapter.virtual_tokens if self.adapter else 0

    @property
    def chat_template(self) -> "ChatTemplate":
        """May be slow, so use it off the event loop."""
        return self.base.engine.chat_template

    @property
    def end_ids(self) -> frozenset[int]:
        """Tokens that end a reply, besides the base model's own."""
        return frozenset()

    def is_open_to(self, caller: Caller) -> bool:
        return caller.may_use_any((self.name, *self.base.names))


async def resolve(caller: Caller, name: str | None) -> Target:
    """With no name, the first model. Another project's adapter looks exactly like one that does not exist."""
    get_runtime().require_ready()
    if name is None:
        name = get_runtime().models[0].name if get_runtime().models else next(iter(get_runtime().loading), [""])[0]
    if base := get_runtime().find(name):
        target = Target(name, base)
    elif adapter := await lookup.find(caller.project_id, name):
        if (base := adapter.base) is None:
            _refuse_if_loading(caller, name, adapter.base_model)
            raise model_not_found(name, f"cannot be used: {adapter.why_unusable}")
        target = Target(name, base, adapter)
    else:
        _refuse_if_loading(caller, name, name)
        raise model_not_found(name)
    if not target.is_open_to(caller):
        raise model_not_found(name)
    return target


def _refuse_if_loading(caller: Caller, name: str, base_name: str) -> None:
    loaded_meanwhile = [model.names for model in get_runtime().models if name in model.names]
    for names in (*get_runtime().loading, *loaded_meanwhile):
        if base_name in names and caller.may_use_any((name, *names)):
            raise unavailable(f"The model {base_name!r} is still loading.", "model_loading")


async def visible_to(caller: Caller) -> list[Target]:
    get_runtime().require_ready()
    targets = [Target(name, base) for base in get_runtime().models for name in base.names]
    for adapter in await database.read(lookup.visible_to, caller.project_id):
        if adapter.base and not get_runtime().find(adapter.name):
            targets.append(Target(adapter.name, adapter.base, adapter))
    return [target for target in targets if target.is_open_to(caller)]
