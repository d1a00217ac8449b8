import pytest
import torch

from tokenloft_kernels import create_backend


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    torch.manual_seed(0)
    return create_backend(request.param, "cpu", dtype="float32")
