"""The models that are placed on this replica: loads them, unloads them, and shares the memory between them."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry import engines, eviction
from tokenloft_apps.registry.catalog import ModelFacts
from tokenloft_apps.registry.desired import DesiredModel, EngineSpec
from tokenloft_apps.registry.models import KnownWeights, ServedModel
from tokenloft_apps.registry.runtime import LoadedModel, Runtime, unavailable
from tokenloft_apps.registry.states import Load, ModelState
from tokenloft_apps.registry.statuses import ModelStatus, model_status
from tokenloft_engine import ModelError, OutOfRoomError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class ModelPool:
    """Use it on the event loop. It calls `on_change` whenever a model has come or gone."""

    def __init__(self, runtime: Runtime, max_loaded: int | None, on_change: Callable[[], None]) -> None:
        self.states: dict[str, ModelState] = {}
        self._runtime, self._max_loaded, self._on_change = runtime, max_loaded, on_change
        self._unloading: dict[asyncio.Task[None], str] = {}

    @property
    def statuses(self) -> dict[str, ModelStatus]:
        draining = dict.fromkeys(self._unloading.values(), model_status("disabled", "draining"))
        return draining | {name: state.status for name, state in self.states.items()}

    @property
    def has_place_for_on_demand(self) -> bool:
        permanent = sum(state.takes_memory and not state.desired.on_demand for state in self.states.values())
        return self._max_loaded is None or permanent < self._max_loaded

    def converge(self, desired: Mapping[str, DesiredModel]) -> None:
        for name in self.states.keys() - desired.keys():
            self._drop(self.states[name], unavailable(f"The model {name!r} was unloaded.", "model_unavailable"))
        earlier, self.states = self.states, {}
        for name, model in desired.items():
            state = self.states[name] = earlier.get(name) or ModelState(model)
            has_changed, state.desired = state.desired.spec != model.spec, model
            if has_changed and model.on_demand and not state.takes_memory:
                state.status = model_status("idle")  # this also forgets a failure
            elif has_changed or (state.status["status"] == "idle" and not model.on_demand):
                self._start_loading(state)

    def balance(self) -> None:
        """Unloads the on-demand models whose idle time is over, and loads those that requests wait for, in order."""
        now = time.monotonic()
        for state in self.states.values():
            if _idle_time_is_over(state, now):
                self._evict(state)
        waiting = [state for state in self.states.values() if state.waiters and not state.takes_memory]
        waiting.sort(key=lambda state: state.wanted_since)
        while waiting and self._free_places() > 0:
            self._start_loading(waiting.pop(0))
        # With nothing waiting, the limit can still be passed by adding a model that is always loaded.
        if not self._unloading and self._free_places() < (1 if waiting else 0):
            self._evict_one(waiting[0].wanted_since if waiting else now)
        self._on_change()

    def stop(self) -> None:
        for state in self.states.values():
            _refuse_waiters(state, unavailable("The server is shutting down.", "server_draining"))
        for task in filter(None, [*self._unloading, *(state.loader for state in self.states.values())]):
            task.cancel()

    def _free_places(self) -> int:
        if self._max_loaded is None:
            return 1
        return self._max_loaded - len(self._unloading) - sum(state.takes_memory for state in self.states.values())

    def _start_loading(self, state: ModelState) -> None:
        if state.loader:
            state.loader.cancel()
        if not state.waiters:
            state.wanted_since = time.monotonic()
        state.status = model_status("loading")
        state.loader = asyncio.create_task(self._load(state, state.desired.spec, state.status))

    async def _load(self, state: ModelState, spec: EngineSpec, status: ModelStatus) -> None:
        """An engine that the model has goes on serving until the new one is ready, if there is room for both."""
        working_spec = state.serving.spec if state.serving else None
        try:
            load = await self._build_with_room(state, spec, status)
        except ModelError as error:
            logger.error("Cannot load the model %s: %s", state.name, error)
            if working_spec and not state.serving:  # it gave up its memory for a load that failed after all
                try:
                    state.serving = await self._build_with_room(state, working_spec, status)
                except ModelError as second_error:
                    logger.error("Cannot load the model %s as it was before: %s", state.name, second_error)
            stage = "still serving as it was loaded before" if state.serving else None
            state.status, state.failed_at = model_status("failed", stage, str(error)), time.monotonic()
        else:
            with suppress(Error):  # the supervisor stores facts that are missing when the database is back
                await database.write(store_facts, state.name, spec, load.facts)
            self._retire(state)
            state.serving, state.status = load, model_status("ready")
            _hint_at_sampling_defaults(state.desired, load.model)
        state.loader = None
        if state.serving:
            for waiter in state.waiters:
                if not waiter.done():
                    waiter.set_result(state.serving.model)
            state.waiters.clear()
        else:
            _refuse_waiters(state, load_failed(state.name))
        self.balance()

    async def _build_with_room(self, state: ModelState, spec: EngineSpec, status: ModelStatus) -> Load:
        def report(stage: str, progress: float | None) -> None:
            status.update({"stage": stage, "progress": progress})

        while True:
            try:
                built = await engines.load(spec.source, spec.config, report)
            except OutOfRoomError as error:
                report("making room", None)
                if not await self._make_room(state, error.missing_bytes):
                    raise
            else:
                model = LoadedModel(state.desired.names, spec.source, built.engine)
                return Load(model, spec, built.facts, built.seconds, finished_at=time.monotonic())

    async def _make_room(self, state: ModelState, missing_bytes: int | None) -> bool:
        """Unloads one model, but only if unloading all that may go would be enough. Returns whether to try again.

        Other on-demand models go first. The model's own working engine goes last, and only if it is known how much
        memory is missing.
        """
        while not self._unloading:
            if any(other.is_about_to_serve for other in self.states.values()):
                await asyncio.sleep(_POLL_SECONDS)  # it has taken its memory, and cannot be evicted until it serves
                continue
            evictable = [other for other in self.states.values() if other.can_be_evicted]
            reclaimable = sum(each.serving.model.engine.memory_bytes for each in (*evictable, state) if each.serving)
            if not (evictable if missing_bytes is None else missing_bytes <= reclaimable):
                return False
            if not evictable:
                self._retire(state)
            elif not self._evict_one(state.wanted_since):
                await asyncio.sleep(_POLL_SECONDS)
        self._on_change()
        await asyncio.wait(list(self._unloading))
        return True

    def _evict_one(self, wanted_since: float) -> bool:
        residents = [
            eviction.Resident(name, load.model.open_requests, load.model.last_used, load.finished_at, load.seconds)
            for name, state in self.states.items()
            if state.can_be_evicted and (load := state.serving)
        ]
        if name := eviction.choose_victim(residents, wanted_since, time.monotonic()):
            self._evict(self.states[name])
        return bool(name)

    def _evict(self, state: ModelState) -> None:
        self._retire(state)
        state.status = model_status("idle")

    def _drop(self, state: ModelState, refusal: ApiError) -> None:
        if state.loader:
            state.loader.cancel()
        _refuse_waiters(state, refusal)
        self._retire(state)

    def _retire(self, state: ModelState) -> None:
        if state.serving:
            self._unloading[asyncio.create_task(self._unload(state.serving.model))] = state.name
            state.serving = None

    async def _unload(self, model: LoadedModel) -> None:
        name, engine = model.name, weakref.ref(model.engine)
        while model.open_requests:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        del model
        try:
            # An idle engines' thread still holds its last command, and with it the engine. This replaces that command.
            self._runtime.loop.call(lambda: None)
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(engines.give_back, engine)
            logger.info("Unloaded %s", name)
        except Exception:
            logger.exception("Cannot free the memory of %s", name)
        self._unloading = {task: each for task, each in self._unloading.items() if task is not asyncio.current_task()}
        self.balance()


def store_facts(name: str, spec: EngineSpec, facts: ModelFacts) -> None:
    """The model's row is left alone if it has been given other weights since the load began."""
    row = ServedModel.objects.filter(name=name, source=spec.source, reloads=spec.reloads)
    row.filter(revision__in=["", spec.config.revision]).update(facts=facts)
    weights = KnownWeights(fingerprint=facts["fingerprint"], name=name, source=spec.source, shapes=facts["shapes"])
    KnownWeights.objects.bulk_create([weights], ignore_conflicts=True)


def load_failed(name: str) -> ApiError:
    """The reason is left out, because it can hold the server's paths."""
    message = f"The model {name!r} could not be loaded. An operator can see why in the model's status."
    return ApiError(503, message, code="model_load_failed", headers={"x-should-retry": "false"})


def _refuse_waiters(state: ModelState, refusal: ApiError) -> None:
    for waiter in state.waiters:
        if not waiter.done():
            waiter.set_exception(refusal)
    state.waiters.clear()


def _idle_time_is_over(state: ModelState, now: float) -> bool:
    if not (state.can_be_evicted and state.serving) or state.desired.idle_seconds is None:
        return False
    return not state.serving.model.open_requests and now - state.serving.model.last_used >= state.desired.idle_seconds


def _hint_at_sampling_defaults(desired: DesiredModel, model: LoadedModel) -> None:
    if desired.sampling_defaults is None and (suggested := model.engine.generation_defaults):
        logger.info(
            "The generation_config.json of %s suggests %s. To make those its defaults, "
            'pass --generation-config auto, or set its sampling_defaults to "auto".',
            model.name,
            ", ".join(f"{name}={value}" for name, value in suggested.items()),
        )
