"""Charges each of the CPU's kernels to the card, and plays MIOpen with its search and its database."""

import contextlib
import dataclasses
import math
import os
import threading
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from tests.pytorch.gpu.card.device import SCALE, Card
from uncliff.pytorch.hooks.overriding import can_hook

NEEDS = "the simulated card needs PyTorch 2.9"
IS_POSSIBLE = hasattr(torch.library, "get_kernel")
_EFFICIENCY = 0.8  # Of a sound kernel.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_DRAWS = ("uniform_", "normal_", "bernoulli_", "native_dropout")
_WITHOUT_CPU_KERNEL = ("aten::copy_", "aten::_convolution", "aten::convolution_backward")
_NAIVE_NAMES = {"forward": "fwd", "input": "bwd", "weight": "wrw"}
_C = torch._C


class _Thread(threading.local):
    in_kernel = False


_thread = _Thread()


@contextlib.contextmanager
def intercepted():
    """Covers every kernel of the CPU's. They cost nothing while no card is installed."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _C._dispatch_get_all_op_names():
            has_kernel = name.startswith("aten::") and _C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
            if (has_kernel and can_hook(name)) or name in (*_WITHOUT_CPU_KERNEL, "aten::_local_scalar_dense"):
                library.m.impl(name, "CPU", _charged(name), True)
        library.impl("miopen_batch_norm", _on_card("miopen_batch_norm", _miopen_norm), "CPU")
        library.impl("miopen_batch_norm_backward", _on_card("miopen_batch_norm_backward", _backward), "CPU")
        for key in ("AutogradCPU", "CPU"):
            library.impl("batch_norm", _batch_norm, key)
    try:
        yield
    finally:
        library._destroy()


def install(patch):
    """Makes PyTorch name the library that a ROCm build would."""

    own = _C._select_conv_backend

    def library(*args, **kwargs):
        if any(isinstance(each, FakeTensor) for each in (*args, *kwargs.values())):
            return own(*args, **kwargs)
        return SimpleNamespace(name="Miopen" if _C._get_cudnn_enabled() else "Slow2d")

    patch.setattr(_C, "_select_conv_backend", library)


def _charged(qualified):
    kernel = _C._dispatch_get_computed_kernel_for_dispatch_key(qualified, _C.DispatchKey.CPU)
    operator, _, overload = qualified.partition(".")
    schema, name = _C._get_schema(operator, overload), operator.removeprefix("aten::")
    tensors = [place for place, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]
    written = [
        (place, each.name)
        for place, each in enumerate(schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]

    def compute(keys, *args, **kwargs):
        if numbers := [it for it in tensors if it < len(args) and not isinstance(args[it], Tensor | None)]:
            like, args = next(iter(_tensors(args)), 0), list(args)
            for place in numbers:  # Python is given the 2 of `x * 2` as a number.
                args[place] = torch.tensor(args[place], dtype=torch.result_type(like, args[place]))
        if name in _PRODUCTS and args[0].dtype == torch.float16 and "out" not in kwargs:  # Slow on a CPU.
            return kernel.call_boxed(keys, *(each.float() for each in args), **kwargs).half()
        return kernel.call_boxed(keys, *args, **kwargs)

    return _on_card(name, compute, written, skipped=1)


def _on_card(name, compute, written=(), skipped=0):
    def run(*given, **kwargs):
        card, args = Card.current, given[skipped:]
        if card is None or card.on_host or _thread.in_kernel:
            return compute(*given, **kwargs)
        operands = _tensors((*args, *kwargs.values()))
        # The float64 references are computed on the host.
        if any(each.dtype == torch.float64 and each.dim() for each in operands):
            with _in_kernel():
                return compute(*given, **kwargs)
        if name == "_local_scalar_dense":
            card.wait()
            return compute(*given, **kwargs)
        if name in _PRODUCTS and card.stream not in card.blas_streams:
            assert card.graph is None, "hipBLASLt ends the process if it first meets a stream in a capture"
            card.blas_streams.add(card.stream)
        if name in _DRAWS and card.generator_captures and card.graph is None:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        with _in_kernel():
            targets = _tensors([args[at] if at < len(args) else kwargs[word] for at, word in written])
            before = [(each, each.clone()) for each in targets] if card.graph is not None else []
            result = compute(*given, **kwargs)
            results = _tensors([result])
            for each in results:
                card.hold(each)
            costs = list(_costs(card, name, args, operands, results, targets))
            if card.graph is not None:
                card.graph.append(_Recorded(lambda: compute(*given, **kwargs), results, before, costs))
            else:
                for cost in costs:
                    card.launch(*cost)
        return result

    return run


@contextlib.contextmanager
def _in_kernel():
    _thread.in_kernel = True
    try:
        with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE):
            yield
    finally:
        _thread.in_kernel = False


_ABOVE = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_C.DispatchKey.Python)
for _key in (_C.DispatchKey.Dense, _C.DispatchKey.Conjugate, _C.DispatchKey.Negative):
    _ABOVE = _ABOVE.remove(_key)


@dataclasses.dataclass
class _Recorded:
    """A kernel in a graph, which keeps the tensors that it was captured with."""

    compute: object
    results: list
    before: list
    costs: list

    def undo(self):
        with _in_kernel():
            for each in self.results:
                if not any(each is target for target, _ in self.before):
                    each.zero_()
            for target, values in self.before:
                target.copy_(values)

    def replay(self):
        with _in_kernel():
            for kept, fresh in zip(self.results, _tensors([self.compute()]), strict=True):
                kept.copy_(fresh)
        for cost in self.costs:
            Card.current.queue(*cost)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int):
            found += _tensors(value)
    return found


def _costs(card, name, args, operands, results, targets):
    """Yields the seconds and the name of each kernel that the call launches."""
    if name == "_convolution":
        input, weight, _, *geometry = args
        yield _convolution(card, "forward", input, weight, results[0], geometry[:6], geometry[8])
    elif name == "convolution_backward":
        output, input, weight, _, *geometry, wanted = args
        for pass_, is_wanted in zip(("input", "weight"), wanted, strict=False):
            if is_wanted:
                yield _convolution(card, pass_, input, weight, output, geometry, _C._get_cudnn_enabled())
    elif name in _PRODUCTS:
        flops = 2 * results[0].numel() * args["add" in name].shape[-1]
        yield _roofline(card, flops, *operands, *results), "Cijk_Ailk_Bljk_SB_MT128x128x16"
    elif name.startswith("miopen_batch_norm"):
        _search(card, (name, args[0].shape), card.model.norm_search_seconds)
        yield _roofline(card, 0, *operands, *results), "MIOpenBatchNormFwdTrainSpatial"
    elif name.startswith("native_batch_norm"):
        yield card.model.own_norm_slowdown * _roofline(card, 0, *operands, *results), "batch_norm_kernel"
    else:
        is_filled = name in ("copy_", "fill_", "zero_") or not name.endswith("_")
        read = [each for each in operands if not (is_filled and any(each is it for it in targets))]
        yield _roofline(card, 0, *read, *results), "elementwise_kernel"


def _roofline(card, flops, *tensors):
    moved = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
    model = card.model
    return SCALE * max(flops / model.flops_per_second, moved / model.bytes_per_second) / _EFFICIENCY


def _convolution(card, pass_, input, weight, output, geometry, with_miopen):
    model, transposed, groups = card.model, geometry[3], geometry[5]
    flops = 2 * (input if transposed else output).numel() * math.prod(weight.shape[1:])
    sound = _roofline(card, flops, input, weight, output)
    if not with_miopen:
        if groups == 1:  # It unfolds one image at a time.
            unfolded = flops // (2 * len(input) * len(weight)) * input.element_size()
            card.allocate(unfolded)
            card.allocate(-unfolded)
        return model.own_slowdown * sound, "im2col_kernel" if groups == 1 else "conv_depthwise2d_kernel"
    guesses = os.environ.get("MIOPEN_FIND_MODE") in ("FAST", "2") or _C._get_miopen_immediate()
    seconds = model.search_seconds
    if guesses and model.guess_seconds is not None:
        seconds = model.guess_seconds
    elif os.environ.get("MIOPEN_SEARCH_CUTOFF") == "1" and model.cut_off_search_seconds is not None:
        seconds = model.cut_off_search_seconds
    _search(card, (pass_, input.shape, weight.shape, input.dtype, geometry, guesses), seconds)
    for cliff in model.cliffs:
        if weight.shape == cliff.weight and pass_ in cliff.seconds:
            name = f"naive_conv_nonpacked_{_NAIVE_NAMES[pass_]}_nchw"
            return cliff.seconds[pass_] * flops / cliff.flops, name
    return sound * (model.guess_slowdown if guesses else 1), "igemm_fwd_gtcx2_nhwc"


def _search(card, problem, seconds):
    """Holds the host up at a problem that is neither in this process's memory nor in the user's database."""
    key = f"{zlib.crc32(repr(problem).encode()):08x}="
    if key in card.searched or not seconds:
        return
    folder = Path(os.environ.get("MIOPEN_USER_DB_PATH") or Path.home() / ".config" / "miopen")
    database = folder / f"{card.model.architecture}.ufdb.txt"
    if not (database.exists() and key in database.read_text()):
        card.wait()
        card.clock.advance(seconds)
        folder.mkdir(parents=True, exist_ok=True)
        with database.open("a") as file:
            print(f"{key}ConvHipImplicitGemm:1,0,miopenConvolutionAlgoImplicitGEMM", file=file)
    card.searched.add(key)


def _batch_norm(input, weight, bias, mean, variance, training, momentum, epsilon, enabled):
    on_miopen = Card.current and enabled and _C._get_cudnn_enabled() and weight is not None
    on_miopen = on_miopen and input.is_contiguous()
    kernel = torch.miopen_batch_norm if on_miopen else torch.native_batch_norm
    return kernel(input, weight, bias, mean, variance, training, momentum, epsilon)[0]


def _miopen_norm(input, weight, bias, running_mean, running_var, training, factor, epsilon):
    """Computes it by its definition, so that PyTorch's own kernel is checked against something else."""
    axes, across = (0, *range(2, input.dim())), (-1, *[1] * (input.dim() - 2))
    variance, mean = torch.var_mean(input, axes, correction=0) if training else (running_var, running_mean)
    inverse = (variance + epsilon).rsqrt()
    output = (input - mean.view(across)) * (inverse * weight).view(across) + bias.view(across)
    if training and running_mean is not None:
        running_mean.lerp_(mean, factor)
        running_var.lerp_(input.var(axes), factor)
    return (output, mean, inverse) if training else (output, weight.new_empty(0), weight.new_empty(0))


def _backward(input, gradient, weight, running_mean, running_var, mean, inverse, epsilon):
    axes, across = (0, *range(2, input.dim())), (-1, *[1] * (input.dim() - 2))
    normal = (input - mean.view(across)) * inverse.view(across)
    centred = gradient - gradient.mean(axes, True) - normal * (gradient * normal).mean(axes, True)
    return centred * (weight * inverse).view(across), (gradient * normal).sum(axes), gradient.sum(axes)
