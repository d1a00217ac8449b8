"""Hashes a checkpoint's tensors on several threads, while the thread that loads them packs them."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_WAITING_BYTES = 1 << 30  # a tensor stays in memory until it is hashed


class Digests:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="checkpoint-hasher")
        self._waiting: deque[tuple[str, Future[bytes], int]] = deque()
        self._waiting_bytes = 0
        self._done: dict[str, bytes] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """The caller must not change the tensor."""
        data = tensor.reshape(-1).view(torch.uint8).numpy().data
        self._waiting.append((name, self._threads.submit(lambda: hashlib.sha256(data).digest()), tensor.nbytes))
        self._waiting_bytes += tensor.nbytes
        while self._waiting_bytes > _WAITING_BYTES:
            self._collect_oldest()

    def all(self) -> dict[str, bytes]:
        while self._waiting:
            self._collect_oldest()
        return self._done

    def _collect_oldest(self) -> None:
        name, digest, size = self._waiting.popleft()
        self._done[name] = digest.result()
        self._waiting_bytes -= size
