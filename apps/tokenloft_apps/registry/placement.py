"""From a model's name to its engine, which may have to be loaded first, or may be on another replica."""

import asyncio
import time

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.catalog import KnownModel
from tokenloft_apps.registry.names import model_not_found
from tokenloft_apps.registry.relay import HeldElsewhere
from tokenloft_apps.registry.runtime import LoadedModel, Runtime, get_runtime, unavailable
from tokenloft_apps.tenants.caller import Caller


def find_permitted(runtime: Runtime, caller: Caller, name: str | None, param: str = "model") -> KnownModel:
    """With no name, the default model. One that the caller may not use looks like one that does not exist."""
    runtime.require_ready()
    model = runtime.catalog.default if name is None else runtime.catalog.find(name)
    if model is None or not caller.may_use_any(model.names):
        raise model_not_found(name or "", param=param)
    return model


async def acquire(runtime: Runtime, model: KnownModel, param: str = "model") -> LoadedModel:
    """Check the caller's permission first, since this may load the model. Raises HeldElsewhere, or another ApiError."""
    if loaded := runtime.find(model.name):
        loaded.last_used = time.monotonic()
        return loaded
    if model.is_elsewhere:
        raise HeldElsewhere(runtime, model)
    if model.on_demand and model.status is not None and runtime.loader:
        return await runtime.loader.load_on_demand(model.name)
    raise not_available(model, param)


def not_available(model: KnownModel, param: str = "model") -> ApiError:
    if model.status is None:
        groups = f" It is placed on the replica groups {', '.join(model.replica_groups)}." * bool(model.replica_groups)
        return unavailable(f"No live replica has the model {model.name!r} ready.{groups}", "model_unavailable")
    if model.has_failed:
        return model_not_found(model.name, param=param)
    return unavailable(f"The model {model.name!r} is still loading.", "model_loading")


def acquire_now(caller: Caller, name: str | None, param: str = "model") -> LoadedModel:
    """`find_permitted` and `acquire` for a Django view, whose thread waits for the load."""
    runtime = get_runtime()

    async def find_and_acquire() -> LoadedModel:
        return await acquire(runtime, find_permitted(runtime, caller, name, param), param)

    runtime.require_ready()
    if (loader := runtime.loader) is None:
        raise unavailable("The server is shutting down.", "server_draining")
    return asyncio.run_coroutine_threadsafe(find_and_acquire(), loader.event_loop).result()
