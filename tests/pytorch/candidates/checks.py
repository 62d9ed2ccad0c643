"""What is required of every kernel."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator

import pytest
import torch
from torch import Tensor

from tests.pytorch.candidates.cases import ATTENTION, GENERATED_OPERATORS, LINEAR_OPERATORS, Case, rms
from uncliff.operators.naming import RECURRENT_OPERATORS
from uncliff.operators.sizes import is_dense
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.racing.checks import Checks
from uncliff.pytorch.racing.operands import copy_of
from uncliff.pytorch.racing.reference import SUMS_OF_PRODUCTS, Reference
from uncliff.pytorch.racing.reference.sampling import Sample
from uncliff.pytorch.racing.reference.sliced import widened_stock
from uncliff.pytorch.tensors import Kernel, as_tuple, describe, dtype_named
from uncliff.race import hard_data as hard
from uncliff.race.winner import Inaccurate

# No CPU problem reaches these, and tests/pytorch/gpu has them.
_FOR_GPUS = ("triton-", "sdpa-", "miopen", "no-", "cudnn", "cublas", "hipblas", "rocblas", "linear-as-")
_RANDOM = "native-dropout-mask"  # Held to stock's own bits in tests/pytorch/kernels/cpu.
_ON_THE_CPU = {
    name: each
    for name, each in all_candidates().items()
    if not name.startswith((*_FOR_GPUS, _RANDOM)) and not each.compiles_each_shape
}
every_candidate = pytest.mark.parametrize("candidate", _ON_THE_CPU.values(), ids=list(_ON_THE_CPU))


def has_generated_cases(candidate: Candidate) -> bool:
    """Tells whether cases.py has generators for all of its operators."""
    return candidate.operators is not None and set(candidate.operators) <= set(GENERATED_OPERATORS)


_GENERATED = {name: each for name, each in _ON_THE_CPU.items() if has_generated_cases(each)}
every_generated_candidate = pytest.mark.parametrize("candidate", _GENERATED.values(), ids=list(_GENERATED))

# Each alone, since a guard that one pattern sets off would hide what another does.
FINITE_PATTERNS = [
    *(
        (each,)
        for each in (hard.runs_of_zeros, hard.outliers, hard.wide_range, hard.masks, hard.one_hot_rows)
    ),
    *((hard.signs, each) for each in (hard.runs_of_zeros, hard.outliers, hard.wide_range, hard.ties)),
]
PATTERNS = [*FINITE_PATTERNS, *[(hard.signs, hard.ties, hard.non_finite)] * 2]


def accepted(candidate: Candidate, cases: Iterable[Case]) -> Iterator[tuple[Case, Kernel]]:
    served = (case for case in cases if candidate.serves(case.operator))
    return ((case, kernel) for case in served if (kernel := candidate.build(case.problem)) is not None)


def require_some(candidate: Candidate, count: int) -> None:
    """Fails a test that would otherwise pass with no case checked."""
    if not count and library_is_absent(candidate):
        pytest.skip("its library or its instructions are absent")
    assert count, "no problem of this test reaches this candidate: add a family to cases.py"


def whole_reference(problem, operands) -> Reference:
    """Every element, where a race takes a sample."""
    if problem.operator in RECURRENT_OPERATORS:
        return Reference(problem, operands)
    reference = Reference.__new__(Reference)
    outputs = widened_stock(problem, operands)
    reference.samples = [
        Sample(tuple(each.shape), (), each.double())
        if each is not None and each.is_floating_point() and each.numel()
        else None
        for each in outputs
    ]
    return reference


def checks_for(case: Case, kernel: Kernel) -> Checks:
    return Checks(case.problem, case.operands, kernel, stock_kernel(case.problem), whole_reference)


def assert_as_stock(candidate: Candidate, case: Case, kernel: Kernel, patterns) -> None:
    """For any operator: what a race requires, with these patterns as its hard data, and no side effects."""
    problem, where = case.problem, f"{candidate.name} on {case.problem}"
    given, stocks = (
        tuple(each if each is None else copy_of(each) for each in case.operands) for _ in range(2)
    )
    expected, in_place = as_tuple(stock_kernel(problem)(*stocks)), writes_in_place(problem)
    if not all(each is None or is_dense(describe(each)) for each in expected):
        return
    kernel, random_state = (
        substitute(kernel, tuple(map(describe, expected)), in_place=in_place),
        torch.get_rng_state(),
    )
    results = as_tuple(kernel(*given))
    assert torch.equal(torch.get_rng_state(), random_state), f"random state changed: {where}"
    assert not in_place or results[0] is given[0], f"did not return its operand: {where}"
    for ours, original, stock in zip(
        given[in_place:], case.operands[in_place:], stocks[in_place:], strict=True
    ):
        if ours is not None:  # Running statistics change.
            exactly = (
                {"rtol": 0, "atol": 0}
                if stock.allclose(original, 0, 0, True)
                else {"rtol": 0.02, "atol": 0.01}
            )
            torch.testing.assert_close(
                ours, stock, equal_nan=True, msg=f"operand changed: {where}", **exactly
            )
    if candidate.lowers_precision:
        return
    checks = checks_for(case, kernel)
    try:
        checks.elements_are_right(case.operands, "its own values")
        checks.repeats()
        checks.on_bad_indices()
        if not candidate.unsafe and (patterns in FINITE_PATTERNS or case.operator not in SUMS_OF_PRODUCTS):
            checks.on_hard_data({"+".join(each.__name__ for each in patterns): patterns})
    except Inaccurate as fault:
        pytest.fail(f"{fault}: {where}")


def library_is_absent(candidate: Candidate) -> bool:
    if candidate.name.endswith(("-amx", "-bf16")):  # test_bfloat16_instructions.py runs an imitation.
        return True
    if "mkl" in candidate.name:
        return not torch.backends.mkl.is_available()
    if "onednn" in candidate.name:
        return not torch.backends.mkldnn.is_available()
    if "numpy" in candidate.name:
        return importlib.util.find_spec("threadpoolctl") is None
    return "attention" in candidate.name and not hasattr(torch.ops.aten, ATTENTION)


def assert_correct(candidate: Candidate, case: Case, kernel: Kernel) -> None:
    """Stock's shapes and dtypes, values near float64's, and no effect on anything else."""
    given = [each for each in case.operands if each is not None]
    before = [each.clone() for each in given]
    random_state = torch.get_rng_state()
    outputs = as_tuple(kernel(*case.operands))
    where = f"{candidate.name} on {case.problem}"

    assert torch.equal(torch.get_rng_state(), random_state), f"random state changed: {where}"
    for operand, original in zip(given, before, strict=True):
        assert torch.equal(operand.nan_to_num(), original.nan_to_num()), f"operand changed: {where}"

    assert [each is None for each in outputs] == [each is None for each in case.exact], where
    storages = {each.untyped_storage().data_ptr() for each in given}
    dtype = dtype_named(case.problem.dtype)
    for index, (output, exact) in enumerate(zip(outputs, case.exact, strict=True)):
        if output is None or exact is None:
            continue
        is_logsumexp = case.operator == ATTENTION and index == 1
        assert (output.shape, output.dtype) == (exact.shape, torch.float32 if is_logsumexp else dtype), where
        if output.numel():
            assert output.untyped_storage().data_ptr() not in storages, f"result is an alias: {where}"
            storages.add(output.untyped_storage().data_ptr())
            allowed = _tolerance(candidate, dtype) * case.magnitudes[index]
            if case.operator not in LINEAR_OPERATORS:  # Such a problem may magnify any rounding.
                stock = as_tuple(stock_kernel(case.problem)(*case.operands))[index]
                allowed = max(allowed, 4 * rms(stock - exact))
            _assert_close(output, exact, allowed, where)


def _tolerance(candidate: Candidate, dtype: torch.dtype) -> float:
    if candidate.lowers_precision:
        return 2 * torch.finfo(torch.bfloat16).eps
    # Half precision sums in float32 and rounds once or twice; float32 rounds at every term.
    return torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1.5)


def _assert_close(output: Tensor, exact: Tensor, allowed: float, where: str) -> None:
    assert torch.equal(output.isfinite(), exact.to(output.dtype).isfinite()), f"not finite: {where}"
    error = rms(output.double() - exact)
    assert error <= allowed, f"error {error:.3g} is over {allowed:.3g}: {where}"
