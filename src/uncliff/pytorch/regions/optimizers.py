"""Runs an optimizer's update in another of PyTorch's own forms: a loop, `foreach` or fused.

On a CPU, Adam's fused form is our own kernel, which rounds as the loop does and so takes half precision too.

The swap is below the optimizer object, in the function that its `step` calls with lists of tensors.
So its `param_groups`, its state and its hooks stay as they are, and a checkpoint resumes without uncliff.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from uncliff.inprocess.events import Updated
from uncliff.model.plan import LEAST_OPTIMIZER_SPEEDUP, OptimizerForm, Region
from uncliff.pytorch.devices import timed_on
from uncliff.pytorch.devices.gpus import is_capturing
from uncliff.pytorch.hooks.dynamo import is_compiling, never_compiled
from uncliff.pytorch.kernels.cpu import library
from uncliff.pytorch.kernels.cpu.updates import adam_update
from uncliff.pytorch.regions.clipping import Chooser, Update, is_plain_array, swap_clipping

_RULES = ("adam", "adamw", "sgd")  # From PyTorch 2.6 on, AdamW goes through Adam's functions.
_FUNCTIONS: dict[OptimizerForm, str] = {
    "fused": "_fused",
    "loop": "_single_tensor",
    "foreach": "_multi_tensor",
}
# With any of these, the forms differ in more than rounding: Nesterov's `foreach` writes to the gradients.
_DECLINED_OPTIONS = ("capturable", "differentiable", "has_sparse_grad", "has_complex", "nesterov")
_NATIVE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_AUTO_TURNS = 3

_choosers: list[Chooser] = []
_swaps = ExitStack()


def apply_optimizer_regions(regions: list[Region], undo: ExitStack) -> None:
    forms = {each.target: form for each in regions for form in _FUNCTIONS if form == each.strategy}
    if forms:
        _swap(lambda rule, stock, parameters, update: update(forms.get(rule, stock)), undo)


def race_optimizers(log: Callable[[Updated], None], undo: ExitStack) -> None:
    """Makes the forms take turns on each group of parameters, and logs the time of each."""
    calls: Counter[int] = Counter()

    def in_turn(rule: str, stock: OptimizerForm, parameters: list[Tensor], update: Update) -> None:
        group = hash((rule, id(parameters[0])))
        forms = sorted(_FUNCTIONS, key=lambda form: (form != "fused", form != stock))
        form = forms[calls[group] % len(forms)]
        calls[group] += 1
        seconds = timed_on(lambda: update(form), str(parameters[0].device))[1]
        log(Updated(rule, group, stock, form, seconds))

    _swap(in_turn, undo)


def settle_optimizers(may_choose: Callable[[], bool], undo: ExitStack) -> None:
    """Makes the forms take a few turns on each group of parameters, and then keeps the fastest."""
    samples: dict[tuple[str, int], dict[OptimizerForm, list[float]]] = {}

    def settled(rule: str, stock: OptimizerForm, parameters: list[Tensor], update: Update) -> None:
        if not may_choose() or torch.are_deterministic_algorithms_enabled():
            return update(stock)
        # `foreach` takes more memory than the others, and no proof would notice.
        times = samples.setdefault((rule, id(parameters[0])), {stock: [], "fused": [], "loop": []})
        if len(times[form := min(times, key=lambda each: len(times[each]))]) < _AUTO_TURNS:
            return times[form].append(timed_on(lambda: update(form), str(parameters[0].device))[1])
        best = min(times, key=lambda each: min(times[each]))
        return update(best if min(times[stock]) > LEAST_OPTIMIZER_SPEEDUP * min(times[best]) else stock)

    _swap(settled, undo)


def perturb_optimizers(regions: list[Region], undo: ExitStack) -> None:
    """Leaves these updates in stock's form, and adds the noise of one rounding to their parameters."""
    rules = {each.target for each in regions}
    generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

    def perturbed(rule: str, stock: OptimizerForm, parameters: list[Tensor], update: Update) -> None:
        update(stock)
        for each in parameters if rule in rules else ():
            noise = torch.empty_like(each).uniform_(-1, 1, generator=generator(each.device))
            each.data.addcmul_(each.data, noise, value=torch.finfo(each.dtype).eps)

    if rules:
        _swap(perturbed, undo)


def _swap(choose: Chooser, undo: ExitStack) -> None:
    """Sends every update to `choose`, or to a later one while that lasts. They may end in any order."""

    def end() -> None:
        _choosers.remove(choose)
        if not _choosers:
            _swaps.close()

    if not _choosers:
        _install(_choose_by_latest, _swaps)
    _choosers.append(choose)
    undo.callback(end)


def _choose_by_latest(rule: str, stock: OptimizerForm, parameters: list[Tensor], update: Update) -> None:
    if latest := _choosers[-1:]:
        latest[0](rule, stock, parameters, update)
    else:  # The script has kept a replacement by its name.
        update(stock)


