"""Every name of every release is still there, and takes the calls that it took then."""

import functools
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.releases import interface, record_interface
from tokenloft_engine import Engine, EngineConfig


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*/interface.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def break_in_call(released, function):
    """How a call that fitted the `released` parameters could fail on `function`, or None if none can."""
    signature, words = inspect.signature(function), released.split()
    required = [word for word in words if not word.endswith("=") and not word.startswith(("...", "**"))]
    named = [word for word in words if not word.startswith(("...", "**"))]
    for given in required, named:
        positional = [word.strip("=") for word in given if not word.startswith("*")]
        keywords = {word.strip("*="): word.strip("*=") for word in given if word.startswith("*")}
        receiver = positional[:1] if positional[:1] in (["self"], ["_cls"]) else []
        try:
            by_position = signature.bind(*positional, **keywords)
            by_name = signature.bind(*receiver, **{name: name for name in positional[len(receiver) :]}, **keywords)
        except TypeError as error:
            return f"took ({released}), and now: {error}"
        takes_anything = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
        if by_position.arguments != by_name.arguments and not takes_anything:
            return f"took ({released}), and now takes ({interface.parameters_of(function)})"
    return None


def break_in_name(path, parameters):
    module, _, dotted = path.partition(":")
    *owners, name = dotted.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        value = None if name in interface.fields_of(owner) else getattr(owner, name)
    except (ImportError, AttributeError) as error:
        return str(error)
    return None if parameters is None else break_in_call(parameters, value)


def test_names_and_parameters(released):
    breaks = {path: break_in_name(path, parameters) for path, parameters in released["names"].items()}
    assert not (found := [f"{path}: {how}" for path, how in breaks.items() if how]), "\n".join(found)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=3, *, c=2, e=4: 0, False),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_the_comparison_tells_additions_from_breaks(now, breaks):
    assert bool(break_in_call("a b= *c=", now)) == breaks


@pytest.mark.parametrize("module", ["tokenloft_engine", "tokenloft_kernels", "tokenloft.asgi"])
def test_star_imports(released, module):
    names = {path.partition(":")[2] for path in released["names"] if path.startswith(f"{module}:")}
    assert {name for name in names if "." not in name} <= set(pkgutil.resolve_name(module).__all__)


def test_attributes_of_a_loaded_engine(released, checkpoints):
    engine = Engine.load(checkpoints("llama"), EngineConfig(kv_cache_tokens=256))
    paths = [(path, name) for path, names in released["attributes"].items() for name in names]
    assert [f"{path}.{name}" for path, name in paths if not hasattr(interface.reach(engine, path), name)] == []


def test_commands_and_flags(released):
    now = record_interface.command_options()
    flags = [(command, flag) for command, listed in released["commands"].items() for flag in listed]
    assert [(command, flag) for command, flag in flags if flag not in now.get(command, ())] == []


def test_celery_tasks(released):
    assert set(released["tasks"]) - set(record_interface.task_names()) == set()


def test_management_routes(released):
    assert set(released["operations"]) - set(record_interface.operations()) == set()
