"""Brings the models of this process into line with those that the database wants."""

import asyncio
import logging
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from django.db import Error
from django.dispatch import Signal

from tokenloft_apps import database
from tokenloft_apps.registry import engines
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.registry.runtime import DISABLED, LoadedModel, ModelStatus, Runtime
from tokenloft_engine import EngineConfig, ModelError, OutOfRoomError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_DRAIN_POLL_SECONDS = 0.05

# Sent after a change to the desired models is committed in this process.
models_changed = Signal()


class EngineSpec(NamedTuple):
    """All that an engine is made from. When it changes, the model is loaded anew."""

    source: str
    config: EngineConfig
    revision: int = 0


class DesiredModel(NamedTuple):
    names: tuple[str, ...]
    spec: EngineSpec


@dataclass
class _ModelState:
    names: tuple[str, ...]
    spec: EngineSpec | None = None
    status: ModelStatus = field(default_factory=DISABLED.copy)
    serving: LoadedModel | None = None  # during a reload, and after one that failed, of an earlier spec
    loader: asyncio.Task[None] | None = None


class Supervisor:
    def __init__(self, runtime: Runtime, flags: Sequence[DesiredModel], defaults: EngineConfig) -> None:
        self._runtime, self._defaults = runtime, defaults
        self._flags = {model.names[0]: model for model in flags}  # the models that this run was given
        runtime.flag_models = frozenset(self._flags)
        self._states: dict[str, _ModelState] = {}
        self._leaving: dict[asyncio.Task[None], str] = {}
        self._turn = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns when every wanted model is ready or has failed. Raises ModelError if a flag is to blame."""
        await self._converge()
        self._poller = asyncio.create_task(self._keep_converging())
        models_changed.connect(self._catch_up)
        while loaders := [state.loader for state in self._states.values() if state.loader]:
            await asyncio.wait(loaders, return_when=asyncio.FIRST_COMPLETED)
            for name, state in self._states.items():
                # If a setting from the database may be to blame, the dashboard must come up to put it right.
                as_given = name in self._flags and state.spec and state.spec.config == self._flags[name].spec.config
                if as_given and state.status["status"] == "failed":
                    raise ModelError(state.status["reason"])

    def stop(self) -> None:
        models_changed.disconnect(self._catch_up)
        for task in filter(None, [self._poller, *self._leaving, *(state.loader for state in self._states.values())]):
            task.cancel()
        self._poller = None

    def _catch_up(self, **signal: object) -> None:
        """For a thread that has committed a change: once this returns, the change holds in this process."""
        if poller := self._poller:
            with suppress(TimeoutError, Error):  # then the next poll brings it
                asyncio.run_coroutine_threadsafe(self._converge(), poller.get_loop()).result(timeout=5)

    async def _keep_converging(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._converge()
            except Error as error:  # the models stay as they are, and the heartbeat reports the outage
                logger.debug("Cannot read the wanted models: %r", error)
            except Exception:
                logger.exception("Cannot bring the models into line")

    async def _converge(self) -> None:
        async with self._turn:
            rows = await database.read(lambda: list(ServedModel.objects.filter(enabled=True).order_by("created_at")))
            desired = {row.name: self._desired(row) for row in rows if row.name in self._flags or not row.from_flag}
            for name in self._states.keys() - desired.keys():
                self._stop_loading(self._states[name])
                self._retire(self._states[name])
            in_order = [name for name in dict.fromkeys([*self._flags, *desired]) if name in desired]
            self._states = {name: self._states.get(name) or _ModelState(desired[name].names) for name in in_order}
            for name, state in self._states.items():
                state.names, spec = desired[name]
                if state.spec != spec:
                    self._stop_loading(state)
                    state.spec, state.status = spec, {**DISABLED, "status": "loading"}
                    state.loader = asyncio.create_task(self._load(state, spec))
            self._publish()

    def _desired(self, row: ServedModel) -> DesiredModel:
        names, (source, config, _) = self._flags.get(row.name) or DesiredModel(
            (row.name,), EngineSpec(row.source, self._defaults)
        )
        config = replace(
            config,
            dtype=row.dtype or config.dtype,
            chat_template=row.chat_template or config.chat_template,
            max_model_len=min(filter(None, [row.max_model_len, config.max_model_len]), default=None),
        )
        return DesiredModel(tuple(dict.fromkeys([*names, *row.aliases])), EngineSpec(source, config, row.revision))

    async def _load(self, state: _ModelState, spec: EngineSpec) -> None:
        """An engine that the state has goes on serving until the new one is ready, if there is room for both."""
        status = state.status

        def report(stage: str, progress: float | None) -> None:
            status.update({"stage": stage, "progress": progress})

        try:
            try:
                engine = await engines.load(spec.source, spec.config, report)
            except OutOfRoomError:
                self._retire(state)
                if not self._leaving:
                    raise
                report("making room", None)
                self._publish()
                await asyncio.wait(list(self._leaving))
                engine = await engines.load(spec.source, spec.config, report)
        except ModelError as error:
            logger.error("Cannot load the model %s: %s", state.names[0], error)
            stage = "still serving as it was loaded before" if state.serving else None
            state.status = {**DISABLED, "status": "failed", "stage": stage, "reason": str(error)}
        else:
            self._retire(state)
            state.serving, state.status = LoadedModel(state.names, spec.source, engine), {**DISABLED, "status": "ready"}
        state.loader = None
        self._publish()

    def _stop_loading(self, state: _ModelState) -> None:
        if state.loader:
            state.loader.cancel()

    def _retire(self, state: _ModelState) -> None:
        if state.serving:
            self._leaving[asyncio.create_task(self._unload(state.serving))] = state.serving.name
            state.serving = None

    async def _unload(self, model: LoadedModel) -> None:
        name, engine = model.name, weakref.ref(model.engine)
        while model.open_requests:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        del model
        self._runtime.loop.call(lambda: None)  # while it waits, the engines' thread still holds its last command
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await asyncio.to_thread(engines.give_back, engine)
        logger.info("Unloaded %s", name)
        self._leaving = {task: each for task, each in self._leaving.items() if task is not asyncio.current_task()}
        self._publish()

    def _publish(self) -> None:
        states = self._states.values()
        for state in states:
            if state.serving:
                state.serving.names = state.names
        self._runtime.serve([state.serving for state in states if state.serving])
        self._runtime.loading = [state.names for state in states if state.loader and not state.serving]
        draining: ModelStatus = {**DISABLED, "stage": "draining"}
        self._runtime.statuses = dict.fromkeys(self._leaving.values(), draining) | {
            name: state.status for name, state in self._states.items()
        }
