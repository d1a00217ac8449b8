"""The files that PEFT's save_pretrained writes."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from tokenloft_engine.errors import AdapterError

CONFIG_FILE, WEIGHTS_FILE, PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def read_tensors(data: bytes) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(data)
    except Exception as error:  # a damaged header fails in many ways
        raise AdapterError(f"{WEIGHTS_FILE} is damaged or cut short: {error}") from None


def read_folder(folder: Path) -> tuple[bytes, bytes]:
    """The config, and the weights as safetensors. This unpickles, if only tensors: keep it from strangers' files."""
    try:
        config = (folder / CONFIG_FILE).read_bytes()
        if (folder / WEIGHTS_FILE).is_file() or not (folder / PICKLE_FILE).is_file():
            return config, (folder / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise AdapterError(f"Cannot read {error.filename}: {error.strerror}.") from None
    try:
        tensors = torch.load(folder / PICKLE_FILE, map_location="cpu", weights_only=True)
        return config, safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    except Exception:
        raise AdapterError(f"{PICKLE_FILE} is damaged, or holds more than tensors.") from None
