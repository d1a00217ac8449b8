"""A model's weights on disk, read one tensor at a time."""

import hashlib
import json
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloft_engine.checkpoints.hub import Progress
from tokenloft_engine.errors import ModelError
from tokenloft_kernels import Weight

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_HEAD = "lm_head.weight"
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Checkpoint:
    """Knows which tensors have been taken, so that none is missing and none is left over unnoticed."""

    def __init__(self, folder: Path, root: str, progress: Progress | None = None) -> None:
        self._folder, self._root, self._progress = folder, root, progress
        self._bytes_taken, self._bytes = 0, bytes_on_disk(folder)
        self._readers = {self._key(name): read for path in _weight_files(folder) for name, read in _open(path)}
        self._digests: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._readers

    def has_module(self, name: str) -> bool:
        return name in self or f"{name}.weight" in self

    def take(self, name: str, *shape: int) -> Tensor:
        return self._taken(name, self.peek(name, *shape))

    def matrix(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        """A linear layer's weight, in the format in which it is stored. `transposed`: stored [inputs, outputs]."""
        name = f"{module}.weight"
        return self.take(name, inputs, outputs).T if transposed else self.take(name, outputs, inputs)

    def matrices(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> Iterable[Weight]:
        """Each expert's weight, from a tensor that holds them all."""
        return self.take(name, count, inputs, outputs).mT if transposed else self.take(name, count, outputs, inputs)

    def peek(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise ModelError(f"The checkpoint in {self._folder} lacks the weight {name}.")
        tensor = self._readers[self._key(name)]()
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}.")
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ModelError(f"{name} is {tensor.dtype}: quantized checkpoints are not supported.")
        return tensor

    def drop(self, name: str) -> None:
        self._readers.pop(self._key(name), None)

    def finish(self, unused: str) -> str:
        """Checks that all was taken, and returns a fingerprint of it that does not depend on the sharding."""
        if left := sorted(name for name in self._readers.keys() - self._digests if not re.search(unused, name)):
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise ModelError(f"The checkpoint in {self._folder} has unexpected weights: {', '.join(left[:5])}{more}.")
        self._readers.clear()
        return hashlib.sha256(
            b"".join(name.encode() + self._digests[name] for name in sorted(self._digests))
        ).hexdigest()

    def read_all(self, unused: str) -> tuple[str, torch.dtype]:
        """For a model that reads the files by itself: the fingerprint, and the type of most of the weights."""
        sizes = Counter[torch.dtype]()
        for name, read in self._readers.items():
            if not re.search(unused, name):
                tensor = self._taken(name, read())
                sizes[tensor.dtype] += tensor.nbytes
        if list(self._digests.values()).count(self._digests.get(_HEAD, b"")) > 1:  # a copy of the tied embeddings
            del self._digests[_HEAD], self._readers[_HEAD]
        if not sizes or not (stored := sizes.most_common()[0][0]).is_floating_point or stored.itemsize < 2:
            raise ModelError(f"The checkpoint in {self._folder} holds no weights of 16 or 32 bits.")
        return self.finish(unused), stored

    def _taken(self, name: str, tensor: Tensor) -> Tensor:
        self._digests[self._key(name)] = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest()
        self._bytes_taken += tensor.nbytes
        if self._progress:
            self._progress(min(self._bytes_taken, self._bytes), self._bytes)
        return tensor

    def _key(self, name: str) -> str:
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        return name.removeprefix(f"{self._root}.")


def bytes_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in _weight_files(folder) if path.is_file())


def _weight_files(folder: Path) -> list[Path]:
    for name in _FILE_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise ModelError(f"{folder} has no {' or '.join(_FILE_NAMES)}, whole or sharded.")


def _open(path: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
            yield from ((name, partial(_read_one, path, name)) for name in names)
        else:
            with path.open("rb") as raw:
                zipped = raw.read(2) == b"PK"  # only that format can be mapped
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
            yield from ((name, tensor.detach) for name, tensor in tensors.items())
    except pickle.UnpicklingError:
        raise ModelError(f"{path} holds more than tensors, or is damaged, so it was not loaded.") from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None


def _read_one(path: Path, name: str) -> Tensor:
    # Opened each time, because the pages of a file that stays mapped would double the memory in use while loading.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
        return tensor
