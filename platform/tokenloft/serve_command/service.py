"""A server's life: what it loads before it is ready, and what it settles before it exits."""

import asyncio
import gc
import logging
import sys
from argparse import Namespace
from dataclasses import fields, replace

from tokenloft.serve_command.flags import ENGINE_FLAGS
from tokenloft.serve_command.welcome import welcome
from tokenloft_apps import database
from tokenloft_apps.adapters import residency
from tokenloft_apps.adapters.services import add_flag_adapter
from tokenloft_apps.batches.dispatcher import BatchDispatcher
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.operations.duties import Duties
from tokenloft_apps.registry.runtime import LoadedModel, Options, Runtime
from tokenloft_apps.registry.services import declare_flag_model
from tokenloft_apps.registry.supervisor import DesiredModel, EngineSpec, Supervisor
from tokenloft_engine import EngineConfig, ModelError
from tokenloft_engine.text.chat import read_template

logger = logging.getLogger(__name__)

_SETTLING_SECONDS = 5.0


class Service:
    def __init__(self, flags: Namespace, runtime: Runtime) -> None:
        """Raises ValueError for flags that cannot work, before anything slow has begun."""
        self._flags, self._runtime = flags, runtime
        self._sweeper: asyncio.Task[None] | None = None
        self._batches: BatchDispatcher | None = None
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
        self._models = [DesiredModel(first_names, EngineSpec(flags.model[0], first_config))]
        self._models += [DesiredModel((source,), EngineSpec(source, self._config)) for source in other_sources]
        runtime.options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})
        self._supervisor = Supervisor(runtime, self._models, self._config)
        self._duties = Duties(runtime, flags.port)

    async def start(self) -> None:
        await self._duties.start()
        for names, spec in self._models:
            await database.write(declare_flag_model, names, spec.source)
        await self._supervisor.start()
        # It is None if the dashboard has unloaded the model, or set it up wrongly.
        first = self._runtime.find(self._models[0].names[0])
        if first:
            await asyncio.to_thread(self._add_flag_adapters, first)
        elif self._adapters:
            logger.error("The adapters given by flag are left out, because their model is not loaded.")
        self._sweeper = asyncio.create_task(residency.keep_sweeping(self._runtime))

        gc.freeze()  # or each full collection would walk all of torch and transformers, and pause every stream
        sys.setswitchinterval(0.001)  # the longest that a step waits for the GIL, each time, beside a busy event loop
        await database.write(welcome, self._flags, first)
        self._runtime.started = True
        self._batches = BatchDispatcher(self._runtime, max_running_lines=self._config.max_num_seqs)

    def drain(self) -> None:
        self._runtime.draining = True

    async def stop(self) -> None:
        if self._batches:
            await self._batches.stop()
        if self._sweeper:
            self._sweeper.cancel()
        self._supervisor.stop()
        await self._runtime.stop()
        await pipeline.wait_until_settled(_SETTLING_SECONDS)
        await self._duties.stop()

    def _add_flag_adapters(self, base: LoadedModel) -> None:
        for kind, text in self._adapters:
            name, _, source = text.partition("=")
            try:
                add_flag_adapter(name, source, base, kind)
            except ApiError as error:
                raise ModelError(f"The adapter {text} cannot be used: {error.message}") from None
