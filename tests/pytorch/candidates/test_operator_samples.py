"""PyTorch's own operator samples, both passes, through every candidate that accepts them.

A candidate for a new operator needs no test code: name a function that reaches the operator in FUNCTIONS.
UNCLIFF_TEST_SAMPLES sets how many samples of each function and dtype are tried.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import random
import warnings

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pytorch.candidates.cases import Case, gradient_cases
from tests.pytorch.candidates.checks import (
    PATTERNS,
    accepted,
    assert_as_stock,
    every_candidate,
    has_generated_cases,
    library_is_absent,
    require_some,
)
from uncliff.model.profile import OperatorProfile, ValueStatistics
from uncliff.operators import sizes
from uncliff.operators.naming import RECURRENT_OPERATORS
from uncliff.operators.problem import CONVOLUTION, FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD, RMS_NORM
from uncliff.pytorch.hooks import composites
from uncliff.pytorch.hooks.schema import schema_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.hooks.substitute import substitute, writes_in_place
from uncliff.pytorch.racing.checks import Checks
from uncliff.pytorch.racing.operands import copy_of, make_operands, with_own_targets
from uncliff.pytorch.tensors import as_tuple, describe
from uncliff.race.winner import Inaccurate

pytest.importorskip("expecttest", reason="PyTorch's samples import it")

SAMPLES = int(os.environ.get("UNCLIFF_TEST_SAMPLES", "3"))
# Names in PyTorch's op_db, without "nn.functional.".
FUNCTIONS = """
    mm addmm bmm linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention gelu native_layer_norm batch_norm group_norm instance_norm rms_norm
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d interpolate grid_sample pad unfold cdist
    pdist __getitem__ index_put index_select index_add index_copy index_reduce gather scatter scatter_add
    scatter_reduce take embedding embedding_bag argmax argmin max min amax amin sum prod mean std
    linalg.vector_norm var std_mean var_mean logsumexp cumsum cumprod cummax cummin logcumsumexp topk sort
    kthvalue median softmax log_softmax cross_entropy nll_loss all any _upsample_bilinear2d_aa
    masked_fill where searchsorted bucketize isin sin cos
