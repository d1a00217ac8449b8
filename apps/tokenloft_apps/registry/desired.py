"""What this replica should serve, from the database's rows and the flags that it was started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tokenloft_apps.registry.models import ENGINE_COLUMNS, ServedModel
from tokenloft_engine import EngineConfig


class EngineSpec(NamedTuple):
    """All that an engine is made from. When it changes, the model is loaded anew."""

    source: str
    config: EngineConfig
    reloads: int = 0


@dataclass(frozen=True)
class SamplingDefaults:
    from_checkpoint: bool = False  # start from the values in generation_config.json
    values: Mapping[str, float | int] = field(default_factory=dict)

    def resolve(self, in_checkpoint: Mapping[str, Any]) -> dict[str, float | int]:
        return {**(in_checkpoint if self.from_checkpoint else {}), **self.values}


@dataclass(frozen=True)
class DesiredModel:
    names: tuple[str, ...]
    spec: EngineSpec
    sampling_defaults: SamplingDefaults | None = None  # None if nobody has chosen, which means that there are none
    on_demand: bool = False
    idle_seconds: int | None = None


@dataclass(frozen=True)
class ReplicaConfig:
    """The part of the flags of `serve` that decides which models this replica loads, and how."""

    flag_models: tuple[DesiredModel, ...]
    engine: EngineConfig  # for the models that are added while it runs
    sampling_defaults: SamplingDefaults | None = None
    group: str = ""
    max_loaded_models: int | None = None

    def flag_model(self, name: str) -> DesiredModel | None:
        return next((model for model in self.flag_models if model.names[0] == name), None)

    def knows(self, row: ServedModel) -> bool:
        """False for a model that only the flags of other replicas, or of an earlier run, give."""
        return not row.from_flag or self.flag_model(row.name) is not None

    def holds(self, row: ServedModel) -> bool:
        return self.knows(row) and (not row.replica_groups or self.group in row.replica_groups)

    def desired(self, row: ServedModel) -> DesiredModel:
        given = self.flag_model(row.name) or DesiredModel((row.name,), EngineSpec(row.source, self.engine))
        overrides = {column: value for column in ENGINE_COLUMNS if (value := getattr(row, column))}
        if row.quantization == "none":
            overrides["quantization"] = None
        length = min(filter(None, [row.max_model_len, given.spec.config.max_model_len]), default=None)
        return DesiredModel(
            names=tuple(dict.fromkeys([*given.names, *row.aliases])),
            spec=EngineSpec(
                given.spec.source, replace(given.spec.config, max_model_len=length, **overrides), row.reloads
            ),
            sampling_defaults=self._sampling_defaults(row),
            on_demand=row.on_demand,
            idle_seconds=row.idle_seconds,
        )

    def _sampling_defaults(self, row: ServedModel) -> SamplingDefaults | None:
        if row.sampling_defaults is None:
            return self.sampling_defaults
        if row.sampling_defaults == "auto":
            return SamplingDefaults(from_checkpoint=True)
        return SamplingDefaults(values=row.sampling_defaults)
