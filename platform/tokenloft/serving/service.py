"""A server's life: what it loads before it is ready, and what it settles before it exits."""

import asyncio
import gc
import sys
from argparse import Namespace
from dataclasses import fields, replace

from tokenloft.serving.flags import ENGINE_FLAGS
from tokenloft.serving.welcome import welcome
from tokenloft_apps import database
from tokenloft_apps.adapters import residency
from tokenloft_apps.adapters.services import add_flag_adapter
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.inference.runtime import Options, runtime
from tokenloft_apps.registry.services import declare_flag_model, report_status
from tokenloft_apps.usage import background
from tokenloft_engine import EngineConfig, ModelError
from tokenloft_engine.text.chat import read_template

_SETTLING_SECONDS = 5.0


class Service:
    def __init__(self, flags: Namespace) -> None:
        """Raises ValueError for flags that cannot work, before anything slow has begun."""
        self._flags = flags
        self._sweeper: asyncio.Task[None] | None = None
        self._models = [(flags.served_model_name or flags.model[:1], flags.model[0])]
        self._models += [([source], source) for source in flags.model[1:]]
        names = [name for each, _ in self._models for name in each]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two models would answer to the name {twice[0]!r}.")

        self._adapters = [("lora", text) for text in flags.lora_modules] + [
            ("prompt", text) for text in flags.prompt_adapters
        ]
        if malformed := [text for _, text in self._adapters if "=" not in text]:
            raise ValueError(f"An adapter is given as name=path, not as {malformed[0]!r}.")

        config = EngineConfig(**{flag.key: getattr(flags, flag.key) for flag in ENGINE_FLAGS})
        self._config = replace(
            config,
            chat_template=config.chat_template and read_template(config.chat_template),
            kv_memory_fraction=config.kv_memory_fraction / len(self._models),
        )
        runtime.options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})

    async def start(self) -> None:
        await background.start()
        for index, (names, source) in enumerate(self._models):
            await database.write(declare_flag_model, names, source, "loading")
            await runtime.load(names, source, replace(self._config, chat_template=None) if index else self._config)
            report_status(names[0], "ready")
        for kind, text in self._adapters:
            name, _, source = text.partition("=")
            try:
                await asyncio.to_thread(add_flag_adapter, name, source, runtime.models[0], kind)
            except ApiError as error:
                raise ModelError(f"The adapter {text} cannot be used: {error.message}") from None
        self._sweeper = asyncio.create_task(residency.keep_sweeping())

        gc.freeze()  # or each full collection would walk all of torch and transformers, and pause every stream
        sys.setswitchinterval(0.001)  # the longest that a step waits for the GIL, each time, beside a busy event loop
        await database.write(welcome, self._flags, runtime.models[0])
        runtime.started = True

    def drain(self) -> None:
        runtime.draining = True

    async def stop(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await runtime.stop()
        await pipeline.wait_until_settled(_SETTLING_SECONDS)
        await background.stop()
