"""The files that PEFT's save_pretrained writes."""

import hashlib
import io
from pathlib import Path

from tokenloft_engine.errors import AdapterError

CONFIG_FILE, WEIGHTS_FILE, PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def read_folder(folder: Path) -> tuple[bytes, bytes]:
    """The config, and the weights as safetensors."""
    try:
        config = (folder / CONFIG_FILE).read_bytes()
        if (folder / PICKLE_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file():
            return config, convert_pickle((folder / PICKLE_FILE).read_bytes())
        return config, (folder / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise AdapterError(f"Cannot read {error.filename}: {error.strerror}.") from None


def convert_pickle(data: bytes) -> bytes:
    """To safetensors. This unpickles, if only tensors: keep it from strangers' files."""
    import safetensors.torch
    import torch

    try:
        tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    except Exception:
        raise AdapterError(f"{PICKLE_FILE} is damaged, or holds more than tensors.") from None


def content_digest(config: bytes, weights: bytes) -> str:
    return hashlib.sha256(hashlib.sha256(config).digest() + hashlib.sha256(weights).digest()).hexdigest()
