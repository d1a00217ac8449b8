"""Makes an engine beside those that are serving, and gives its memory back when it is no longer wanted."""

import asyncio
import ctypes
import gc
import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tokenloft_engine import EngineConfig, ModelError

if TYPE_CHECKING:
    from tokenloft_engine import Engine

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
Report = Callable[[str, float | None], None]  # a stage, and how much of it is done

_importing = threading.Lock()  # torch and transformers cannot be imported by two threads at once
_building = threading.Lock()  # one at a time, or two models would both count on the same free memory


async def load(source: str, config: EngineConfig, report: Report) -> "Engine":
    """Raises ModelError with the reason. If it is cancelled, the work stops at its next report."""
    abandoned = threading.Event()

    def report_or_stop(stage: str, progress: float | None) -> None:
        if abandoned.is_set():
            raise ModelError("The model is no longer wanted.")
        report(stage, progress)

    try:
        return await _in_daemon_thread(partial(_load, source, config, report_or_stop))
    finally:
        abandoned.set()


def give_back(engine: "weakref.ref[Engine] | None" = None) -> None:
    """Returns to the system what dropped engines held. `engine` is one that should now be gone."""
    from tokenloft_engine.execution.memory import reclaim

    reclaim()
    if engine and engine():  # it was there at start-up, which froze all objects out of the collector's sight
        gc.unfreeze()
        reclaim()
        gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed memory until it is asked
        trim(0)


def _load(source: str, config: EngineConfig, report: Report) -> "Engine":
    with _importing:
        import_module("tokenloft_engine.engine")
    from tokenloft_engine.checkpoints.hub import fetch_model

    logger.info("Loading %s", source)
    try:
        report("fetching", None)
        folder = fetch_model(source, lambda done, total: report("downloading", done / max(total, 1)))
        report("waiting for its turn", None)
        with _building:
            engine = _build(folder, config, report)
    except ModelError as error:
        failure = type(error)(str(error))  # without the traceback, which holds the weights read so far
    except Exception as error:  # a checkpoint can be wrong in more ways than the engine knows
        logger.exception("Loading %s failed", source)
        failure = ModelError(f"{type(error).__name__}: {str(error)[:500]}")
    else:
        if engine.generates and engine.chat_template.is_plain:
            logger.warning("%s has no chat template, so chat uses a plain one. Set --chat-template.", source)
        sizes = engine.max_model_len, engine.stats().kv_tokens
        logger.info("Loaded %s: %s back end, context %d, KV cache %d", source, engine.backend_name, *sizes)
        return engine
    give_back()
    raise failure


def _build(folder: Path, config: EngineConfig, report: Report) -> "Engine":
    from tokenloft_engine import Engine

    report("reading weights", 0.0)
    engine = Engine.load(folder, config, lambda done, total: report("reading weights", done / max(total, 1)))
    report("warming up", None)
    engine.warm_up()
    if engine.generates:
        engine.grammars.prepare()
    report("warming up", 1.0)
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
