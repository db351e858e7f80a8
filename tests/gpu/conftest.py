import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _require_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
