"""Where the kernels' tests run: on a GPU if there is one, or in the interpreter.

Triton chooses between the two when it is imported, so the files that import this one need a process of their own,
which `test_without_a_gpu.py` gives them. `UNCLIFF_TEST_LAYERS` sets the number of random layers of each kind.
"""

import dataclasses
import math
import os

import pytest
import torch

from uncliff.pytorch.kernels.triton import Chip, chip_of

GPU = chip_of("cuda:0")
DEVICE = "cuda:0" if GPU else "cpu"
interpreter = None
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.pytorch.kernels.triton import interpreter

# Few processors make a thread take many rows and turns. Many make many strips and splits.
CHIPS = (
    [GPU, dataclasses.replace(GPU, processors=1)]
    if GPU
    else [
        Chip(name, count)
        for name in ("gfx90a", "gfx942", "gfx1100", "gfx1030", "sm_80", "sm_90")
        for count in (60, 1)
    ]
)
LAYERS = int(os.environ.get("UNCLIFF_TEST_LAYERS", "8"))

QUIET = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def strict_device(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    new = torch.Tensor.new_empty, torch.Tensor.new_empty_strided
    for allocate in new:  # So that an element which is never written shows.

        def poisoned(*sizes, allocate=allocate, **options):
            made = allocate(*sizes, **options)
            return made.fill_(
                math.nan
                if made.is_floating_point()
                else made.dtype == torch.bool or torch.iinfo(made.dtype).max
            )

        monkeypatch.setattr(torch.Tensor, allocate.__name__, poisoned)
    if not GPU:
        interpreter.mend_bfloat16(monkeypatch)
        interpreter.mend_integers(monkeypatch)
        interpreter.watch_addresses(monkeypatch)
        interpreter.skip_needless_work(monkeypatch)


def on_device(values, offset=0):
    """With the same strides, and `offset` elements away from alignment."""
    if values is None:
        return None
    stored = values.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
    moved = torch.cat([stored.new_zeros(offset), stored]).to(DEVICE)
    return moved.as_strided(values.shape, values.stride(), values.storage_offset() + offset)


@pytest.fixture
def far_apart(tmp_path, monkeypatch):
    """Gives a function that moves a tensor's two batch items over 2^31 elements apart."""
    if not GPU:  # The interpreter would copy all of the storage onto itself.
        executor = interpreter.interpreter.GridExecutor
        monkeypatch.setattr(executor, "_restore_args_dev", lambda *_: None)

    def move(values):
        stride = 2**31 + 64
        size = stride + values[0].numel()
        if GPU:
            storage = torch.empty(size, dtype=values.dtype, device=DEVICE)
        else:
            storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=values.dtype)
        return storage.as_strided(values.shape, (stride, *values[0].contiguous().stride())).copy_(values)

    return move
