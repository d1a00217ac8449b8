"""The engines of this process, and whether it is fit to serve."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from tokenloft_apps.errors import ApiError
from tokenloft_engine import EngineConfig

if TYPE_CHECKING:  # imported late, so that commands which serve nothing never load torch
    from tokenloft_engine import Engine, EngineLoop

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    log_requests: bool = False
    max_queued_requests: int = 1024  # for each project, running ones included


@dataclass(eq=False)
class BaseModel:
    names: tuple[str, ...]  # the first is the one that the ledger uses
    source: str
    engine: "Engine"
    created: int = field(default_factory=lambda: int(time.time()))
    open_requests: int = 0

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


def unavailable(message: str, code: str) -> ApiError:
    return ApiError(503, message, code=code, headers={"retry-after": "2"})


class Runtime:
    def __init__(self) -> None:
        self.options = Options()
        self.models: Sequence[BaseModel] = ()  # replaced, never changed, because other threads read it
        self.started = self.draining = False
        self._loop: EngineLoop | None = None

    @property
    def alive(self) -> bool:
        return self._loop is None or self._loop.alive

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

    def find(self, name: str) -> BaseModel | None:
        return next((model for model in self.models if name in model.names), None)

    async def load(self, names: Sequence[str], source: str, config: EngineConfig) -> BaseModel:
        """Raises ModelError with the reason, and then has changed nothing."""
        engine = await _in_daemon_thread(lambda: _load_engine(source, config))
        if self._loop is None:
            from tokenloft_engine import EngineLoop

            self._loop = EngineLoop()
        model = BaseModel(tuple(names), source, engine)
        self.models = (*self.models, model)
        return model

    async def stop(self) -> None:
        """Requests that are still running end with an error."""
        self.draining = True
        if self._loop:
            await self._loop.stop()


def _load_engine(source: str, config: EngineConfig) -> "Engine":
    from tokenloft_engine import Engine

    logger.info("Loading %s", source)
    engine = Engine.load(source, config)
    engine.warm_up()
    if engine.model.generates:
        engine.grammars.prepare()
        if engine.chat_template.is_plain:
            logger.warning("%s has no chat template, so chat uses a plain one. Set --chat-template.", source)
    backend, cache = engine.model.backend, engine.stats().kv_tokens
    logger.info("Loaded %s: %s back end, context %d, KV cache %d", source, backend.name, engine.max_model_len, cache)
    return engine


async def _in_daemon_thread(work: Callable[[], Result]) -> Result:
    """Unlike a pool's thread, it does not keep the process from ending in the middle of a download."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="model-loader", daemon=True).start()
    return await asyncio.wrap_future(future)


runtime = Runtime()
