"""The engines of this process, and whether it is fit to serve."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from django.apps import apps
from django.conf import settings

from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.catalog import Catalog
from tokenloft_apps.registry.statuses import ModelStatus

if TYPE_CHECKING:  # imported late, so that commands which serve nothing never load torch
    from tokenloft_engine import Engine, EngineLoop


@dataclass(frozen=True)
class Options:
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    log_requests: bool = False
    max_queued_requests: int = 1024  # for each project, running ones included


@dataclass(eq=False)
class LoadedModel:
    names: tuple[str, ...]  # the first is the one that the ledger uses
    source: str
    engine: "Engine"
    sampling_defaults: Mapping[str, float | int] = field(default_factory=dict)  # by SamplingParams' names
    open_requests: int = 0
    last_used: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        return self.names[0]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Unloading waits for the block to end."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1
            self.last_used = time.monotonic()


def unavailable(message: str, code: str) -> ApiError:
    return ApiError(503, message, code=code, headers={"retry-after": "2"})


class Loader(Protocol):
    event_loop: asyncio.AbstractEventLoop

    async def load_on_demand(self, name: str) -> LoadedModel: ...

    async def poll(self) -> None:
        """Reads the models and the other replicas now. A failure is logged, and leaves the catalog as it was."""


class Runtime:
    """Its collections are replaced, never changed, because other threads read them."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self.flag_models: frozenset[str] = frozenset()  # the first name of each model that this run was given
        self.models: Sequence[LoadedModel] = ()  # those in this process's memory; `catalog` has all
        self.statuses: Mapping[str, ModelStatus] = {}  # by first name
        self.catalog = Catalog()
        self.loader: Loader | None = None  # the supervisor, while it runs
        self.started = self.draining = False
        self._loop: EngineLoop | None = None

    @property
    def alive(self) -> bool:
        """False once the engines' thread, or a rank of any model, has ended. Only a restart helps then."""
        return (self._loop is None or self._loop.alive) and all(model.engine.alive for model in self.models)

    @property
    def is_serving(self) -> bool:
        return self.alive and not self.draining

    @property
    def loop(self) -> "EngineLoop":
        assert self._loop, "no model has been loaded"
        return self._loop

    def require_ready(self) -> None:
        if self.draining:
            raise unavailable("The server is shutting down.", "server_draining")
        if not self.alive:
            raise unavailable("The engine has stopped.", "engine_stopped")
        if not self.started:
            raise unavailable("The models are still loading.", "model_loading")

    def find(self, name: str) -> LoadedModel | None:
        return next((model for model in self.models if name in model.names), None)

    def serve(self, models: Sequence[LoadedModel]) -> None:
        """From now on requests find these models and no others. Call it on the event loop."""
        if models and self._loop is None:
            from tokenloft_engine import EngineLoop

            self._loop = EngineLoop(settings.ENGINE_STUCK_SECONDS)
        self.models = tuple(models)

    async def stop(self) -> None:
        """Requests that are still running end with an error."""
        self.draining = True
        if self._loop:
            await self._loop.stop()


def get_runtime() -> Runtime:
    """For code that Django calls, such as views and tasks, which cannot be passed the runtime."""
    runtime: Runtime = apps.get_app_config("registry").runtime  # type: ignore[attr-defined]
    return runtime
