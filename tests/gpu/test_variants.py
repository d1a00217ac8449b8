import pytest
import torch

from tests.gpu.conftest import DTYPES, TOLERANCES, close, triton_backend
from tests.kernels import variants

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", variants.ATTENTION)
def test_attention_equals_float64(variant, dtype):
    close(*variants.attention_and_expected(triton_backend(dtype), variant))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", variants.EXPERTS)
def test_experts_equal_float64(case, dtype):
    actual, expected = variants.mixture_and_expected(triton_backend(dtype), *case)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2 * TOLERANCES[dtype], rtol=TOLERANCES[dtype])
