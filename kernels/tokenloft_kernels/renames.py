"""Keeps released attributes and keyword arguments working after a rename.

The modules named `compat` list the old names. Nothing else in the project uses them.
"""

import inspect
from collections.abc import Callable
from functools import reduce, wraps
from operator import attrgetter
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def keep_attributes(cls: type, **paths: str) -> None:
    """Each old attribute reads and writes the one at a dotted path, such as `qkv="mixer.qkv"`."""
    assign: Callable[[Any, str, Any], None] = cls.__setattr__  # type: ignore[assignment]

    # Not a property's setter, because torch's modules store their children without consulting one.
    def assign_by_old_name(owner: Any, name: str, value: Any) -> None:
        if name in paths:
            *parents, last = paths[name].split(".")
            setattr(reduce(getattr, parents, owner), last, value)
        else:
            assign(owner, name, value)

    for old, path in paths.items():
        setattr(cls, old, property(attrgetter(path)))
    cls.__setattr__ = assign_by_old_name  # type: ignore[method-assign, assignment]


def with_old_keywords(function: Function, **new_names: str) -> Function:
    """`function`, also taking each of these keyword arguments by its old name."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for old in keywords.keys() & new_names.keys():
            keywords[new_names[old]] = keywords.pop(old)
        return function(*args, **keywords)

    # Tools that check a call against a signature are shown the released one.
    signature, old_names = inspect.signature(function), {new: old for old, new in new_names.items()}
    parameters = [each.replace(name=old_names.get(name, name)) for name, each in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]
