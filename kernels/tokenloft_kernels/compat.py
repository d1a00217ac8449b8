"""The names that this package was released with, where it now has better ones."""

import inspect
from typing import Any

from tokenloft_kernels.backend import Backend
from tokenloft_kernels.metadata import AttentionMetadata
from tokenloft_kernels.renames import keep_attributes, with_old_keywords

Plan = AttentionMetadata

_METHODS = {"weigh": "probabilities", "draw": "sample"}


def _keep_backend_names(cls: Any) -> None:
    """Runs for every back end, so that one which defines a method under either name has it under both."""
    for old, new in _METHODS.items():
        if method := vars(cls).get(old) or vars(cls).get(new):
            setattr(cls, old, method)
            setattr(cls, new, method)
    for name in {"rotate", "attend", "capture"} & vars(cls).keys():
        if "metadata" in inspect.signature(method := vars(cls)[name]).parameters:
            setattr(cls, name, with_old_keywords(method, plan="metadata"))


keep_attributes(AttentionMetadata, cache_slots="slot_mapping")
_keep_backend_names(Backend)
Backend.__init_subclass__ = classmethod(_keep_backend_names)  # type: ignore[method-assign, assignment]