""".split()  # noqa: SIM905


# They need longer lines or other norms than the samples have. tests/pytorch/kernels/cpu makes those.
_BEYOND_THE_SAMPLES = {"blocked-scan", "two-stage-topk", "native-distances"}
_NEVER_CALLED = {"_unsafe_index.Tensor", "_unsafe_index_put", "_embedding_bag_dense_backward"}
# Operators that no sample calls, by one that takes the same arguments, with the options that they add.
_SIBLINGS = {
    "addmm": {"_addmm_activation": {"use_gelu": False}},
    "index_put_": {"_index_put_impl_": {"unsafe": False}},
    "logcumsumexp": {"_logcumsumexp": {}},
    **{
        f"_upsample_bilinear2d_aa{suffix}": {
            f"_upsample_{kind}2d_aa{suffix}": {} for kind in ("bicubic", "lanczos")
        }
        for suffix in ("", "_backward")
    },
}


class _Recorder(TorchDispatchMode):
    """Keeps each call of an ATen operator as a case."""

    def __init__(self):
        super().__init__()
        self.cases = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        schema = schema_of(function.name().removeprefix("aten::"))
        operands = schema.operands(args, kwargs or {})
        plain = all(each is None or (each.layout == torch.strided and each.numel()) for each in operands)
        if (
            operands
            and operands[0] is not None
            and plain
            and not function.is_view
            and schema.has_plain_result(operands)
        ):
            copies = tuple(None if each is None else copy_of(each.detach()) for each in operands)
            self.cases.append(Case(schema.name, copies, schema.options(args, kwargs or {})))
            options = self.cases[-1].options
            for name, more in _SIBLINGS.get(schema.name, {}).items():
                if hasattr(torch.ops.aten, name):
                    self.cases.append(Case(name, copies, options | more))
        return function(*args, **(kwargs or {}))


def _record(info, sample, in_place):
    with _Recorder() as recorder, contextlib.suppress(RuntimeError, NotImplementedError):
        output = info(sample.input, *sample.args, **sample.kwargs)
        output = output[0] if isinstance(output, tuple) else output
        if output.requires_grad:
            output.backward(torch.randn(output.shape).to(output.dtype))
        if in_place and info.inplace_variant:
            with torch.no_grad():
                info.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
    if info.name.endswith(RMS_NORM):  # It is hooked above autograd, where the recorder cannot see it.
        call = composites.composite_named(RMS_NORM).split(sample.input, *sample.args, **sample.kwargs)
        if call and composites.problem_of(RMS_NORM, call):
            operands = tuple(None if each is None else each.detach() for each in call[0])
            return [Case(RMS_NORM, operands, call[1] | {"gradients": ()})]
    return recorder.cases


def _larger(case, draw):
    """The same call at sizes that fill vectors and leave tails, on made-up values, and often in another layout."""
    problem = case.problem
    if own := sizes.sizes_of(problem):
        grown = tuple(size + draw.choice((0, 1, 14, 33)) // max(1, len(own) - 2) for size in own)
        problem = (sizes.resized(problem, (), grown) or (problem,))[0]
    if axes := sizes.independent_axes(problem):
        counts = [min(axis.size, 3) for axis in axes]
        counts[draw.randrange(len(counts))] = draw.choice((8, 19, 37))
        problem = sizes.cut_down(problem, counts)
    rank = max(len(each.shape) for each in problem.operands if each)
    order = draw.choice(
        [list(range(rank))] * 2 + [[0, *range(2, rank), 1][:rank], draw.sample(range(rank), rank)]
    )
    if problem.operator in (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD):  # Stock misreads most other layouts.
        order = [0, 2, 1, 3]
    relaid = (
        sizes.stored(each.dtype, each.shape, order) if each and len(each.shape) == rank else each
        for each in problem.operands
    )
    problem = replace(problem, operands=tuple(relaid))
    if max(each.elements for each in problem.operands if each) > 50_000:
        return None
    skewed = ValueStatistics(top_shares=(0.3, 0.5))
    # Integers of unknown meaning, such as offsets, fit only the shapes that they were made for.
    limits = sizes.index_limits(problem)
    if any(
        each and each.dtype.startswith("int") and place not in limits
        for place, each in enumerate(problem.operands)
    ):
        return None
    values = (
        skewed if "accumulate" not in problem.options or problem.options["accumulate"] else None,
    ) * len(problem.operands)
    operands = make_operands(OperatorProfile(problem, [], "", 1, 1, 1, values=values))
    return Case(problem.operator, operands, problem.options)


def _runs_on_stock(case):
    try:
        stock_kernel(case.problem)(*with_own_targets(case.problem, case.operands))
    except (RuntimeError, IndexError):
        return False
    return True


@functools.cache
def _sample_cases():
    draw, found = random.Random(0), {}
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        # Importing the samples would otherwise freeze torch.backends' flags for every later test.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.backends, "disable_global_flags", lambda: None)
            from torch.testing._internal.common_methods_invocations import op_db

        torch.manual_seed(0)
        for info in op_db:
            if info.name.removeprefix("nn.functional.") not in FUNCTIONS:
                continue
            for dtype, count in (
                (torch.float32, SAMPLES),
                (torch.bfloat16, 1 + SAMPLES // 4),
                (torch.float16, SAMPLES // 3),
            ):
                if dtype not in info.supported_dtypes("cpu"):
                    continue
                samples = list(
                    itertools.islice(
                        info.sample_inputs_func(info, "cpu", dtype, info.supports_autograd), 100 * SAMPLES
                    )
                )
                samples = [each for each in samples if not each.kwargs.get("dropout_p")]
                samples.sort(key=lambda each: min(each.input.numel(), 8) * draw.uniform(1, 2), reverse=True)
                # A few more, for an operator that the function calls only for some arguments.
                for number, sample in enumerate(samples[: count + 8 * (dtype == torch.float32)]):
                    for case in _record(info, sample, in_place=number % 2 == 0):
                        if number < count or len(found.get(case.operator, ())) < 2:
                            found.setdefault(case.operator, {}).setdefault(case.problem, case)
        cases = []
        for by_problem in found.values():
            # Simple operators are called inside many functions.
            chosen = draw.sample(list(by_problem.values()), min(len(by_problem), 3 * SAMPLES))
            cases += [
                case for case in chosen if case.operator != "convolution_backward" and _runs_on_stock(case)
            ]
        for case in [each for each in cases if each.operator == CONVOLUTION]:
            cases += gradient_cases(case, torch.randn(case.exact[0].shape).to(case.operands[0].dtype))
        return cases + [
            larger for case in cases if (larger := _larger(case, draw)) and _runs_on_stock(larger)
        ]


@every_candidate
def test_the_samples_reach_each_operator_that_it_names(candidate):
    if candidate.operators is None or set(candidate.operators) & set(RECURRENT_OPERATORS):
        pytest.skip("it names no operator that is seen below autograd")
    known = []
    for name in candidate.operators:
        with contextlib.suppress(LookupError):
            known += [name] * bool(schema_of(name))
    missing = set(known) - {case.operator for case in _sample_cases()} - _NEVER_CALLED
    assert library_is_absent(candidate) or not missing, "add a function that calls them to FUNCTIONS"


@every_candidate
def test_agrees_with_stock_and_float64(candidate):
    pairs = list(accepted(candidate, _sample_cases()))
    if candidate.operators is not None:
        if not pairs and (has_generated_cases(candidate) or candidate.name in _BEYOND_THE_SAMPLES):
            pytest.skip("it takes none of PyTorch's samples, and is tested on problems made for it")
        require_some(candidate, len(pairs))
        for (case, kernel), patterns in zip(pairs, itertools.cycle(PATTERNS)):
            assert_as_stock(candidate, case, kernel, patterns)
        return
    # A generic candidate is only as good as the kernels of PyTorch that it calls, so a race may refuse it.
    assert len({case.operator for case, _ in pairs}) > 10
    pairs, refused = random.Random(0).sample(pairs, min(len(pairs), 30 * SAMPLES)), 0
    for (case, kernel), patterns in zip(pairs, itertools.cycle(PATTERNS)):
        try:
            assert_as_stock(candidate, case, kernel, patterns)
        except (pytest.fail.Exception, RuntimeError):
            if not _race_refuses(case, kernel):
                raise
            refused += 1
    assert refused < len(pairs) / 10


def _race_refuses(case, kernel):
    stock = stock_kernel(case.problem)
    outputs = tuple(map(describe, as_tuple(stock(*with_own_targets(case.problem, case.operands)))))
    kernel = substitute(kernel, outputs, in_place=writes_in_place(case.problem))
    try:
        Checks(case.problem, case.operands, kernel, stock).run_all()
    except (Inaccurate, RuntimeError):
        return True
    return False
