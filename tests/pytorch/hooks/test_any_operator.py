import itertools
import threading
import warnings

import msgspec
import pytest
import torch
import torch.nn.functional as F

from uncliff.operators.problem import Problem
from uncliff.pytorch.hooks import dispatch, routable
from uncliff.pytorch.hooks.observer import observe
from uncliff.pytorch.hooks.overriding import can_hook
from uncliff.pytorch.hooks.routable import is_routed
from uncliff.pytorch.hooks.schema import OPAQUE, schema_of
from uncliff.pytorch.hooks.stock import stock_kernel
from uncliff.pytorch.tensors import describe


@pytest.fixture
def seen():
    names = []

    def note(schema, stock, device_type, args, kwargs):
        names.append(schema.name)
        return stock(*args, **kwargs)

    assert observe(note)
    yield names
    observe(None)


def test_both_passes_of_every_operator_are_seen_once(seen):
    x = torch.ones(1, 1, 8, 8, requires_grad=True)
    seen.clear()
    (F.avg_pool2d(x, 2) * 2).sum().backward()
    assert seen[:3] == ["avg_pool2d", "mul.Tensor", "sum"]
    assert seen.count("avg_pool2d_backward") == 1


def test_inference_mode_shows_the_same_operators(seen):
    x = torch.ones(4, 4)
    seen.clear()
    with torch.inference_mode():
        F.linear(x, x).softmax(-1).argmax(0)
    assert seen == ["mm", "_softmax", "argmax"]


def test_new_threads_and_operators_of_libraries_are_seen(seen):
    library = torch.library.Library("observed", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x + x, "CPU")
    x = torch.ones(2)
    seen.clear()
    thread = threading.Thread(target=torch.ops.observed.twice, args=(x,))
    thread.start()
    thread.join()
    assert seen == ["observed::twice"]


def test_nothing_is_seen_once_it_is_off(seen):
    observe(None)
    seen.clear()
    torch.ones(2).cumsum(0)
    assert not seen


def rebuilt(schema, stock, device_type, args, kwargs):
    """Computes the call from its problem, after a trip through JSON."""
    operands, options = schema.operands(args, kwargs), schema.options(args, kwargs)
    if device_type is None or not routable.are_plain_tensors(operands) or OPAQUE in options.values():
        return stock(*args, **kwargs)
    problem = Problem(schema.name, "cpu", tuple(map(describe, operands)), options)
    problem = msgspec.json.decode(msgspec.json.encode(problem), type=Problem)
    return stock_kernel(problem, stock)(*operands)


def outcome(operator, sample):
    torch.manual_seed(0)
    sample = sample.transform(lambda each: each.detach().clone() if torch.is_tensor(each) else each)
    leaf = sample.input if torch.is_tensor(sample.input) and operator.supports_autograd else None
    try:
        if leaf is not None and leaf.is_floating_point():
            leaf.requires_grad_()
        result = operator(sample.input, *sample.args, **sample.kwargs)
        if torch.is_tensor(result) and result.requires_grad:
            result.sum().abs().backward()
    except Exception as error:
        return type(error)
    return [result, None if leaf is None else leaf.grad]


def test_observed_operators_give_stocks_results_and_errors():
    from torch.testing._internal.common_methods_invocations import op_db

    compared = 0
    for operator in op_db:
        if "empty" in operator.name or "resize" in operator.name or "lstsq" in operator.name:
            continue  # Their results hold memory that was never written.
        if torch.float32 not in operator.supported_dtypes("cpu"):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for sample in itertools.islice(operator.sample_inputs("cpu", torch.float32), 1, 2):
                expected = outcome(operator, sample)
                observe(rebuilt)
                try:
                    actual = outcome(operator, sample)
                finally:
                    observe(None)
                if isinstance(expected, type) or isinstance(actual, type):
                    assert actual is expected, operator.name
                elif torch.is_tensor(expected[0]) and "as_strided" not in operator.name:
                    torch.testing.assert_close(actual, expected, equal_nan=True, msg=operator.name)
                    compared += 1
    assert compared > 300


