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
    assert matrix.weight.nbytes < (outputs + 32) * (inputs + 64)

    out = backend.linear(x, matrix)
    worst = x.abs().amax(1, keepdim=True) / 32767 / 2 * rounded.abs().sum(1)  # if each input is half a step off
    assert ((out - (x.double() @ rounded.double().T + bias)).abs() <= worst + 1e-5).all()
    assert torch.equal(out, torch.cat([backend.linear(row[None], matrix) for row in x]))


def test_the_largest_sums_do_not_overflow_and_what_is_not_finite_stays_so():
    backend, x = create_backend("cpu", quantization="int8"), torch.full((4, 128), -3.0)
    x[1], x[2, 5], x[3, 70] = 0, torch.nan, torch.inf
    out = backend.linear(x, backend.pack(torch.ones(1, 128))).flatten()
    assert out[:2].tolist() == pytest.approx([-384, 0])
    assert not out[2:].isfinite().any()


@pytest.mark.parametrize(("name", "quantization"), [("reference", "int8"), ("cpu", "awq")])
def test_what_cannot_be_quantized_is_refused(name, quantization):
    with pytest.raises(BackendError, match="int8"):
        create_backend(name, quantization=quantization)
