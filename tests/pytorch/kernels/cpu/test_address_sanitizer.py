"""Builds the library under AddressSanitizer, and runs this file as a script on that build."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.pytorch.kernels.cpu import fused_calls, indexing_calls, problems, spatial_calls
from tests.pytorch.regions.replay import graphs
from uncliff.pytorch.kernels.cpu import bernoulli, launch, library, updates
from uncliff.pytorch.kernels.cpu.attention import attention_kernel
from uncliff.pytorch.kernels.cpu.convolution.depthwise import grouped_kernel
from uncliff.pytorch.kernels.cpu.convolution.planar import planar_kernel
from uncliff.pytorch.kernels.cpu.convolution.toom_cook import toom_cook_kernel
from uncliff.pytorch.kernels.cpu.matrix_product import Arithmetic, _cached_product, matmul, matmul_kernel
from uncliff.pytorch.kernels.cpu.rows.batch_norm import batch_norm_kernel
from uncliff.pytorch.kernels.cpu.rows.rms_norm import rms_norm_kernel
from uncliff.pytorch.recurrent.cells import NATIVE_CELLS
from uncliff.pytorch.regions.replay import schedule

SOURCES = Path(library.__file__).with_name("csrc")
FLAGS = ("-std=c11", "-Og", "-fPIC", "-fno-strict-aliasing", "-fsanitize=address", f"-I{SOURCES}")


def test_no_kernel_leaves_its_tensors_or_workspace(tmp_path: Path) -> None:
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("preloading AddressSanitizer into Python is set up for gcc on Linux only")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("gcc's AddressSanitizer runtime is not installed")

    units = [[source] for source in SOURCES.glob("*.c")] + [
        [SOURCES / "unit.c", f"-DFOR_{name.upper()}", f'-DSOURCE="{source}"']
        for name in library.INSTRUCTION_SETS
        for source in SOURCES.glob("*/*.c")
        if library.current().handle.uncliff_lanes(name.encode())
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        commands = (["gcc", *FLAGS, "-c", *unit, "-o", f"{i}.o"] for i, unit in enumerate(units))
        list(pool.map(lambda command: subprocess.run(command, cwd=tmp_path, check=True), commands))
    built = tmp_path / "sanitized.so"
    subprocess.run(["gcc", *FLAGS, "-shared", *tmp_path.glob("*.o"), "-o", built], check=True)

    # Without the C++ library beside it, the sanitizer aborts at stock's first exception.
    environment = {**os.environ, "LD_PRELOAD": f"{runtime} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.pytorch.kernels.cpu.test_address_sanitizer", built]
    root = Path(__file__).parents[4]
    finished = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-4000:]


def exercise(path: Path) -> None:
    # Every call then gets a workspace of exactly the size it asked for.
    launch._KEPT_BYTES = launch._KEPT_BYTES_PER_THREAD = 0
    schedule._RUN_BYTES = -1  # Every value of a replayed graph is then a tensor of its own.
    for seed, name in enumerate(library.INSTRUCTION_SETS):
        try:
            forced = library.load(path, name)
        except library.UnavailableError:
            assert name != "portable"
            continue
        library.current = lambda forced=forced: forced
        large = problems.large_cases(seed) if name != "portable" else ()
        for case in itertools.chain(problems.mixed_cases(seed, layers=12), large):
            problems.any_native_kernel(case.problem)(*case.tensors)
        for build, cases in (
            (problems.any_winograd_kernel, problems.winograd_cases(seed, layers=6)),
            *(
                (partial(matmul_kernel, arithmetic=each), problems.bfloat16_layers(seed, 10))
                for each in (Arithmetic if name == "portable" else ())
            ),
            (problems.any_winograd_kernel, problems.signal_cases(seed, layers=15)),
            (toom_cook_kernel, problems.paired_tap_cases(seed, layers=8)),
            (grouped_kernel, problems.grouped_cases(seed, layers=4)),
            (planar_kernel, problems.planar_cases(seed, layers=20)),
            (batch_norm_kernel, problems.batch_norm_cases(seed, 20)),
            (batch_norm_kernel, problems.batch_norm_gradient_cases(seed, 10)),
            (problems.rowwise_kernel, problems.rowwise_cases(seed, 20)),
            (attention_kernel, problems.attention_cases(seed, 12)),
        ):
            for case in cases:
                build(case.problem)(*case.tensors)
        for case, gradient in problems.rms_norm_cases(seed, 30):
            problems.both_passes(rms_norm_kernel(case.problem), case.tensors, gradient)
        for family, longest in itertools.product(spatial_calls.FAMILIES, (14, 44)):
            for problem, tensors in spatial_calls.random_calls(family, 16, seed, longest):
                if kernel := spatial_calls.native_kernel(problem):
                    kernel(*tensors)
        for kind in indexing_calls.KINDS:
            for call in indexing_calls.calls(kind, seed, 40):
                if kernel := call.kernel():
                    with contextlib.suppress(IndexError, RuntimeError):  # Some indices are out of range.
                        kernel(*call.tensors)
        for function, inputs in map(graphs.random_case, range(12 * seed, 12 * seed + 12)):
            graphs.replayed(graphs.traced(function, inputs))(*inputs)
        list(fused_calls.results(seed, rounds=6))
        for steps, batch, size in ((8, 9, 21), (9, 5, 141), (2, 3, 141)):
            for cell, gates, states in ((NATIVE_CELLS["lstm"], 4, 2), (NATIVE_CELLS["gru"], 3, 1)):
                weight, initial = torch.randn(gates * size, size), torch.randn(states, batch, size).unbind()
                saved = cell.forward(
                    torch.randn(steps, batch, gates * size), initial, weight, weight[:, 0] + 0
                )
                cell.backward(saved, weight, torch.randn(steps, batch, size), initial)
        for dtype in (torch.float32, torch.float16):
            lists = [[torch.ones(size, dtype=dtype) for size in (3, 0, 30_001, 256)] for _ in range(4)]
            updates.adam_update(lists, [1, 2, 3, 4], lr=0.1, betas=(0.9, 0.99), eps=1e-3, decay=1)
        updates.total_norm([torch.ones(size) for size in (3, 0, 30_001, 256)])
        for count in (1, 311, 313, 2000):
            bernoulli._fill(torch.empty(count, dtype=torch.float16), 0.5, torch.default_generator)
        _cached_product.cache_clear()
        forced.handle.uncliff_assume_idle_adders(ctypes.c_int64(1))
        matmul(torch.randn(283, 128), torch.randn(128, 768), torch.randn(768))
        matmul(torch.randn(67, 283).T.half(), torch.randn(787, 67).T.half(), torch.randn(283, 1).half())


if __name__ == "__main__":
    exercise(Path(sys.argv[1]))
