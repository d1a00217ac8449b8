import pytest
import torch

from tests.gpu.conftest import DTYPES, TOLERANCES, triton_backend
from tests.kernels.weights import FORMS, mixture_and_expected, random_weight, relative_error
from tokenloft_kernels.formats import concatenate

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_equals_float64(backend, weight, values, rows):
    bias, x = torch.randn(len(values)).to(backend.dtype), torch.randn(rows, values.shape[1]).to(backend.dtype)
    matrix, ids = backend.pack(weight, bias), torch.tensor([len(values) - 1, 0, 33], dtype=torch.int32)
    assert relative_error(backend.lookup(matrix, ids.to(backend.device), 3), values[ids]) < TOLERANCES[backend.dtype]
    out = backend.linear(x.to(backend.device), matrix)
    assert relative_error(out, x.double() @ values.T + bias) < TOLERANCES[backend.dtype]
    return matrix


@pytest.mark.parametrize(("dtype", "rows"), list(zip(DTYPES, (3, 70, 20), strict=False)))
@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_float64_and_keeps_its_size(form, dtype, rows):
    weight, values = random_weight(form, 45, 300)
    matrix = assert_equals_float64(triton_backend(dtype), weight, values, rows)
    assert (
        sum(each.nbytes for each in matrix.tensors[:2] if each is not None) == 45 * 320 * getattr(weight, "bits", 8) / 8
    )


def test_parts_in_different_forms_write_side_by_side():
    (first, values), plain = random_weight("4 bits", 20, 64), torch.randn(20, 64)
    assert_equals_float64(triton_backend(), concatenate([first, plain]), torch.cat([values, plain]), 5)


@pytest.mark.parametrize("form", ["4 bits with two levels", "fp8 by block"])
def test_experts_equal_float64(form):
    assert relative_error(*mixture_and_expected(triton_backend(), form)) < TOLERANCES[torch.float32]
