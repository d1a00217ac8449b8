"""From a folder or a hub id to a model that is ready to run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tokenloft_engine.checkpoints.checkpoint import Checkpoint, bytes_on_disk
from tokenloft_engine.checkpoints.hub import Progress, fetch_model
from tokenloft_engine.config import EngineConfig
from tokenloft_engine.errors import ModelError
from tokenloft_engine.execution.memory import DeviceMemory, require_room
from tokenloft_engine.models.pooling import Pooling
from tokenloft_engine.models.protocol import Model
from tokenloft_engine.models.registry import ModelRegistry
from tokenloft_engine.models.transformer import Transformer
from tokenloft_engine.text.tokenizer import Tokenizer
from tokenloft_kernels import Backend, BackendError, choose_device, usable_backends
from tokenloft_kernels.selfcheck import first_that_passes


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Tokenizer
    pooling: Pooling
    fingerprint: str  # of the weights: what an adapter is tied to
    generation_defaults: dict[str, Any] = field(
        default_factory=dict
    )  # generation_config.json's, as SamplingParams names them


def load_model(
    source: str | Path,
    config: EngineConfig,
    backend: Backend | None = None,
    progress: Progress | None = None,
    memory: DeviceMemory | None = None,
) -> LoadedModel:
    backends = [backend] if backend else _usable_backends(config)
    folder = fetch_model(source)
    settings = _read_json(folder / "config.json")
    if "quantization_config" in settings:
        raise ModelError(f"{source} is a quantized checkpoint, which is not supported.")
    model_class, generates = _choose_class(settings.get("architectures") or [], folder)
    is_known_type = settings.get("model_type") in CONFIG_MAPPING  # a plugin's may not be
    model_config = (CONFIG_MAPPING[settings["model_type"]] if is_known_type else PreTrainedConfig).from_pretrained(
        folder
    )

    pooling = Pooling.load(folder, causal=model_class.names.head is not None)
    max_length = min(filter(None, [model_class.context_length(model_config), pooling.max_length, config.max_model_len]))
    require_room(bytes_on_disk(folder), settings, config, backends[0], memory)
    backend = backends[0]
    if backend.needs_check:
        with _as_model_error():
            layers = model_class.describe(model_config, max_length).layers
            backend = first_that_passes(backends, [layer.attention for layer in layers])
    checkpoint = Checkpoint(folder, model_class.names.root, progress)
    model = model_class(model_config, checkpoint, backend, max_length, generates)
    if not generates:
        checkpoint.drop(f"{model_class.names.head}.weight")
    fingerprint = checkpoint.finish(model_class.names.unused)
    tokenizer = Tokenizer.load(folder, model.shape.vocab_size, _eos_ids(folder, settings))
    return LoadedModel(model, tokenizer, pooling, fingerprint)


def device_for(config: EngineConfig) -> torch.device:
    with _as_model_error():
        return choose_device(config.device, config.attention_backend)


def _usable_backends(config: EngineConfig) -> list[Backend]:
    with _as_model_error():
        backends = usable_backends(config.attention_backend, config.device, config.dtype, config.quantization)
    for backend in backends:
        backend.graphs = backend.graphs and not config.enforce_eager
    return backends


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        raise ModelError(str(error)) from None


def _choose_class(architectures: list[str], folder: Path) -> tuple[type[Transformer], bool]:
    """The class, and whether it should generate text. A decoder saved without its head only makes embeddings."""
    if not architectures:
        raise ModelError(f"{folder / 'config.json'} names no architecture.")
    known = ModelRegistry.architectures()
    for architecture in architectures:
        if architecture in known:
            return ModelRegistry.resolve(architecture), True
        family = architecture.removesuffix("Model").removesuffix("ForMaskedLM").removesuffix("Text")
        for whole in f"{family}ForCausalLM", f"{family}LMHeadModel", f"{family}Model":
            if family != architecture and whole in known:
                return ModelRegistry.resolve(whole), False
    return ModelRegistry.resolve(architectures[0]), True  # raises, listing the known ones


def _eos_ids(folder: Path, settings: dict[str, Any]) -> list[int]:
    generation = folder / "generation_config.json"
    stated = (each.get("eos_token_id") for each in (settings, _read_json(generation) if generation.is_file() else {}))
    return [token for ids in stated for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{path} is not a JSON object.")
    return settings
