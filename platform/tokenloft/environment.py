"""Reads the environment so that a wrong value is reported by its variable's name."""

import math
import os
from typing import TypeVar

from django.core.exceptions import ImproperlyConfigured

Number = TypeVar("Number", int, float)


def number(name: str, default: Number, *, least: float = 0) -> Number:
    """Of the default's type. An empty variable counts as unset."""
    text = os.environ.get(name, "").strip()
    try:
        value = type(default)(text) if text else default
        if least <= value < math.inf:
            return value
    except ValueError:
        pass
    kind = "a whole number" if isinstance(default, int) else "a number"
    raise ImproperlyConfigured(f"{name} must be {kind}, at least {least:g}, and is {text!r}.")
