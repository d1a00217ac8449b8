import pytest
import torch

from tokenloft_kernels import BackendError, create_backend


@pytest.mark.parametrize(("outputs", "inputs"), [(37, 45), (1100, 64), (50, 330)])
def test_products_use_exactly_the_rounded_weights(outputs, inputs):
    torch.manual_seed(0)
    backend = create_backend("cpu", quantization="int8")
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(15, inputs)
    weight[0], weight[1, -1] = 0, 1000
    matrix = backend.pack(weight, bias)

    rounded = backend.lookup(matrix, torch.arange(outputs, dtype=torch.int32), outputs)
    for group, exact in zip(rounded.split(64, dim=1), weight.split(64, dim=1), strict=True):
        assert ((group - exact).abs() <= exact.abs().amax(1, keepdim=True) / 254 * 1.001).all()
    assert matrix.weight.dtype == torch.int8

    out = backend.linear(x, matrix)
    torch.testing.assert_close(out.double(), x.double() @ rounded.double().T + bias, atol=1e-4, rtol=1e-5)
    assert torch.equal(out, torch.cat([backend.linear(row[None], matrix) for row in x]))


@pytest.mark.parametrize(("name", "quantization"), [("reference", "int8"), ("cpu", "awq")])
def test_what_cannot_be_quantized_is_refused(name, quantization):
    with pytest.raises(BackendError, match="int8"):
        create_backend(name, quantization=quantization)
