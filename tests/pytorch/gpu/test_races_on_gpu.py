"""The worker's side, called in this process."""

import re
import time

import pytest
import torch
from msgspec.structs import replace

from benchmarks.triton_layers import Layer
from tests.examples import operand
from tests.pytorch.gpu.card.device import GB
from uncliff.model.plan import StartupSettings
from uncliff.model.profile import CallSite, OperatorProfile
from uncliff.operators.problem import ATTENTION, Problem
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.registry import all_candidates, candidates_for
from uncliff.pytorch.devices.gpus import gpu_of
from uncliff.pytorch.devices.library_flags import current_flags
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import Differentiable, substitute
from uncliff.pytorch.racing import limits, setup
from uncliff.pytorch.racing.both_passes import with_backward
from uncliff.pytorch.racing.gpu_checks import loses_subnormals
from uncliff.pytorch.racing.library_trials import list_kernels, time_stock
from uncliff.pytorch.racing.operands import make_operands
from uncliff.pytorch.racing.race import compile_kernels
from uncliff.pytorch.racing.race import race as run_race
from uncliff.pytorch.tensors import as_tuple, describe
from uncliff.race.protocol import RunRace, TimeStock

LAYERS = {
    "depthwise": Layer((2, 16, 14, 14), (16, 1, 7, 7), padding=3, groups=16),
    "strided": Layer((2, 32, 201), (32, 32, 3), stride=2),
}


def observed(problem, pass_="forward"):
    operator = OperatorProfile(
        problem, [CallSite(pass_, None, None, None)], "", 1, 1e-3, 1e-3, flags=current_flags()
    )
    outputs = as_tuple(stock_kernel(problem)(*make_operands(operator)))
    return replace(operator, outputs=tuple(map(describe, outputs)))


def product(device, dtype="float16"):
    return Problem("mm", device, (operand(64, 48, dtype=dtype), operand(48, 32, dtype=dtype)))


def attention(device, mask=None, heads=2, dtype="float16", **options):
    tensors = (operand(2, 4, 40, 32, dtype=dtype), *[operand(2, heads, 40, 32, dtype=dtype)] * 2)
    defaults = {"dropout_p": 0.0, "is_causal": False, "scale": None, "gradients": (0, 1, 2)}
    return Problem(ATTENTION, device, (*tensors, mask), defaults | options)


def race_with(monkeypatch, operator, script_bytes=0, **kernels):
    """Against a stock kernel that is made slow."""

    def slow_stock(problem):
        return lambda *operands: (time.sleep(0.01), stock_kernel(problem)(*operands))[1]

    for name, kernel in kernels.items():
        monkeypatch.setitem(
            all_candidates(), name, Candidate(name, name, name, lambda _, kernel=kernel: kernel)
        )
    monkeypatch.setattr(setup, "stock_kernel", slow_stock)
    skip = tuple(all_candidates().keys() - kernels.keys())
    with torch.no_grad():
        return run_race(
            RunRace(operator, False, torch.get_num_threads(), skip=skip, script_bytes=script_bytes),
            lambda _: None,
        )


@pytest.mark.parametrize("name", [*LAYERS, "product"])
def test_every_entrant_is_accurate_and_leaves_the_flags_alone(device, name):
    layer = LAYERS.get(name)
    problems = layer.passes("float16", False).values() if layer else [product(device)]
    flags, checked = current_flags(), 0
    for problem in problems:
        operator = observed(replace(problem, device=device))
        race_setup = setup.RaceSetup(operator, lambda _: None)
        allowed = 8 * max(
            race_setup.reference.rounding_error,
            race_setup.reference.error(race_setup.stock(*race_setup.operands)),
        )
        for candidate, kernel in candidates_for(operator.problem):
            if candidate.name.startswith(("triton-", "packed-", "reuse")):  # Each has tests of its own.
                continue
            try:
                result = substitute(kernel, operator.outputs)(*race_setup.operands)
            except RuntimeError as error:
                assert re.search("refuses this library|Cannot set preferred", str(error)), candidate.name
                continue
            assert race_setup.reference.error(result) <= allowed, (candidate.name, problem)
            checked += 1
    assert checked and current_flags() == flags


