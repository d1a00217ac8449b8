"""The supervisor's record of one model that is placed on this replica."""

import asyncio
from dataclasses import dataclass, field

from tokenloft_apps.registry.catalog import ModelFacts
from tokenloft_apps.registry.desired import DesiredModel, EngineSpec
from tokenloft_apps.registry.engines import WARMING_UP
from tokenloft_apps.registry.runtime import LoadedModel
from tokenloft_apps.registry.statuses import ModelStatus, model_status


@dataclass(frozen=True)
class Load:
    """A load that succeeded. Its times are those of `time.monotonic`."""

    model: LoadedModel
    spec: EngineSpec
    facts: ModelFacts
    seconds: float
    finished_at: float


@dataclass(eq=False)
class ModelState:
    desired: DesiredModel
    status: ModelStatus = field(default_factory=lambda: model_status("idle"))
    serving: Load | None = None  # during a reload, and after one that failed, its spec is an earlier one
    loader: asyncio.Task[None] | None = None
    failed_at: float = 0.0
    waiters: list[asyncio.Future[LoadedModel]] = field(default_factory=list)  # requests that wait for it to load
    wanted_since: float = 0.0  # when the first of those came, or when its load began

    @property
    def name(self) -> str:
        return self.desired.names[0]

    @property
    def takes_memory(self) -> bool:
        return bool(self.serving or self.loader)

    @property
    def is_about_to_serve(self) -> bool:
        return bool(self.loader) and self.status["stage"] == WARMING_UP

    @property
    def can_be_evicted(self) -> bool:
        return bool(self.desired.on_demand and self.serving and not self.loader)
