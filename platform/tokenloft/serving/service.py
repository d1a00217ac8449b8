"""A server's life: what it loads before it is ready, and what it settles before it exits."""

import asyncio
import gc
import logging
import sys
from argparse import Namespace
from dataclasses import fields, replace

from tokenloft.serving.flags import ENGINE_FLAGS
from tokenloft.serving.welcome import welcome
from tokenloft_apps import database
from tokenloft_apps.adapters import residency
from tokenloft_apps.adapters.services import add_flag_adapter
from tokenloft_apps.batches.runner import Runner
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.inference.runtime import BaseModel, Options, runtime
from tokenloft_apps.operations import duties
from tokenloft_apps.registry.services import declare_flag_model
from tokenloft_apps.registry.supervisor import Recipe, Wish, supervisor
from tokenloft_engine import EngineConfig, ModelError
from tokenloft_engine.text.chat import read_template

logger = logging.getLogger(__name__)

_SETTLING_SECONDS = 5.0


class Service:
    def __init__(self, flags: Namespace) -> None:
        """Raises ValueError for flags that cannot work, before anything slow has begun."""
        self._flags = flags
        self._sweeper: asyncio.Task[None] | None = None
        self._batches: Runner | None = None
        first_names, other_sources = tuple(flags.served_model_name or flags.model[:1]), flags.model[1:]
        names = [*first_names, *other_sources]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two models would answer to the name {twice[0]!r}.")

        self._adapters = [("lora", text) for text in flags.lora_modules] + [
            ("prompt", text) for text in flags.prompt_adapters
        ]
        if malformed := [text for _, text in self._adapters if "=" not in text]:
            raise ValueError(f"An adapter is given as name=path, not as {malformed[0]!r}.")

        config = EngineConfig(**{flag.key: getattr(flags, flag.key) for flag in ENGINE_FLAGS})
        share = config.kv_memory_fraction / len(flags.model)
        self._config = replace(config, chat_template=None, kv_memory_fraction=share)
        first_config = replace(self._config, chat_template=config.chat_template and read_template(config.chat_template))
        self._models = [Wish(first_names, Recipe(flags.model[0], first_config))]
        self._models += [Wish((source,), Recipe(source, self._config)) for source in other_sources]
        runtime.options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})

    async def start(self) -> None:
        await duties.start(self._flags.port)
        for names, recipe in self._models:
            await database.write(declare_flag_model, names, recipe.source)
        await supervisor.start(self._models, self._config)
        first = runtime.find(self._models[0].names[0])  # None if the dashboard has unloaded it, or set it up wrongly
        if first:
            await asyncio.to_thread(self._add_flag_adapters, first)
        elif self._adapters:
            logger.error("The adapters given by flag are left out, because their model is not loaded.")
        self._sweeper = asyncio.create_task(residency.keep_sweeping())

        gc.freeze()  # or each full collection would walk all of torch and transformers, and pause every stream
        sys.setswitchinterval(0.001)  # the longest that a step waits for the GIL, each time, beside a busy event loop
        await database.write(welcome, self._flags, first)
        runtime.started = True
        self._batches = Runner(seats=self._config.max_num_seqs)

    def drain(self) -> None:
        runtime.draining = True

    async def stop(self) -> None:
        if self._batches:
            await self._batches.stop()
        if self._sweeper:
            self._sweeper.cancel()
        supervisor.stop()
        await runtime.stop()
        await pipeline.wait_until_settled(_SETTLING_SECONDS)
        await duties.stop()

    def _add_flag_adapters(self, base: BaseModel) -> None:
        for kind, text in self._adapters:
            name, _, source = text.partition("=")
            try:
                add_flag_adapter(name, source, base, kind)
            except ApiError as error:
                raise ModelError(f"The adapter {text} cannot be used: {error.message}") from None