def test_a_first_call_that_compiles_is_kept_apart_and_can_still_win(device, monkeypatch):
    delays = iter([0.3])

    def compiling(left, right):
        time.sleep(next(delays, 0))
        return left @ right

    race = race_with(monkeypatch, observed(product(device, "float32")), compiling=compiling)
    (entrant,) = race.entrants
    assert (race.winner.candidate, race.timed_on_gpu) == ("compiling", True)
    assert entrant.first_call_seconds >= 0.3 > race.stock_seconds >= 0.01 > entrant.seconds


def flushing(kernel):
    def flushed(each):
        return each if each is None else each.masked_fill(each.abs() < 2**-14, 0)

    return lambda *operands: kernel(*map(flushed, operands))


def test_a_kernel_that_flushes_subnormals_loses_to_one_that_keeps_them(card, monkeypatch):
    def keeps(left, right):
        time.sleep(0.002)
        return left @ right

    operator = observed(product("cpu"), "weight gradient")
    race = race_with(monkeypatch, operator, flushes=flushing(torch.mm), keeps=keeps)
    outcomes = {each.candidate: (each.outcome, "subnormal" in each.detail) for each in race.entrants}
    assert outcomes == {"flushes": ("inaccurate", True), "keeps": ("won", False)}


@pytest.mark.parametrize("name", ["forward", "input", "weight"])
def test_flushing_is_seen_in_each_pass_and_excused_only_by_stocks_own(name):
    operator = observed(replace(LAYERS["strided"].passes("float16", False)[name], device="cpu"))
    stock = stock_kernel(operator.problem)
    assert loses_subnormals(operator, flushing(stock), stock)
    assert not loses_subnormals(operator, stock, stock)
    assert not loses_subnormals(operator, flushing(stock), flushing(stock))


def test_a_gradient_is_raced_inside_a_backward_pass(card):
    def in_backward():
        return torch._C._current_autograd_node() is not None

    passes = ("forward", "input gradient")
    assert [setup.in_its_pass(observed(product("cpu"), each), in_backward) for each in passes] == [
        False,
        True,
    ]


def test_a_race_that_would_not_fit_in_free_memory_is_not_run(card, monkeypatch):
    operator = observed(product("cpu"))
    card.allocate(card.free_bytes() - 1000)
    race = race_with(monkeypatch, operator, never=lambda *_: pytest.fail("it ran"))
    assert [(each.candidate, each.outcome) for each in race.entrants] == [("stock", "out of memory")]


@pytest.mark.parametrize(
    ("script_gb", "names", "winner"),
    [
        (12, ("greedy", "lean"), "greedy"),
        (4, ("greedy", "lean"), "lean"),  # The peak would grow by a quarter.
        (4, ("greedy",), "greedy"),  # The proof decides.
        (23, ("greedy", "lean"), "lean"),
        (23, ("greedy",), None),
    ],
)
def test_a_winner_must_fit_beside_the_script(card, monkeypatch, script_gb, names, winner):
    def greedy(left, right):
        card.allocate(GB)
        card.allocate(-GB)
        return left @ right

    kernels = {"greedy": greedy, "lean": lambda left, right: time.sleep(0.002) or left @ right}
    entered = {name: kernels[name] for name in names}
    race = race_with(monkeypatch, observed(product("cpu")), script_gb * GB, **entered)
    assert (race.winner and race.winner.candidate) == winner


def test_a_race_runs_under_the_scripts_flags(device, monkeypatch):
    operator, seen = observed(product(device, "float32")), []
    wanted = replace(
        operator.flags, deterministic=True, convolution_tf32=False, disabled_attention=("flash",)
    )
    race_with(
        monkeypatch,
        replace(operator, flags=wanted),
        probe=lambda a, b: (seen.append(current_flags()), a @ b)[1],
    )
    assert set(seen) == {wanted}


