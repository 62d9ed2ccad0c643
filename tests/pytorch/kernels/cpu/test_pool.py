"""The pool keeps pages within its bound, and never gives two tensors the same memory."""

import platform

import pytest

from uncliff.pytorch.kernels.cpu import library

PROGRAM = """
import contextlib, os, random, resource, threading
import psutil, torch
from uncliff.pytorch.kernels.cpu import pool
from uncliff.system.usage import resident_bytes

MB = 2**20
torch.set_num_threads(1)

def filled(size, value=1):
    return torch.full((size,), value, dtype=torch.uint8)

def faults_of_a_repeat():
    filled(40 * MB)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    filled(40 * MB)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def churn(seed, wrong):
    draw, held = random.Random(seed), {}
    for step in range(600):
        place = draw.randrange(24)
        if place in held and not (held[place][0][::32] == held[place][1]).all():
            wrong.append(step)
        held[place] = filled(draw.choice([100, 2**16, draw.randrange(2**16, MB)]), step % 251), step % 251
        assert held[place][0].data_ptr() % 64 == 0

earlier, addresses = filled(MB), psutil.Process().memory_info().vms
with contextlib.ExitStack() as undo:
    assert pool.pool_memory(undo)
    assert psutil.Process().memory_info().vms < addresses + psutil.virtual_memory().total / 8
    del earlier
    start = resident_bytes()
    assert faults_of_a_repeat() < 10
    with pool.paused():
        assert faults_of_a_repeat() >= 20

    # The larger tensor does not fit the hole below the survivor, which must therefore be handed back.
    large, survivor = filled(150 * MB), filled(MB)
    del large
    large = filled(160 * MB)
    assert resident_bytes() < 1.15 * (start + 161 * MB)
    del large

    wrong = []
    threads = [threading.Thread(target=churn, args=(seed, wrong)) for seed in range(3)]
    for thread in threads:
        thread.start()
    if not (child := os.fork()):
        os._exit(int(filled(MB, 7)[-1]))
    for thread in threads:
        thread.join()
    assert not wrong and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    before = resident_bytes()
    torch.empty(600 * MB, dtype=torch.uint8)[::4096] = 1
    assert resident_bytes() < before + 300 * MB  # It was used once.
    try:
        filled(2**50)
    except RuntimeError as error:
        print("can't allocate" in str(error))
assert survivor.min() == 1
del survivor
assert resident_bytes() < start + 30 * MB and faults_of_a_repeat() >= 20
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64" or bool(library.unavailable_reason()),
    reason="the pool needs glibc, the native library, and a PyTorch that allocates with posix_memalign",
)
def test_the_pool_keeps_pages_within_its_bound(python):
    result = python("-c", PROGRAM)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
