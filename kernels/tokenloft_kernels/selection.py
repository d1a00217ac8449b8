"""Turns the operator's words for a device, a dtype and a back end into a Backend."""

import torch

from tokenloft_kernels.backend import Backend

BACKENDS = ("auto", "cpu", "reference")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


class BackendError(ValueError):
    """The back end, device or dtype that was asked for cannot be used here."""


def create_backend(name: str = "auto", device: str = "auto", dtype: str = "auto") -> Backend:
    if name not in BACKENDS:
        raise BackendError(f"Unknown attention back end {name!r}: choose from {', '.join(BACKENDS)}.")
    if device not in ("auto", "cpu"):
        raise BackendError(f"Device {device!r} is not supported: choose from auto, cpu.")
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if dtype != "auto" and dtype not in _DTYPES:
        raise BackendError(f"Unknown dtype {dtype!r}: choose from auto, {', '.join(_DTYPES)}.")

    # Imported here so that a back end's own dependencies load only when it is chosen.
    if name == "reference":
        from tokenloft_kernels.reference import ReferenceBackend

        return ReferenceBackend(torch.device("cpu"), _DTYPES.get(dtype, torch.float32))
    from tokenloft_kernels.cpu.backend import CpuBackend

    return CpuBackend(_DTYPES.get(dtype))
