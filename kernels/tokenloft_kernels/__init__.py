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
from tokenloft_kernels.selection import BACKENDS, choose_device, create_backend, usable_backends
from tokenloft_kernels.transfer import Download, Ticket, Upload

__all__ = [
    "BACKENDS",
    "Activation",
    "AttentionSpec",
    "Backend",
    "BackendError",
    "Download",
    "Forward",
    "KVCache",
    "Lora",
    "LoraSlots",
    "Matrix",
    "NormSpec",
    "Plan",
    "Rotary",
    "Span",
    "Ticket",
    "Truncation",
    "Upload",
    "choose_device",
    "create_backend",
    "usable_backends",
]
