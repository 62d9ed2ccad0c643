"""Hooks the calls that give a script's steps away."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader
from torch.utils.weak import WeakIdKeyDictionary

from uncliff.inprocess.code_ahead import training_lies_ahead
from uncliff.inprocess.events import ModelCall
from uncliff.inprocess.user_code import frames
from uncliff.model.profile import StepKind
from uncliff.process.import_hooks import on_import
from uncliff.pytorch.capture.late_stages import LateStages, parameter_count, unfreeze_ahead_of_script
from uncliff.pytorch.capture.module_times import ModuleTimes
from uncliff.pytorch.capture.rank_waits import RankWaits
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.spawned_ranks import refuse_spawned_ranks
from uncliff.pytorch.capture.values import digest_loss, digest_output, needs_grad
from uncliff.pytorch.hooks.dynamo import hidden, is_compiling, never_compiled
from uncliff.pytorch.hooks.observer import observe_this_thread, unobserved
from uncliff.pytorch.regions.clipping import replace_clipping
from uncliff.pytorch.regions.modules import why_unsupported

# Later calls follow the tokens chosen so far, and rounding can flip a near tie.
_COMPARED_CALLS_IN_GENERATE = 2


@hidden
def _has_parameters(module: torch.nn.Module) -> bool:
    """Tells a model from a transform or a loss, which has no parameters and whose calls are no sign of a step."""
    return next(torch.nn.Module.parameters(module), None) is not None


def _owner_of(module: torch.nn.Module) -> torch.nn.Module:
    """Finds the outermost module on the call stack that holds this one.

    A method such as Lightning's `training_step` calls a model's parts without calling the model.
    """
    owner = module
    for frame in frames():
        if frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            caller: Any = frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(caller), torch.nn.Module) and any(each is owner for each in caller.modules()):
                owner = caller
    return owner


class StepHooks:
    def __init__(self, recorder: Recorder, sites: CallSites, undo: ExitStack) -> None:
        self._undo = undo
        self._recorder = recorder
        self._sites = sites
        self._calls_in_generate: int | None = None
        self._rank_waits = RankWaits(recorder)
        self._looked_ahead = False
        self._named: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._trained: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._sizes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._prefilled: set[int] = set()  # The modules that this call of `generate` has called.
        self._stages = LateStages(recorder)

    def install(self) -> None:
        self._hook_modules()
        for name in ("backward", "grad"):
            self._hook_backward(name)
        self._hook_optimizers()
        replace_clipping(self._as_optimizer, self._undo)
        for owner, name in (
            (dataloader.DataLoader, "__iter__"),
            (dataloader._BaseDataLoaderIter, "__next__"),
        ):
            self._hook_loader(owner, name)
        on_import("transformers.generation.utils", self._hook_generate)
        self._rank_waits.install(self._patch)
        refuse_spawned_ranks(self._recorder, self._patch)

    def _patch(self, owner: object, name: str, replacement: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    @hidden
    def _begin(self, kind: StepKind, key: str, module: torch.nn.Module) -> float:
        observe_this_thread()
        self._recorder.has_model = True  # One that was unpickled has registered no parameter.
        self._recorder.end_setup()
        with self._recorder as now:
            if self._recorder.job.mode == "profile" and module not in self._named:
                self._named[module] = True
                self._sites.learn_names(_owner_of(module))
            if not self._looked_ahead and self._recorder.finder.marks[kind]:
                self._looked_ahead = True
                if self._recorder.awaited != "optimizer" and training_lies_ahead(sys._getframe()):
                    self._recorder.awaited = "backward"
            if module.training and torch.is_grad_enabled() and module not in self._trained:
                self._trained[module] = True
                if not self._recorder.job.keep_writes:
                    self._recorder.state.unfrozen |= unfreeze_ahead_of_script(module)
            self._recorder.lines.note_model_call()
            if kind == "module" and self._recorder.job.mode == "profile":
                self._stages.before_call(module)
            self._recorder.may_stop(kind, key, now)
        return now

    @hidden
    def _describe(self, module: torch.nn.Module) -> ModelCall:
        phase: Literal["forward", "prefill", "decoding"] = "forward"
        with self._recorder:
            if self._calls_in_generate is not None:
                phase = "decoding" if id(module) in self._prefilled else "prefill"
                self._prefilled.add(id(module))
            self._recorder.state.in_awaited_model = False
            if not self._sizes.get(module):
                self._sizes[module] = parameter_count(module)
            return ModelCall(phase, torch.is_grad_enabled(), module.training, self._sizes[module])

    @hidden
    def _end(
        self,
        kind: StepKind,
        key: str,
        start: float | None,
        output: object = None,
        model: ModelCall | None = None,
    ) -> None:
        recorder = self._recorder
        compared = output is not None and not recorder.finder.outranked("generate")
        if compared and self._calls_in_generate is not None:
            self._calls_in_generate += 1
            compared = self._calls_in_generate <= _COMPARED_CALLS_IN_GENERATE
        if compared:
            with recorder, unobserved():
                recorder.state.outputs_need_grad |= needs_grad(output)
                recorder.add_digests(digest_output(output, "tokens" if kind == "generate" else "output"))
        with unobserved():
            self._rank_waits.add_up()
        recorder.mark(kind, key, start, model)

    def _hook_modules(self) -> None:
        # Not a global forward hook, which torch.compile would trace and warn about.
        call: Callable[..., Any] = torch.nn.Module._call_impl
        recorder, running = self._recorder, self._sites.running
        inner_call = call
        recorder.state.why_no_regions = why_unsupported()
        if recorder.job.mode == "profile" and not recorder.state.why_no_regions:
            inner_call = functools.partial(ModuleTimes(recorder).call, call)
        outermost_call = torch.no_grad()(call) if recorder.job.mode == "no-grad" else inner_call

        @functools.wraps(call)
        @never_compiled
        def watched_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not recorder.active:
                return call(module, *args, **kwargs)
            running.modules.append(module)
            try:
                enclosed = recorder.thread.in_module or recorder.in_backward or recorder.thread.in_loader
                if enclosed or not _has_parameters(module):
                    return inner_call(module, *args, **kwargs)
                key = f"{type(module).__name__}@{id(module)}"
                start = self._begin("module", key, module)
                recorder.thread.in_module = True
                try:
                    output = outermost_call(module, *args, **kwargs)
                except Exception as error:
                    recorder.note_error(error)
                    raise
                finally:
                    recorder.thread.in_module = False
                self._end("module", key, start, output, self._describe(module))
                return output
            finally:
                running.modules.pop()

        def note_model(module: object, name: str, parameter: object) -> None:
            recorder.has_model |= parameter is not None

        self._patch(torch.nn.Module, "_call_impl", watched_call)
        self._undo.callback(register_module_parameter_registration_hook(note_model).remove)

    def _hook_backward(self, name: str) -> None:
        backward, recorder = getattr(torch.autograd, name), self._recorder

        @hidden
        def note_loss(tensors: object) -> float:
            recorder.end_setup()
            with recorder as now, unobserved():
                recorder.end_gap()
                recorder.lines.note_model_call()
                recorder.may_stop("backward", name, now)
                recorder.add_digests(digest_loss(tensors))
                self._rank_waits.before_backward(tensors)
            return now

        @functools.wraps(backward)
        @never_compiled
        def watched_backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not recorder.active or recorder.in_backward:
                return backward(*args, **kwargs)
            start = note_loss(args[0] if args else kwargs.get("tensors", kwargs.get("outputs")))
            recorder.in_backward = True
            try:
                gradients = backward(*args, **kwargs)
            except Exception as error:
                recorder.note_error(error)
                raise
            finally:
                recorder.in_backward = False
                recorder.begin_gap()
                self._rank_waits.after_backward()
            self._end("backward", name, start)
            return gradients

        # TorchScript knows it by its address, which another function gets once this one is freed.
        builtins = torch.jit._builtins._get_builtin_table()
        builtins[id(watched_backward)] = f"aten::{name}"
        self._undo.callback(builtins.pop, id(watched_backward), None)
        self._patch(torch.autograd, name, watched_backward)

    def _hook_optimizers(self) -> None:
        initialize, recorder = torch.optim.Optimizer.__init__, self._recorder

        @functools.wraps(initialize)
        def watched_initialize(*args: Any, **kwargs: Any) -> None:
            recorder.awaited = "optimizer"
            recorder.state.has_optimizer = True
            initialize(*args, **kwargs)

        starts: dict[int, float] = {}

        @hidden
        def note_start(optimizer: object) -> None:
            with recorder as now:
                starts[id(optimizer)] = now
                recorder.lines.note_model_call()

        @never_compiled
        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if not is_compiling() and recorder.active:
                recorder.end_setup()
                note_start(optimizer)
                recorder.thread.in_optimizer = True

        @never_compiled
        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if not is_compiling() and recorder.active:
                recorder.thread.in_optimizer = False
                key = f"{type(optimizer).__name__}@{id(optimizer)}"
                self._end("optimizer", key, starts.pop(id(optimizer), None))

        self._patch(torch.optim.Optimizer, "__init__", watched_initialize)
        self._undo.callback(register_optimizer_step_pre_hook(before_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(after_step).remove)

    def _as_optimizer(self, clip: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        thread = self._recorder.thread

        def watched_clip(*args: Any, **kwargs: Any) -> torch.Tensor:
            if is_compiling() or thread.in_optimizer:
                return clip(*args, **kwargs)
            thread.in_optimizer = True
            try:
                return clip(*args, **kwargs)
            finally:
                thread.in_optimizer = False

        return watched_clip

    def _hook_loader(self, owner: type, name: str) -> None:
        load, recorder = getattr(owner, name), self._recorder

        @functools.wraps(load)
        @never_compiled
        def watched_load(loader: Any) -> Any:
            if not recorder.active or recorder.thread.in_loader:
                return load(loader)
            if isinstance(loader, dataloader.DataLoader):
                recorder.state.loader_workers = loader.num_workers
                recorder.state.prefetched_batches = loader.num_workers * (loader.prefetch_factor or 0)
            start = time.perf_counter()
            recorder.thread.in_loader = True
            if waits := recorder.thread.makes_steps:
                recorder.lines.waits_for_data = True
            try:
                with unobserved():
                    return load(loader)
            finally:
                recorder.thread.in_loader = False
                if waits:
                    recorder.lines.waits_for_data = False
                    recorder.totals.data_seconds += time.perf_counter() - start

        self._patch(owner, name, watched_load)

    def _hook_generate(self) -> None:
        mixin = getattr(sys.modules["transformers.generation.utils"], "GenerationMixin", None)
        if mixin is None or not self._recorder.active:
            return
        generate, recorder = mixin.generate, self._recorder

        @functools.wraps(generate)
        @never_compiled
        def watched_generate(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                is_compiling()
                or not recorder.active
                or recorder.thread.in_module
                or self._calls_in_generate is not None
            ):
                return generate(model, *args, **kwargs)
            start = self._begin("generate", "generate", model)
            recorder.awaited = recorder.awaited or "generate"
            self._calls_in_generate, self._prefilled = 0, set()
            try:
                output = generate(model, *args, **kwargs)
            finally:
                self._calls_in_generate = None
            self._end("generate", "generate", start, output)
            return output

        self._patch(mixin, "generate", watched_generate)
