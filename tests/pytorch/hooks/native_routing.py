"""Checks the native router, in a process of its own. test_router.py builds it and runs this."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import uncliff
from tests.pytorch.kernels.cpu import indexing_calls, problems, spatial_calls
from uncliff.model.machine import Machine
from uncliff.model.plan import Decision, Plan, PlanEntry
from uncliff.operators.naming import COMPOSITE_OPERATORS
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import Reach, SizeRange
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.devices import device_name, framework_build
from uncliff.pytorch.hooks import dispatch, router_build
from uncliff.pytorch.hooks.router import Route
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import writes_in_place
from uncliff.pytorch.policies import coverage
from uncliff.pytorch.policies.activation import activate_plan
from uncliff.pytorch.tensors import as_tuple, describe
from uncliff.system.decision_cache import DecisionCache

MACHINE = Machine(framework_build(), {"cpu": device_name("cpu")})
LEFT, RIGHT = torch.randn(8, 9), torch.randn(9, 10)
PRODUCT = LEFT @ RIGHT


@contextlib.contextmanager
def planned(name, problem, results, told=None, reach=None):
    entry = PlanEntry(name, 2.0, problem, tuple(map(describe, as_tuple(results))), reach=reach)
    with contextlib.ExitStack() as undo:
        activate_plan(Plan(machine=MACHINE, entries=[entry]), undo, sys.exit if told is None else told.append)
        yield


def can_be_planned(problem, results):
    try:
        PlanEntry("any", 2.0, problem, tuple(map(describe, as_tuple(results))))
    except ValueError:
        return False
    return True


def planned_product(told=None):
    return planned("native-matmul", Problem("mm", "cpu", (describe(LEFT), describe(RIGHT))), PRODUCT, told)


def convolution(signal, weight, stride, transposed):
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    options = dict(zip(names, ((stride,), (1,), (1,), transposed, (0,), 1), strict=True))
    return Problem("convolution", "cpu", (describe(signal), describe(weight), None), options)


def settled(call, operator="mm"):
    """Gives a later call's result, and whether it went through Python."""
    for _ in range(3):
        call()
    dispatch.take_call_count(operator)
    return call(), dispatch.take_call_count(operator) > 0


def same(first, second):
    pairs = list(zip(as_tuple(first), as_tuple(second), strict=True))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    return all(a is None or a.stride() == b.stride() for a, b in pairs)


def check_that_a_busy_script_builds_the_router_and_changes_over():
    dispatch._CALLS_WORTH_A_BUILD = 50
    with planned_product():
        assert settled(lambda: LEFT @ RIGHT)[1] and not router_build.built_path()
        for _ in range(50):
            LEFT @ RIGHT
        assert dispatch.router._build.wait() == 0 and router_build.built_path()
        for _ in range(50):
            LEFT @ RIGHT
        assert not settled(lambda: LEFT @ RIGHT)[1]


def check_that_replays_equal_calls_from_python():
    cases = itertools.chain(
        problems.mixed_cases(1, 6),
        problems.planar_cases(2, 6),
        problems.rowwise_cases(3, 8),
        problems.attention_cases(4, 4),
        problems.batch_norm_cases(5, 4),
        *(indexing_calls.calls(kind, 6, 2) for kind in indexing_calls.KINDS),
        *(spatial_calls.random_calls(family, 2) for family in spatial_calls.FAMILIES),
    )
    replayed = set()
    for case in cases:
        problem, operands = case.problem, case.tensors
        if problem.operator in COMPOSITE_OPERATORS or writes_in_place(problem):
            continue

        def call():
            return stock_kernel(problem)(*operands)  # noqa: B023

        for name, candidate in all_candidates().items():
            if not name.startswith("native-") or candidate.unsafe or not candidate.serves(problem.operator):
                continue
            if candidate.build(problem) and can_be_planned(problem, call()):
                with planned(name, problem, call(), []):
                    first, (later, in_python) = call(), settled(call, problem.operator)
                assert same(first, later), (name, problem)
                replayed |= set() if in_python else {name}
    assert replayed >= {"native-matmul", "native-planar", "native-layer-norm"} and len(replayed) > 15, (
        replayed
    )


def check_that_a_replay_reads_each_calls_own_tensors():
    other = torch.randn(20, 9)[3:11]
    with planned_product():
        settled(lambda: LEFT @ RIGHT)
        result = other @ RIGHT
        negated = torch._neg_view(other) @ RIGHT
        with torch.inference_mode():
            assert settled(lambda: LEFT @ RIGHT)[0].is_inference()
    torch.testing.assert_close((result, negated), (other @ RIGHT, -other @ RIGHT))


def check_results_written_in_place():
    out, whole = torch.empty(8, 10), torch.randn(160)
    left, overlapping = whole[:72].view(8, 9), whole[40:120].view(8, 10)
    expected = left @ RIGHT
    with planned_product():
        result, in_python = settled(lambda: torch.mm(LEFT, RIGHT, out=out))
        assert result is out and not in_python
        torch.mm(left, RIGHT, out=overlapping)
        across = settled(lambda: torch.mm(LEFT, RIGHT, out=torch.empty(10, 8).T))[0]
    torch.testing.assert_close((out, overlapping, across), (PRODUCT, expected, PRODUCT))


