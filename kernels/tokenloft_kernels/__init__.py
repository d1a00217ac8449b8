"""The operations of a transformer behind one interface, and the back ends that implement it."""

from tokenloft_kernels.backend import (
    Activation,
    AttentionSpec,
    Backend,
    BackendError,
    Forward,
    KVCache,
    Lora,
    LoraSlots,
    Matrix,
    NormSpec,
    Rotary,
    Truncation,
)
from tokenloft_kernels.plan import Plan, Span
from tokenloft_kernels.selection import BACKENDS, create_backend, usable_backends

__all__ = [
    "BACKENDS",
    "Activation",
    "AttentionSpec",
    "Backend",
    "BackendError",
    "Forward",
    "KVCache",
    "Lora",
    "LoraSlots",
    "Matrix",
    "NormSpec",
    "Plan",
    "Rotary",
    "Span",
    "Truncation",
    "create_backend",
    "usable_backends",
]
