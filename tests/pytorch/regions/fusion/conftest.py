import pytest
import torch

from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.regions.modules import is_supported


@pytest.fixture(autouse=True)
def fusion_can_run():
    if reason := library.unavailable_reason():
        pytest.skip(reason)
    if not is_supported():
        pytest.skip("regions need a newer PyTorch")
    torch.manual_seed(0)
