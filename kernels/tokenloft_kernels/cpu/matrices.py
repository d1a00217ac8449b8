"""Chooses the form in which the CPU keeps each matrix, and names the kernels of each form."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloft_kernels.backend import BackendError, Experts, Matrix, MixedMatrix
from tokenloft_kernels.cpu import amx, experts, integers, matmul, short_floats
from tokenloft_kernels.cpu.bits import HAS_PAIR_PRODUCTS
from tokenloft_kernels.cpu.blocking import PANEL, Kernel, Panels
from tokenloft_kernels.cpu.memory import HugePages, activations, padded_activations
from tokenloft_kernels.cpu.program import Packed, call_briefly, pack
from tokenloft_kernels.formats import Fp8Weight, IntWeight, MixedWeight, Weight, concatenate, to_floats
from tokenloft_kernels.quantize import quantized

logger = logging.getLogger(__name__)


class Products(IntEnum):
    """The instructions that multiply by bfloat16 and FP8 weights. AMX also takes many rows for integer weights."""

    FLOAT32 = 0
    BFLOAT16 = 1
    AMX = 2


class Form(NamedTuple):
    linear: Kernel
    grouped_linear: Kernel
    lookup: Kernel
    # For a form that takes its activations rounded or rearranged: the kernels that do so, and the words in a row.
    prepare: Any = None
    prepare_pairs: Any = None
    prepared_width: Any = None


_MODULES = {matmul.FloatPanels: matmul, short_floats.ShortFloatPanels: short_floats, integers.IntPanels: integers}


@cache
def _form_of(module: ModuleType, tiles: bool) -> Form:
    linear = module.amx_linear if tiles else module.linear
    form = Form(linear, experts.grouped(linear), module.lookup)
    if not hasattr(module, "prepare"):
        return form
    return Form(*form[:3], module.prepare, experts.for_pairs(module.prepare), module.prepared_width)


@dataclass(frozen=True)
class PanelMatrix(Matrix):
    start: Tensor  # the bias, or zeros
    panels: Panels
    form: Form
    argument: Packed  # `panels`, ready for a call

    @classmethod
    def of(cls, panels: Panels, bias: Tensor | None, outputs: int, inputs: int) -> "PanelMatrix":
        start = torch.zeros(outputs) if bias is None else bias.detach().to(torch.float32, copy=True)
        return cls(
            panels.words,
            None if bias is None else start,
            outputs,
            inputs,
            start,
            panels,
            _form_of(_MODULES[type(panels)], bool(getattr(panels, "tiles", False))),
            pack(panels),
        )


@dataclass(frozen=True)
class PanelExperts(Experts):
    whole: PanelMatrix  # one expert after another, each filled up to whole panels


class Packer:
    """Packs one model's matrices. `storage` is the dtype that was asked for, if any."""

    def __init__(self, storage: torch.dtype | None, memory: HugePages, products: Products | None = None) -> None:
        if products == Products.AMX and amx.PRESENT and not amx.usable():
            raise BackendError("This system does not let a process use AMX.")
        self._storage, self._memory = storage, memory
        self._products = Products.FLOAT32 if storage in (torch.float32, torch.float16) else products
        # Attention and adapters round to bfloat16 only in a model whose matrices round their inputs too.
        self.uses_bfloat16 = self.uses_amx = False

    def matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if isinstance(weight, MixedWeight):
            return MixedMatrix.of(weight, bias, self.matrix)
        return PanelMatrix.of(self._panels(weight), bias, *weight.shape)

    def experts(self, weights: Iterable[Weight], biases: Tensor | None) -> PanelExperts:
        parts = list(weights)
        count, (outputs, inputs) = len(parts), parts[0].shape
        filled = torch.arange(outputs + -outputs % PANEL).clamp(max=outputs - 1) if outputs % PANEL else slice(None)
        weight = concatenate([part[filled] for part in parts])
        del parts
        if isinstance(weight, MixedWeight):
            logger.warning("The experts of a layer differ in their format or input order, so they are kept as floats.")
            weight = to_floats(weight)
        whole = PanelMatrix.of(
            self._panels(weight), None if biases is None else biases[:, filled].flatten(), *weight.shape
        )
        return PanelExperts(whole.weight, whole.bias, outputs, inputs, count, whole)

    def _panels(self, weight: Tensor | IntWeight | Fp8Weight) -> Panels:
        if isinstance(weight, Tensor):
            is_half = self._storage in (torch.bfloat16, torch.float16)
            weight = weight.to(self._storage if is_half else weight.dtype if weight.itemsize == 2 else torch.float32)
            if weight.dtype != torch.bfloat16:
                return matmul.pack(weight, self._memory)
        products = best_products() if self._products is None else self._products
        self.uses_bfloat16 |= products >= Products.BFLOAT16
        self.uses_amx |= (tiles := products == Products.AMX)
        if isinstance(weight, IntWeight):
            return integers.pack(weight, self._memory, self._storage == torch.float32 or not _integers_agree(), tiles)
        if isinstance(weight, Fp8Weight):
            return short_floats.pack_fp8(weight, self._memory, not products, tiles)
        shortened = products and short_floats.pack_bfloat16(weight, self._memory, tiles)
        return shortened or matmul.pack(weight, self._memory)


@cache
def best_products() -> Products:
    """The best that this processor has, and that gives the right result on it."""
    for products, is_present in (Products.AMX, amx.usable()), (Products.BFLOAT16, HAS_PAIR_PRODUCTS):
        tiles = products == Products.AMX
        if is_present and _agrees(products.name, _sample(), short_floats.pack_bfloat16, tiles):
            return products
    return Products.FLOAT32


@cache
def _integers_agree() -> bool:
    return _agrees("integer", quantized(_sample(), "int4"), integers.pack, False, False)


def _sample() -> Tensor:
    return torch.randn(70, 600, generator=torch.Generator().manual_seed(0)).bfloat16()


def _agrees(name: str, weight: Weight, pack_form: Callable[..., Panels], *options: bool) -> bool:
    """Compares a product with float64. Its rows are enough to reach every size of tile."""
    matrix = PanelMatrix.of(pack_form(weight, HugePages(), *options), None, *weight.shape)
    x, form = _sample()[:63].float(), matrix.form
    prepared = padded_activations(len(x), form.prepared_width(matrix.panels), amx.SPARE_ROWS)
    out = activations(len(x), matrix.outputs)
    call_briefly(form.prepare, len(x), x, matrix.argument, prepared, matrix.inputs)
    call_briefly(form.linear, len(x), prepared, matrix.argument, 0, matrix.start, out, matrix.outputs)
    expected = x.double() @ to_floats(weight).double().T
    if (error := float(((out - expected).norm(dim=1) / expected.norm(dim=1)).max())) <= 0.02:
        return True
    logger.error("This processor's %s products are off by %.1f%%. FALLING BACK to slower ones.", name, 100 * error)
    return False