def test_stock_is_timed_and_tied_to_its_kernels(device):
    operator = observed(
        replace(LAYERS["depthwise"].passes("float32", False)["weight"], device=device), "weight gradient"
    )
    answer = time_stock(TimeStock(operator, StartupSettings()), lambda _: None)
    assert 0 < answer.seconds[0] < 1 and answer.error < 2e-3
    if gpu_of(device).kernel_recording() is None:
        pytest.skip("PyTorch has no profiler for this device")
    kernels = list_kernels(operator, lambda _: None)
    assert kernels and all(each.launches >= 1 and each.seconds < 1 for each in kernels)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older builds have no order of attention back ends")
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"mask": operand(2, 1, 40, 40, dtype="bool"), "scale": 0.3},
        {"mask": operand(40, 40, dtype="float16"), "gradients": ()},
        {"heads": 1, "gradients": (1,)},
    ],
    ids=["causal", "boolean", "additive", "shared"],
)
def test_attention_back_ends_agree_with_its_definition(device, options, monkeypatch):
    if device.startswith("mps"):
        pytest.skip("MPS has no back ends to choose from")
    monkeypatch.setattr("uncliff.pytorch.racing.reference.attention._MOST_SCORES", 1000)
    operator = observed(
        attention(device, enable_gqa=True, **options)
        if "mask" not in options
        else attention(device, heads=4, **options),
        "backward",
    )
    race_setup = setup.RaceSetup(operator, lambda _: None)
    results = [race_setup.stock(*race_setup.operands)]
    order = torch._C._get_sdp_priority_order()
    for _, kernel in candidates_for(operator.problem):
        try:
            results.append(
                with_backward(operator.problem, substitute(kernel, operator.outputs))(*race_setup.operands)
            )
        except RuntimeError as error:
            assert "does not take" in str(error)
    assert len(results) > 1 and torch._C._get_sdp_priority_order() == order
    assert max(map(race_setup.reference.error, results)) < 5e-3
    assert race_setup.reference.error((*results[0][:-1], 1.1 * results[0][-1])) > 0.05


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"checkpointed": True}])
def test_attention_with_dropout_or_in_a_checkpoint_stays_on_stock(options):
    assert candidates_for(attention("cuda:0", **options)) == []


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older builds give NaN for a row that is all masked")
def test_a_back_end_must_treat_a_row_that_is_all_masked_as_stock_does(card, monkeypatch):
    operator = observed(attention("cpu", operand(2, 1, 40, 40, dtype="bool"), heads=4, gradients=()))
    stock = stock_kernel(operator.problem)

    def same(*operands):
        time.sleep(0.002)
        return stock(*operands)

    def finite_mask(query, key, value, mask):
        return stock(query, key, value, torch.where(mask, 0, -65504).half())

    race = race_with(monkeypatch, operator, same=Differentiable(same), other=Differentiable(finite_mask))
    assert (race.winner.candidate, "masked" in race.entrants[1].detail) == ("same", True)


def test_the_tf32_peak_is_measured_with_the_flag_on_and_then_restored(device, monkeypatch):
    monkeypatch.setattr(limits, "_product_rate", lambda *_: 8.0 if current_flags().product_tf32 else 1.0)
    monkeypatch.setattr(limits, "GPU_COPY_BYTES", 2**16)
    assert limits.measure_limits(device, ["tf32"]).flops_per_second["tf32"] == 8
    assert not current_flags().product_tf32


def test_compiling_ahead_runs_only_triton_kernels_and_survives_their_errors(device, monkeypatch):
    ran = []
    for name in ("triton-failing", "triton-sound", "rewrite"):
        kernel = lambda *_, name=name: (ran.append(name), 1 / (name != "triton-failing"))  # noqa: E731
        monkeypatch.setitem(
            all_candidates(),
            name,
            Candidate(name, "", "", lambda _, kernel=kernel: kernel, compiles=name != "rewrite"),
        )
    compile_kernels(observed(product(device)))
    assert ran == ["triton-failing", "triton-sound"]