class Doubling:
    def __init__(self):
        self.problems = []

    def kernel_for(self, problem, stock):
        self.problems.append(problem)
        kernel = stock()
        return lambda *operands: kernel(*operands).mul_(2)


@pytest.fixture
def policy():
    policy = Doubling()
    names = ["index.Tensor", "index_add_", "floor_divide", "constant_pad_nd", "routed::late"]
    dispatch.set_policy(policy, names)
    yield policy
    dispatch.set_policy(None)


def test_a_list_of_tensors_is_flattened(policy):
    assert torch.ones(3, 4)[:, torch.tensor([0, 1])].tolist() == [[2, 2]] * 3
    (problem,) = policy.problems
    assert [each and each.dtype for each in problem.operands] == ["float32", None, "int64"]
    assert problem.options == {"indices": 2}


def test_a_mask_stays_on_stock(policy):
    assert torch.ones(2)[torch.tensor([True, False])].tolist() == [1]


def test_equal_numbers_of_other_types_are_other_calls(policy):
    x = torch.tensor([4])
    assert [(x // number).dtype for number in (1, 1.0)] == [torch.int64, torch.float32]
    assert (x // 2).item() == 4


def test_an_infinite_option_survives_json(policy):
    assert F.pad(torch.ones(1), (0, 1), value=-torch.inf).tolist() == [2, -torch.inf]
    assert policy.problems[0].options["value"] == "-inf"


def test_a_write_to_what_is_also_read_stays_on_stock(policy):
    x, index = torch.ones(2), torch.tensor([0])
    assert x.index_add_(0, index, torch.ones(1)).tolist() == [4, 2]
    with pytest.raises(RuntimeError, match="memory location"):
        x.index_add_(0, index, x[:1])
    assert schema_of("index_add_").written({}) == [0]


def test_an_operator_of_a_library_is_hooked_once_that_is_loaded(policy):
    library = torch.library.Library("routed", "DEF")
    library.define("late(Tensor x) -> Tensor")
    library.impl("late", lambda x: x + 1, "CPU")
    assert torch.ops.routed.late(torch.ones(1)).item() == 4


class Stock:
    def kernel_for(self, problem, stock):
        return stock()


def test_a_number_that_stock_passes_on_as_a_tensor_keeps_its_value():
    def compute():
        x = torch.arange(1, 4, dtype=torch.int32)
        lone = [torch.xlogy(x.char()[0], 300), torch.copysign(x.char()[0], 200), x.byte()[2] & 257]
        return [x & 0xFFFFFFFF, x.byte() % 300, x.half() % 1e5, 0.1**x, torch.isin(0.5, x / 2), *lone]

    expected = compute()
    names = ["bitwise_and.Tensor", "remainder.Tensor", "pow.Tensor_Tensor_out", "isin.Tensor_Tensor_out"]
    dispatch.set_policy(Stock(), [*names, "isin.Tensor_Tensor", "xlogy.Tensor", "copysign.Tensor"])
    try:
        torch.testing.assert_close(compute(), expected, rtol=0, atol=0)
    finally:
        dispatch.set_policy(None)


def test_the_norms_of_a_gpu_build_reach_a_policy():
    image, vector, reserve = (
        torch.empty(2, 3, 4, device="meta"),
        torch.empty(3, device="meta"),
        torch.empty(0),
    )
    assert is_routed(schema_of("native_batch_norm"), (image, *[vector] * 4, True, 0.1, 1e-5), {})
    assert is_routed(schema_of("cudnn_batch_norm_backward"), (image, image, *[vector] * 5, 1e-5, reserve), {})
    if hasattr(torch.ops.aten, "_fused_rms_norm_backward") and not torch.backends.cuda.is_built():
        assert not can_hook("aten::_fused_rms_norm")
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_fused_rms_norm", lambda *arguments: None, "CUDA")
            assert can_hook("aten::_fused_rms_norm")
