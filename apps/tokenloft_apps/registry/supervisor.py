"""Brings the models of this process into line with those that the database wants."""

import asyncio
import logging
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.inference.runtime import BaseModel, ModelStatus, runtime
from tokenloft_apps.registry import engines
from tokenloft_apps.registry.models import ServedModel
from tokenloft_engine import EngineConfig, ModelError, OutOfRoomError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_DRAIN_POLL_SECONDS = 0.05

DISABLED = ModelStatus(status="disabled", stage=None, progress=None, reason=None)


class Recipe(NamedTuple):
    """All that an engine is made from. When it changes, the model is loaded anew."""

    source: str
    config: EngineConfig
    revision: int = 0


class Wish(NamedTuple):
    names: tuple[str, ...]
    recipe: Recipe


@dataclass
class _Slot:
    names: tuple[str, ...]
    recipe: Recipe | None = None
    status: ModelStatus = field(default_factory=DISABLED.copy)
    serving: BaseModel | None = None  # during a reload, and after one that failed, of an earlier recipe
    loader: asyncio.Task[None] | None = None


class Supervisor:
    def __init__(self) -> None:
        self.flags: dict[str, Wish] = {}  # the models that this run was given, by first name
        self._defaults = EngineConfig()
        self._slots: dict[str, _Slot] = {}
        self._leaving: dict[asyncio.Task[None], str] = {}
        self._turn = asyncio.Lock()
        self._poller: asyncio.Task[None] | None = None

    async def start(self, flags: Sequence[Wish], defaults: EngineConfig) -> None:
        """Returns when every wanted model is ready or has failed. Raises ModelError if a flag is to blame."""
        self.flags, self._defaults = {wish.names[0]: wish for wish in flags}, defaults
        await self._converge()
        self._poller = asyncio.create_task(self._keep_converging())
        while loaders := [slot.loader for slot in self._slots.values() if slot.loader]:
            await asyncio.wait(loaders, return_when=asyncio.FIRST_COMPLETED)
            for name, slot in self._slots.items():
                # If a setting from the database may be to blame, the dashboard must come up to put it right.
                as_given = name in self.flags and slot.recipe and slot.recipe.config == self.flags[name].recipe.config
                if as_given and slot.status["status"] == "failed":
                    raise ModelError(slot.status["reason"])

    def stop(self) -> None:
        for task in filter(None, [self._poller, *self._leaving, *(slot.loader for slot in self._slots.values())]):
            task.cancel()
        self._poller = None

    def catch_up(self) -> None:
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
            wishes = {row.name: self._wish(row) for row in rows if row.name in self.flags or not row.from_flag}
            for name in self._slots.keys() - wishes.keys():
                self._stop_loading(self._slots[name])
                self._retire(self._slots[name])
            in_order = [name for name in dict.fromkeys([*self.flags, *wishes]) if name in wishes]
            self._slots = {name: self._slots.get(name) or _Slot(wishes[name].names) for name in in_order}
            for name, slot in self._slots.items():
                slot.names, recipe = wishes[name]
                if slot.recipe != recipe:
                    self._stop_loading(slot)
                    slot.recipe, slot.status = recipe, {**DISABLED, "status": "loading"}
                    slot.loader = asyncio.create_task(self._load(slot, recipe))
            self._publish()

    def _wish(self, row: ServedModel) -> Wish:
        names, (source, config, _) = self.flags.get(row.name) or Wish((row.name,), Recipe(row.source, self._defaults))
        config = replace(
            config,
            dtype=row.dtype or config.dtype,
            chat_template=row.chat_template or config.chat_template,
            max_model_len=min(filter(None, [row.max_model_len, config.max_model_len]), default=None),
        )
        return Wish(tuple(dict.fromkeys([*names, *row.aliases])), Recipe(source, config, row.revision))

    async def _load(self, slot: _Slot, recipe: Recipe) -> None:
        """An engine that the slot has goes on serving until the new one is ready, if there is room for both."""
        status = slot.status

        def report(stage: str, progress: float | None) -> None:
            status.update({"stage": stage, "progress": progress})

        try:
            try:
                engine = await engines.load(recipe.source, recipe.config, report)
            except OutOfRoomError:
                self._retire(slot)
                if not self._leaving:
                    raise
                report("making room", None)
                self._publish()
                await asyncio.wait(list(self._leaving))
                engine = await engines.load(recipe.source, recipe.config, report)
        except ModelError as error:
            logger.error("Cannot load the model %s: %s", slot.names[0], error)
            stage = "still serving as it was loaded before" if slot.serving else None
            slot.status = {**DISABLED, "status": "failed", "stage": stage, "reason": str(error)}
        else:
            self._retire(slot)
            slot.serving, slot.status = BaseModel(slot.names, recipe.source, engine), {**DISABLED, "status": "ready"}
        slot.loader = None
        self._publish()

    def _stop_loading(self, slot: _Slot) -> None:
        if slot.loader:
            slot.loader.cancel()

    def _retire(self, slot: _Slot) -> None:
        if slot.serving:
            self._leaving[asyncio.create_task(self._unload(slot.serving))] = slot.serving.name
            slot.serving = None

    async def _unload(self, model: BaseModel) -> None:
        name, engine = model.name, weakref.ref(model.engine)
        while model.open_requests:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        del model
        runtime.loop.call(lambda: None)  # while it waits, the engines' thread still holds its last command
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await asyncio.to_thread(engines.give_back, engine)
        logger.info("Unloaded %s", name)
        self._leaving = {task: each for task, each in self._leaving.items() if task is not asyncio.current_task()}
        self._publish()

    def _publish(self) -> None:
        slots = self._slots.values()
        for slot in slots:
            if slot.serving:
                slot.serving.names = slot.names
        runtime.serve([slot.serving for slot in slots if slot.serving])
        runtime.loading = [slot.names for slot in slots if slot.loader and not slot.serving]
        draining: ModelStatus = {**DISABLED, "stage": "draining"}
        runtime.statuses = dict.fromkeys(self._leaving.values(), draining) | {
            name: slot.status for name, slot in self._slots.items()
        }


supervisor = Supervisor()