def _install(choose: Chooser, undo: ExitStack) -> None:
    swap_clipping(choose, undo)
    for rule in _RULES:
        module = sys.modules.get(f"torch.optim.{rule}")
        functions = {form: getattr(module, f"{prefix}_{rule}", None) for form, prefix in _FUNCTIONS.items()}
        if all(functions.values()):
            for stock in ("loop", "foreach"):
                name = f"{_FUNCTIONS[stock]}_{rule}"
                undo.callback(setattr, module, name, functions[stock])
                setattr(module, name, _swapped(rule, stock, functions, choose))


def _swapped(
    rule: str, stock: OptimizerForm, functions: dict[OptimizerForm, Any], choose: Chooser
) -> Callable[..., None]:
    @functools.wraps(functions[stock])
    @never_compiled
    def swapped(*lists: Any, **options: Any) -> None:
        if is_compiling() or not _can_swap(rule, lists, options):
            functions[stock](*lists, **options)
            return

        def update(form: OptimizerForm) -> None:
            if form == "fused":
                _fuse(functions[form], rule, lists, options)
            else:
                functions[form](*lists, **options)

        choose(rule, stock, lists[0], update)

    return swapped


def _can_swap(rule: str, lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Says whether all forms compute this update alike. A fused one reads each tensor as flat memory."""
    if any(options.get(name) for name in _DECLINED_OPTIONS) or any(map(torch.is_tensor, options.values())):
        return False
    if not lists or not all(isinstance(each, list) for each in lists) or not (parameters := lists[0]):
        return False
    dtype, device = parameters[0].dtype, parameters[0].device
    has_kernel = _is_native(rule, parameters[0], options) or (
        dtype == torch.float32 and _has_fused_kernel(rule, device.type)
    )
    if torch._C._len_torch_dispatch_stack() or is_capturing() or not has_kernel:
        return False
    alike = lists[: 2 + bool(options["momentum"])] if rule == "sgd" else lists[:-1]
    layouts = list(map(_layout, parameters))
    return (
        len(set(map(id, parameters))) == len(parameters)
        and all(each and each[:2] == (dtype, device) for each in layouts)
        and all(
            each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last)
            for each in parameters
        )
        and all(list(map(_layout, tensors)) == layouts for tensors in alike[1:] if tensors)
    )


def _layout(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None or not is_plain_array(tensor):
        return None
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _is_native(rule: str, parameter: Tensor, options: dict[str, Any]) -> bool:
    if rule == "sgd" or options["amsgrad"] or options["maximize"]:
        return False
    # A decay that is added to the gradient takes us a pass of its own, which PyTorch's kernel does not need.
    if parameter.dtype == torch.float32 and options["weight_decay"] and not _is_decoupled(rule, options):
        return False
    return parameter.is_cpu and parameter.dtype in _NATIVE_DTYPES and library.unavailable_reason() is None


def _is_decoupled(rule: str, options: dict[str, Any]) -> bool:
    return bool(options.get("decoupled_weight_decay", rule == "adamw"))


@functools.cache
def _has_fused_kernel(rule: str, device_type: str) -> bool:
    known = device_type in ("cpu", "cuda", "mps") and hasattr(torch, f"_fused_{rule}_")
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::_fused_{rule}_", device_type.upper()
    )


def _fuse(fused: Callable[..., None], rule: str, lists: tuple[Any, ...], options: dict[str, Any]) -> None:
    if rule == "sgd":
        fused(*lists, **options)
    elif _is_native(rule, lists[0][0], options):
        _update_natively(rule, lists, options)
    else:
        # The kernel wants its counts of steps in float32 on the device. The optimizer's stay where they are.
        *tensors, steps = lists
        fused(*tensors, list(torch.stack(steps).to(lists[0][0].device, torch.float32).unbind()), **options)
        torch._foreach_add_(steps, 1)
    for parameter in lists[0]:  # Or autograd would not notice a graph that is used after the update.
        torch.autograd.graph.increment_version(parameter)


def _update_natively(rule: str, lists: tuple[Any, ...], options: dict[str, Any]) -> None:
    parameters, gradients, means, squares, _, steps = lists
    lr, weight_decay = options["lr"], options["weight_decay"]
    decoupled = _is_decoupled(rule, options)
    update = functools.partial(
        adam_update,
        lr=lr,
        betas=(options["beta1"], options["beta2"]),
        eps=options["eps"],
        decay=1 - lr * weight_decay if decoupled else 1,
    )
    # With a number in place of the tensor, each addition would convert it.
    torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)
    counts = [each.item() for each in steps]
    adds_decay = weight_decay and not decoupled
    if not adds_decay and not _overlap(parameters):
        update((parameters, gradients, means, squares), counts)
        return
    for parameter, gradient, mean, square, count in zip(
        parameters, gradients, means, squares, counts, strict=True
    ):
        decayed = gradient.add(parameter, alpha=weight_decay) if adds_decay else gradient
        update(([parameter], [decayed], [mean], [square]), [count])


def _overlap(tensors: list[Tensor]) -> bool:
    """Tells whether dense tensors share memory, as weights do that are tied through `.data`."""
    spans = sorted((each.data_ptr(), each.nbytes) for each in tensors)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))
