"""Lists the public Python interface as plain data, so that a release's list can be compared with today's code."""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
from enum import Enum

PACKAGES = ("tokenloft_engine", "tokenloft_kernels")  # public through their `__all__`
MODULES = ("tokenloft.cli", "tokenloft.settings", "tokenloft.asgi", "tokenloft.celery", "tokenloft_engine.batch")
MODELS = "tokenloft_engine.models"  # every module in it is public

# Objects that a program reaches from a loaded engine. Their attributes exist only on instances.
OBJECTS = (
    "engine",
    "engine.tokenizer",
    "engine.model",
    "engine.model.backend",
    "engine.model.tokens",
    "engine.model.head",
    "engine.model.head.projection",
    "engine.model.final_norm",
    "engine.model.layers.0",
    "engine.model.layers.0.qkv",
)
_CALLED_BY_PYTHON = ("__init__", "__contains__", "__aiter__")


def list_names():
    """Maps "module:name" and "module:Class.member" to a function's parameters, or to None for any other name."""
    models = [f"{MODELS}.{each.name}" for each in pkgutil.iter_modules(importlib.import_module(MODELS).__path__)]
    names = {}
    for module in map(importlib.import_module, [*PACKAGES, *MODULES, *models]):
        for name in getattr(module, "__all__", None) or _defined_in(module):
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            names[path] = parameters_of(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                names |= {f"{path}.{member}": listed for member, listed in _members_of(value).items()}
    return names


def list_attributes(engine):
    """Maps each of OBJECTS to its public instance attributes, which include a module's submodules."""
    attributes = {}
    for path in OBJECTS:
        held = vars(reach(engine, path))
        attributes[path] = sorted(name for name in [*held, *held.get("_modules", ())] if not name.startswith("_"))
    return attributes


def reach(engine, path):
    return functools.reduce(getattr, path.split(".")[1:], engine)


def parameters_of(function):
    """Such as "self x out= *bias= **options": `*` marks a keyword-only parameter, and `=` a default."""
    marks = {"VAR_POSITIONAL": "...", "KEYWORD_ONLY": "*", "VAR_KEYWORD": "**"}
    return " ".join(
        f"{marks.get(each.kind.name, '')}{each.name}{'' if each.default is each.empty else '='}"
        for each in inspect.signature(function).parameters.values()
    )


def fields_of(cls):
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _defined_in(module):
    """The names that the module's own source defines. What it merely imports is not part of the interface."""
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [node.name] if hasattr(node, "name") else [each.id for each in targets if isinstance(each, ast.Name)]
        yield from (name for name in names if not name.startswith("_"))


def _members_of(cls):
    """Its own members. Those that it inherits are listed under the class that defines them."""
    members = dict.fromkeys(fields_of(cls))
    for name in cls.__members__ if issubclass(cls, Enum) else vars(cls):
        if not name.startswith("_") or name in _CALLED_BY_PYTHON:
            value = getattr(cls, name)
            members[name] = parameters_of(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
    if hasattr(cls, "_fields"):
        members["__new__"] = parameters_of(cls.__new__)
    return members
