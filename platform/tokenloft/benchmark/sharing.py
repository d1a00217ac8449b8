"""How projects share a Tokenloft server. Each scenario makes its own projects, and archives them."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from tokenloft.benchmark.client import BenchmarkError, Endpoint, percentile
from tokenloft.benchmark.workloads import words

_PROBES, _PROBE_TOKENS = 40, 32
_STEP_TOKENS = 256  # the default of --max-num-batched-tokens
_FLOOD = 48
_WEIGHED_TOKENS = 6000


async def flood(admin: Endpoint) -> str:
    async with _project(admin) as quiet, _project(admin) as flooder:
        idle = await _Idle.measure(quiet)
        async with _backlog(flooder, _FLOOD, 128, 64):
            return idle.compare(f"beside {_FLOOD} streams", await _probe(quiet))


async def background(admin: Endpoint) -> str:
    async with _project(admin) as project:
        idle = await _Idle.measure(project)
        async with _running_batch(project):
            return idle.compare("beside a batch", await _probe(project))


async def weights(admin: Endpoint) -> str:
    """Counts generated tokens, after the first few, while both projects have more requests than the engine runs."""
    tokens = Counter[int]()
    async with (
        _project(admin, 1) as light,
        _project(admin, 3) as heavy,
        _backlog(light, 2 * _FLOOD, 8, 64, partial(tokens.update, [1])) as light_check,
        _backlog(heavy, 2 * _FLOOD, 8, 64, partial(tokens.update, [3])) as heavy_check,
    ):
        for count in _WEIGHED_TOKENS // 4, _WEIGHED_TOKENS:
            tokens.clear()
            while tokens.total() < count:
                await asyncio.sleep(0.1)
                light_check()
                heavy_check()
        return f"weights 1 and 3 got {tokens[1]} and {tokens[3]} tokens: 1 to {tokens[3] / max(1, tokens[1]):.2f}"


SCENARIOS = {"flood": flood, "weights": weights, "background": background}


class _Idle:
    def __init__(self, first_token: float, step: float) -> None:
        self._first_token, self._step = first_token, step

    @classmethod
    async def measure(cls, project: Endpoint) -> "_Idle":
        return cls(await _probe(project), (await project.complete(words(_STEP_TOKENS), 1)).first_token)

    def compare(self, situation: str, first_token: float) -> str:
        return (
            f"p95 time to first token: {self._first_token * 1000:.0f} ms idle, {first_token * 1000:.0f} ms {situation}"
            f"; a full step takes {self._step * 1000:.0f} ms"
        )


async def _probe(project: Endpoint) -> float:
    """The p95 time to first token of short requests, sent one at a time and out of step with the engine."""
    times = []
    for _ in range(_PROBES):
        await asyncio.sleep(random.uniform(0, 0.3))
        times.append((await project.complete(words(_PROBE_TOKENS), 1)).first_token)
    return percentile(times, 0.95)


@asynccontextmanager
async def _project(admin: Endpoint, weight: int = 1) -> AsyncIterator[Endpoint]:
    project = await admin.call("POST", "organization/projects", json={"name": "Benchmark", "weight": weight})
    path = f"organization/projects/{project['id']}"
    try:
        key = await admin.call("POST", f"{path}/api_keys", json={"name": "Benchmark"})
        yield replace(admin, key=key["value"])
    finally:
        await admin.call("POST", f"{path}/archive")


@asynccontextmanager
async def _backlog(
    project: Endpoint, streams: int, prompt_tokens: int, max_tokens: int, on_token: Callable[[], object] = lambda: None
) -> AsyncIterator[Callable[[], None]]:
    """Gives a function that raises if a stream has failed, since the figures would then mean nothing."""

    async def stream() -> None:
        while True:
            await project.complete(words(prompt_tokens), max_tokens, on_token)

    def check() -> None:
        for task in tasks:
            if task.done():
                task.result()

    tasks = [asyncio.create_task(stream()) for _ in range(streams)]
    try:
        yield check
        check()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def _running_batch(project: Endpoint) -> AsyncIterator[None]:
    async def status() -> str:
        return str((await project.call("GET", path))["status"])

    request = {"method": "POST", "url": "/v1/completions"}
    body = {"model": project.model, "max_tokens": 64, "ignore_eos": True}
    lines = (json.dumps(request | {"custom_id": str(n), "body": body | {"prompt": words(128)}}) for n in range(5000))
    upload = {"file": ("benchmark.jsonl", "\n".join(lines).encode())}
    file = await project.call("POST", "files", data={"purpose": "batch"}, files=upload)
    order = {"input_file_id": file["id"], "endpoint": request["url"], "completion_window": "24h"}
    path = f"batches/{(await project.call('POST', 'batches', json=order))['id']}"
    try:
        while await status() == "validating":  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        await asyncio.sleep(2)  # until the server has taken up its lines
        yield
        if (ended := await status()) != "in_progress":
            raise BenchmarkError(f"The batch was {ended} before the measurement had ended.")
    finally:
        if await status() == "in_progress":
            await project.call("POST", f"{path}/cancel")
