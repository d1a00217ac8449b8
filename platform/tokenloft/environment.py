"""Reads the environment so that a wrong value is reported by its variable's name."""

import math
import os
from typing import TypeVar

from django.core.exceptions import ImproperlyConfigured

Number = TypeVar("Number", int, float)

_ON, _OFF = ("true", "on", "ok", "yes", "y", "1"), ("false", "off", "no", "n", "0")


def text(name: str, default: str = "") -> str:
    """An empty variable counts as unset. Not django-environ's `str`, which reads a leading "$" as a variable's name."""
    return os.environ.get(name, "").strip() or default


def switch(name: str, default: bool) -> bool:
    if not (word := text(name).lower()):
        return default
    if word not in _ON + _OFF:
        raise ImproperlyConfigured(f"{name} must be true or false, and is {word!r}.")
    return word in _ON


def number(name: str, default: Number, *, least: float = 0) -> Number:
    """Of the default's type. An empty variable counts as unset."""
    written = text(name)
    try:
        value = type(default)(written) if written else default
        if least <= value < math.inf:
            return value
    except ValueError:
        pass
    kind = "a whole number" if isinstance(default, int) else "a number"
    raise ImproperlyConfigured(f"{name} must be {kind}, at least {least:g}, and is {written!r}.")
