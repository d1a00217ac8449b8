"""How the loop shares its thread between engines when some have only background work."""

import gc
import threading
import weakref
from functools import partial
from itertools import groupby

from tests.e2e.server import eventually
from tests.engine.conftest import greedy_request, load
from tests.engine.test_loop import loop, outputs_of  # noqa: F401


def record_steps(engine, name, steps):
    real_step = engine.step
    engine.step = lambda: steps.append(name) or real_step()


async def test_background_work_on_another_engine_takes_no_turn(loop, engine, checkpoints):  # noqa: F811
    other, steps = load(checkpoints("gpt2")), []
    record_steps(engine, "wanted now", steps)
    record_steps(other, "background", steps)
    together = threading.Event()
    loop.call(together.wait)
    background = loop.submit(other, [greedy_request("a", (9,), 20, background=True)])
    wanted_now = loop.submit(engine, [greedy_request("b", (9,), 20)])
    together.set()
    await outputs_of(wanted_now)
    await outputs_of(background)
    assert [name for name, _ in groupby(steps)] == ["wanted now", "background"]


async def test_an_idle_loop_lets_go_of_an_engine(loop, checkpoints):  # noqa: F811
    engine = load(checkpoints("gpt2"))
    await outputs_of(loop.submit(engine, [greedy_request("a", (9,))]))
    loop.call(partial(engine.retire_adapter, "any"))
    is_there = weakref.ref(engine)
    del engine
    eventually(lambda: gc.collect() is not None and not is_there(), 20)
