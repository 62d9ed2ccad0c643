from __future__ import annotations

from collections.abc import Iterator

import pytest
import torch

from uncliff.pytorch.kernels.cpu import library, matrix_product
from uncliff.pytorch.kernels.cpu.convolution import fused


@pytest.fixture(autouse=True)
def native_kernels() -> Iterator[None]:
    """Skips where they were not built, and undoes a test's change of the thread count."""
    if reason := library.unavailable_reason():
        pytest.skip(reason)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    try:
        forced = library.load(library.installed_path(), request.param)
    except library.UnavailableError:
        pytest.skip(f"this processor does not run {request.param}")
    monkeypatch.setattr(library, "current", lambda: forced)
    forget_kernels()
    yield request.param
    forget_kernels()


def forget_kernels() -> None:
    """Each was made for one instruction set."""
    matrix_product._cached_product.cache_clear()
    fused._fused.cache_clear()
