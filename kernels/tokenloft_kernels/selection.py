"""Turns the operator's words for a device, a dtype and a back end into a Backend."""

import logging
from importlib.util import find_spec

import torch

from tokenloft_kernels.backend import Backend, BackendError
from tokenloft_kernels.quantize import QUANTIZATIONS

logger = logging.getLogger(__name__)
BACKENDS = ("auto", "cpu", "reference", "triton", "flash")
_DEVICES = ("auto", "cpu", "cuda")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


def create_backend(
    name: str = "auto", device: str = "auto", dtype: str = "auto", quantization: str | None = None
) -> Backend:
    """The first choice, without the self-check."""
    return usable_backends(name, device, dtype, quantization)[0]


def usable_backends(
    name: str = "auto", device: str = "auto", dtype: str = "auto", quantization: str | None = None
) -> list[Backend]:
    """Best first. There are several only for `auto` on a GPU: see `selfcheck.first_that_passes`."""
    if name not in BACKENDS:
        raise BackendError(f"Unknown attention back end {name!r}: choose from {', '.join(BACKENDS)}.")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype != "auto" and dtype not in _DTYPES:
        raise BackendError(f"Unknown dtype {dtype!r}: choose from auto, {', '.join(_DTYPES)}.")
    if quantization and quantization not in QUANTIZATIONS:
        raise BackendError(f"Unknown quantization {quantization!r}: choose from {', '.join(QUANTIZATIONS)}.")
    place = choose_device(device, name)
    if name == "auto" and place.type == "cuda":
        backends = _backends_for_a_gpu(place, _DTYPES.get(dtype))
    else:
        name = "cpu" if name == "auto" else name
        try:
            backends = [_create(name, place, _DTYPES.get(dtype))]
        except BackendError as error:
            raise BackendError(f"The {name} back end cannot be used: {error}.") from None
    for backend in backends:
        backend.quantization = quantization
    return backends


def choose_device(device: str, backend: str) -> torch.device:
    if device not in _DEVICES:
        hint = " CUDA_VISIBLE_DEVICES picks the GPU." if device.startswith("cuda") else ""
        raise BackendError(f"Device {device!r} is not supported: choose from {', '.join(_DEVICES)}.{hint}")
    if device == "cpu" or (device == "auto" and (backend == "cpu" or not _has_cuda())):
        return torch.device("cpu")
    if not _has_cuda():
        cause = "torch finds no GPU or no driver" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        raise BackendError(f"Device 'cuda' cannot be used: {cause}.")
    return torch.device("cuda")


def _backends_for_a_gpu(device: torch.device, dtype: torch.dtype | None) -> list[Backend]:
    # Whoever built flash-attn wants it. Otherwise ours has smaller pages than torch's copy, and splits long contexts.
    names = ("flash", "triton", "reference") if find_spec("flash_attn") else ("triton", "flash", "reference")
    backends: list[Backend] = []
    for name in names:
        try:
            backends.append(_create(name, device, dtype))
        except BackendError as error:
            if not backends:
                logger.warning("The %s back end cannot be used: %s. FALLING BACK to the next.", name, error)
    return backends


def _create(name: str, device: torch.device, dtype: torch.dtype | None) -> Backend:
    # Imported here so that a back end's own dependencies load only when it is chosen.
    if name == "cpu":
        if device.type != "cpu":
            raise BackendError("it runs only on --device cpu")
        from tokenloft_kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype)

    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16 if _is_ampere() else torch.float16)
    if name == "reference":
        from tokenloft_kernels.reference import ReferenceBackend

        return ReferenceBackend(device, dtype)
    if name == "flash" and not (device.type == "cuda" and _is_ampere()):
        raise BackendError("FlashAttention needs a CUDA device, Ampere or newer")
    try:
        from tokenloft_kernels.gpu.backend import TritonBackend
        from tokenloft_kernels.gpu.flash import FlashBackend
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error})") from None
    return (FlashBackend if name == "flash" else TritonBackend)(device, dtype)


def _has_cuda() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()  # a build for AMD GPUs says "cuda" too


def _is_ampere() -> bool:
    """Or newer: the first with bfloat16 in hardware."""
    return torch.cuda.get_device_capability() >= (8, 0)