def check_that_a_kernel_which_gives_up_leaves_the_call_to_python():
    signal, weight = torch.randn(1, 4, 200), torch.randn(4, 4, 3)
    spoilt = weight.clone()
    spoilt[0, 0, 0] = torch.inf
    problem = convolution(signal, weight, stride=1, transposed=False)
    expected = torch.conv1d(signal, spoilt, padding=1)
    with planned("native-planar", problem, expected):
        assert not settled(lambda: torch.conv1d(signal, weight, padding=1), "convolution")[1]
        torch.testing.assert_close(torch.conv1d(signal, spoilt, padding=1), expected, equal_nan=True)
        assert dispatch.take_call_count("convolution") == 1


def check_that_unplanned_shapes_skip_python_and_still_count():
    told, tall = [], torch.ones(400, 9)
    coverage._LEAST_TOLD_WORK = 10**7  # About 30 of these calls.
    with planned_product(told):
        assert not any(settled(lambda: tall @ RIGHT)[1] for _ in range(20))
    assert len(told) == 1 and told[0].startswith("100%"), told


def check_that_new_sizes_between_known_ones_skip_python():
    weight, reach = torch.randn(4, 4, 3), Reach(SizeRange((1, 50), (2, 500)), 1)
    for stride, transposed in ((1, False), (2, False), (3, True)):
        signals = {length: torch.randn(2, 4, length) for length in (*range(100, 160), 200, 201, 600)}
        problem = convolution(signals[100], weight, stride, transposed)
        calls = {
            length: functools.partial(stock_kernel(problem), signal, weight, None)
            for length, signal in signals.items()
        }
        expected = {length: call() for length, call in calls.items()}
        with planned("native-planar", problem, expected[100], [], reach):
            for length in (130, 100, 101, 110, 111, 158, 159):
                calls[length]()
            dispatch.take_call_count("convolution")
            results = {length: calls[length]() for length in range(100, 160)}
            assert dispatch.take_call_count("convolution") == 0
            results |= {length: calls[length]() for length in (200, 201, 600)}
            assert dispatch.take_call_count("convolution") == 3
        torch.testing.assert_close(results, expected, check_stride=True)


def check_that_only_a_layer_with_no_entry_stays_on_stock_at_any_size():
    served = []
    with planned_product([]):
        for columns in (11, 10):
            for rows in (1, 2, 3, 4, 5):
                torch.ones(rows, 9) @ torch.ones(9, columns)
            dispatch.take_call_count("mm")
            assert all((torch.ones(rows, 9) @ torch.ones(9, columns)).eq(9).all() for rows in range(6, 20))
            served.append(dispatch.take_call_count("mm"))
    assert served == [0, 14], served


def check_which_calls_a_policy_sees():
    asked = []

    class Doubling:
        def kernel_for(self, problem, stock):
            asked.append(problem.options.get("other"))
            return Route(lambda x, _: x * 2) if problem.options.get("other") == 3 else None

    ones = torch.ones(3)
    dispatch.set_policy(Doubling(), ["mul.Tensor"])
    assert [settled(lambda: ones * it, "mul.Tensor")[0][0].item() for it in (4, 3, 5)] == [4, 2, 5]  # noqa: B023
    assert asked == [4, 3, 5] and (ones.to_sparse() * 3).to_dense()[0] == 3
    with dispatch.only_this_thread(), ThreadPoolExecutor() as others:
        assert [(ones * 3)[0], others.submit(torch.mul, ones, 3).result()[0]] == [2, 3]
    dispatch.pause(True)
    assert (ones * 3)[0] == 3
    dispatch.pause(False)
    dispatch.forget_routes()
    assert (ones * 4)[0] == 4 and asked.count(4) == 2
    dispatch.set_policy(None)
    dispatch.unhook_operator("mul.Tensor")
    dispatch.set_policy(Doubling(), ["mul.Tensor"])
    assert (ones * 3)[0] == 2
    dispatch.set_policy(None)


def check_what_auto_has_settled():
    problem, other = Problem("mm", "cpu", (describe(LEFT), describe(RIGHT))), torch.randn(40, 9)
    entry = PlanEntry("native-matmul", 2.0, problem, (describe(PRODUCT),))
    DecisionCache(MACHINE, torch.get_num_threads()).add(Decision(problem, entry, True, 1e-3))
    with uncliff.apply(race_share=0):
        saved = dispatch._policy._hooks.usage_of("mm").saved_nanoseconds
        assert not settled(lambda: other @ RIGHT)[1] and not saved.value
        assert not settled(lambda: LEFT @ RIGHT)[1] and saved.value // 500_000 == 4
        torch.use_deterministic_algorithms(True)
        result, in_python = settled(lambda: LEFT @ RIGHT)
        torch.use_deterministic_algorithms(False)
        assert torch.equal(result, PRODUCT) and not in_python and saved.value // 500_000 == 4


def check_threads_and_forks():
    wrong, stop = [], threading.Event()

    def compute():
        while not stop.is_set():
            wrong.extend([1] * (not torch.allclose(LEFT @ RIGHT, PRODUCT, atol=1e-5)))

    with planned_product():
        threads = [threading.Thread(target=compute) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(5):
            dispatch.forget_routes()
            if not (child := os.fork()):
                os._exit(not torch.allclose(settled(lambda: LEFT @ RIGHT)[0], PRODUCT, atol=1e-5))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        for thread in threads:
            thread.join()
    assert not wrong


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, check in list(globals().items()):
        if name.startswith("check_") and name not in sys.argv:
            check()
    print("passed")
