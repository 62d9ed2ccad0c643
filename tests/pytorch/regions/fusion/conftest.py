import pytest
import torch

from uncliff.pytorch.kernels.cpu import library


@pytest.fixture(autouse=True)
def fusion_can_run():
    if reason := library.unavailable_reason():
        pytest.skip(reason)
    if torch.__version__ < "2.10":
        pytest.skip("regions need a newer PyTorch")
    torch.manual_seed(0)
