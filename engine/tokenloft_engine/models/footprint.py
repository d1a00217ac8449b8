"""Refuses a model whose weights cannot fit, before the system would end the process for trying."""

from typing import Any

from tokenloft_engine.capacity import free_memory
from tokenloft_engine.card import card_of
from tokenloft_engine.config import EngineConfig
from tokenloft_engine.errors import OutOfRoomError
from tokenloft_kernels import Backend

_HALF_WIDTH = ("bfloat16", "float16", "half")
_MARGIN = 1.1  # for the tensor that is being converted, and for a step's activations


def require_room(bytes_on_disk: int, settings: dict[str, Any], config: EngineConfig, backend: Backend) -> None:
    """`settings` is config.json, which says how wide the stored weights are."""
    stored = 2 if (settings.get("dtype") or settings.get("torch_dtype")) in _HALF_WIDTH else 4
    held = backend.dtype.itemsize
    if config.quantization:
        held = 1
    elif backend.name == "cpu":  # its kernels widen each weight as they read it
        held = 2 if config.dtype in _HALF_WIDTH else stored
    needed = bytes_on_disk * held / stored * _MARGIN
    if card := card_of(backend.device):
        card.make_room(int(needed), config)
    elif needed > (free := free_memory()):
        raise OutOfRoomError(
            f"The model would not fit in memory: it needs about {needed / 2**30:.1f} GiB, "
            f"and {free / 2**30:.1f} GiB are free."
        )
