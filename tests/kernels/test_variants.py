import pytest
import torch

from tests.kernels import variants
from tokenloft_kernels.cpu.backend import CpuBackend


@pytest.mark.parametrize("variant", variants.ATTENTION)
def test_attention_equals_float64(backend, variant):
    actual, expected = variants.attention_and_expected(backend, variant)
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("case", variants.EXPERTS)
def test_experts_equal_float64(backend, case):
    actual, expected = variants.mixture_and_expected(backend, *case)
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("case", variants.EXPERTS)
def test_experts_in_8_bits_are_close(case):
    torch.manual_seed(0)
    (backend := CpuBackend(threads=3)).quantization = "int8"
    actual, expected = variants.mixture_and_expected(backend, *case)
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 0.03
