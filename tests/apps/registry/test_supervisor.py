"""The supervisor with real engines on tiny models. tests/browser has it in real servers."""

import asyncio
import shutil
import threading
import weakref

import pytest

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import targets
from tokenloft_apps.registry import engines, services
from tokenloft_apps.registry.desired import DesiredModel, EngineSpec, ReplicaConfig
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.registry.supervisor import Supervisor
from tokenloft_apps.tenants.caller import Caller
from tokenloft_engine import EngineConfig, ModelError, OutOfRoomError
from tokenloft_engine.execution.memory import memory_of

CONFIG = EngineConfig(device="cpu", attention_backend="reference", kv_cache_tokens=512)
CALLER = Caller("key", "project")


@pytest.fixture
async def start(project, checkpoints, runtime):
    supervisors = []

    async def start(source=None):
        source = str(source or checkpoints("llama"))
        await database.write(services.declare_flag_model, ["m"], source)
        supervisors.append(
            Supervisor(runtime, ReplicaConfig((DesiredModel(("m",), EngineSpec(source, CONFIG)),), CONFIG))
        )
        await supervisors[-1].start()
        runtime.started = True
        return supervisors[-1]

    yield start
    for supervisor in supervisors:
        supervisor.stop()
    await runtime.stop()


@pytest.fixture
def change(manage):
    async def change(path, **body):
        reply = await asyncio.to_thread(manage, "POST", f"models{path}", body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return change


async def until(probe):
    async with asyncio.timeout(60):
        while not probe():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def settled(name):
    await until(lambda: services.status_of(name)["status"] != "loading")
    return services.status_of(name)


async def refusal(name, caller=CALLER):
    with pytest.raises(ApiError) as raised:
        await targets.resolve(caller, name)
    return raised.value.status


async def test_a_load_shows_its_progress_and_can_be_called_off(start, change, checkpoints, monkeypatch):
    await start()
    halfway, go_on, stopped = threading.Event(), threading.Event(), threading.Event()
    build = engines._build

    def paused_halfway(folder, config, report):
        def watch(stage, progress):
            report(stage, progress)
            if progress and progress > 0.5:
                halfway.set()
                go_on.wait()

        try:
            return build(folder, config, watch)
        except ModelError:
            stopped.set()
            raise

    monkeypatch.setattr(engines, "_build", paused_halfway)
    assert (await change("", name="new", source=str(checkpoints("gpt2"))))["status"] == "loading"
    await until(halfway.is_set)
    status = services.status_of("new")
    assert (status["stage"], 0.5 < status["progress"] < 1) == ("reading weights", True)
    assert await refusal("new") == 503
    assert await refusal("new", Caller("key", "project", deny_list=frozenset(["new"]))) == 404
    assert (await targets.resolve(CALLER, None)).name == "m"

    assert (await change("/new", enabled=False))["status"] == "disabled"
    go_on.set()
    await until(stopped.is_set)
    assert await refusal("new") == 404


async def test_settings_reload_the_model_and_names_and_prices_do_not(start, runtime, change):
    await start()
    before = runtime.find("m")
    assert (await change("/m", aliases=["other"], prices={"input": 1}))["status"] == "ready"
    assert runtime.find("other") is before

    assert (await change("/m", max_model_len=32, dtype="bfloat16", chat_template="{{ 6 * 7 }}"))["status"] == "loading"
    assert runtime.find("m")
    assert (await settled("m"))["status"] == "ready"
    engine = runtime.find("other").engine
    assert (engine.max_model_len, str(engine.model.backend.dtype)) == (32, "torch.bfloat16")
    assert engine.chat_template.render([{"role": "user", "content": "Hi"}]) == "42"


async def test_a_failed_reload_leaves_the_model_serving_and_cannot_stop_the_next_start(start, runtime, change):
    supervisor = await start()
    before = runtime.find("m")
    await change("/m", chat_template="{% if %}")
    assert "error in line 1" in (await settled("m"))["reason"]
    assert runtime.find("m") is before

    supervisor.stop()
    await start()
    assert (services.status_of("m")["status"], runtime.models) == ("failed", ())
    await change("/m", chat_template=None)
    assert (await settled("m"))["status"] == "ready"


async def test_a_flag_that_cannot_load_stops_the_start(start):
    with pytest.raises(ModelError, match="no folder"):
        await start("/no/such/folder")


async def test_failures_name_their_cause_and_disturb_no_other(
    start, runtime, change, checkpoints, tmp_path, monkeypatch
):
    await start()
    before, folder = runtime.find("m"), shutil.copytree(checkpoints("gpt2"), tmp_path / "model")
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:1000])
    await change("", name="new", source=str(folder))
    assert "model.safetensors" in (await settled("new"))["reason"]
    assert await refusal("new") == 404

    (folder / "model.safetensors").write_bytes(weights)
    with monkeypatch.context() as patched:
        patched.setattr(memory_of("cpu"), "_free", lambda: len(weights) // 2)
        await change("/new", reload=True)
        assert "would not fit" in (await settled("new"))["reason"]
    await change("/new", reload=True)
    assert (await settled("new"))["status"] == "ready"
    assert runtime.models[0] is before


async def test_unloading_waits_for_open_requests_and_then_drops_the_engine(start, runtime, change):
    await start()
    engine = weakref.ref(runtime.find("m").engine)
    with runtime.find("m").in_use():
        await change("/m", enabled=False)
        assert await refusal("m") == 404
        await asyncio.sleep(0.3)
        assert services.status_of("m")["stage"] == "draining"
    await until(lambda: services.status_of("m")["stage"] is None)
    assert engine() is None


async def test_a_reload_that_does_not_fit_beside_the_old_engine_takes_its_place(start, runtime, change, monkeypatch):
    await start()
    old, build = weakref.ref(runtime.find("m").engine), engines._build

    def room_for_one(*arguments):
        if old():
            raise OutOfRoomError("It would not fit.")
        return build(*arguments)

    monkeypatch.setattr(engines, "_build", room_for_one)
    await change("/m", reload=True)
    assert (await settled("m"))["status"] == "ready"


async def test_another_replicas_changes_arrive_but_not_its_flags(start, runtime, checkpoints):
    await start()
    await database.write(services.declare_flag_model, ["theirs"], str(checkpoints("gpt2")))
    await database.write(lambda: ServedModel.objects.create(name="new", source=str(checkpoints("gpt2"))))
    await until(lambda: runtime.find("new"))
    assert list(runtime.statuses) == ["m", "new"]
