"""Sets a process up to record its job."""

from __future__ import annotations

import atexit
from contextlib import ExitStack

import torch

from uncliff.inprocess.events import EventLog, Job
from uncliff.inprocess.measured import Stopper
from uncliff.pytorch.capture.checking import CallChecks
from uncliff.pytorch.capture.compiled_time import time_compiled_graphs
from uncliff.pytorch.capture.cpu_fallbacks import time_cpu_fallbacks
from uncliff.pytorch.capture.experiments import Perturbation, Trial, operators_changed_wholesale
from uncliff.pytorch.capture.gpu_activity import (
    count_host_syncs,
    notice_benchmark_flag,
    notice_own_profiler,
    record_last_step,
)
from uncliff.pytorch.capture.observed_calls import ObservedCall, show_calls_to
from uncliff.pytorch.capture.on_cpu import OnCpu
from uncliff.pytorch.capture.operator_steps import OperatorSteps
from uncliff.pytorch.capture.operator_timer import OperatorTimer
from uncliff.pytorch.capture.quiet_steps import QuietSteps
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.step_hooks import StepHooks
from uncliff.pytorch.cluster.rendezvous import redirect_taken_port
from uncliff.pytorch.hooks import dispatch
from uncliff.pytorch.hooks.dispatch import Policy
from uncliff.pytorch.hooks.routable import HEAVY_OPERATORS
from uncliff.pytorch.policies.activation import activate_policy, planned_kernels, prepare_plan
from uncliff.pytorch.regions.optimizers import perturb_optimizers, race_optimizers
from uncliff.pytorch.regions.trials import start_trials

_for_life = ExitStack()


def record_process(job: Job, log: EventLog, stopper: Stopper) -> None:
    """Records from the import of PyTorch until the process ends."""
    torch.manual_seed(job.seed)
    redirect_taken_port()
    atexit.register(start_recording(job, log, stopper, _for_life).save_progress)


def start_recording(job: Job, log: EventLog, stopper: Stopper, undo: ExitStack) -> Recorder:
    return start_hooks(Recorder(job, log, stopper), undo)


def start_hooks(recorder: Recorder, undo: ExitStack) -> Recorder:
    job = recorder.job
    sites = CallSites(lambda: recorder.thread.in_optimizer)
    undo.callback(recorder.retire)
    StepHooks(recorder, sites, undo).install()

    plan = job.plan
    timer = OperatorTimer(recorder, sites) if job.mode == "profile" else None
    policy = timer or _policy(recorder, undo)
    operators = {entry.problem.operator for entry in plan.entries} if plan else set()
    if plan and job.mode == "perturb":
        operators |= operators_changed_wholesale(plan)
    if timer or (job.limit.marks and job.limit.marks[0] == "operator"):
        policy = steps = OperatorSteps(recorder, policy, timer.observe if timer else ObservedCall.run)
        operators |= set(HEAVY_OPERATORS)
        sees_all = show_calls_to(steps.observe, undo)
        if timer and sees_all:
            recorder.lines.start(undo)
        elif timer:
            recorder.warn("This PyTorch does not let uncliff see light operators, so they count as Python.")
    if policy:
        activate_policy(policy, operators, undo)
    _start_observers(recorder, undo)
    return recorder


def _policy(recorder: Recorder, undo: ExitStack) -> Policy | None:
    mode, plan = recorder.job.mode, recorder.job.plan
    if plan is None:
        return None
    if mode == "check":
        start_trials(plan.module_regions, recorder.log.write, undo, timed=False)
        return CallChecks(planned_kernels(plan, recorder.warn), recorder.log.write)
    if mode == "perturb":
        planned = planned_kernels(plan, recorder.warn)
        perturb_optimizers(plan.optimizer_regions, undo)
        return Perturbation(planned, plan)
    planned = prepare_plan(plan, undo, recorder.warn, recorder.leave_out_tracing)
    if mode == "regions":
        start_trials(plan.module_regions, recorder.log.write, undo)
    return Trial(recorder, planned, plan.entries) if mode == "trial" else planned


def _start_observers(recorder: Recorder, undo: ExitStack) -> None:
    mode = recorder.job.mode
    if mode == "profile":
        recorder.after_mark = QuietSteps(recorder).at_mark
        undo.callback(dispatch.pause, False)
        time_compiled_graphs(recorder, undo)
        count_host_syncs(recorder, undo)
        time_cpu_fallbacks(recorder, undo)
        notice_own_profiler(recorder, undo)
        notice_benchmark_flag(recorder, undo)
    elif mode == "optimizers":
        race_optimizers(recorder.log.write, undo)
    elif mode == "activity":
        record_last_step(recorder)
    elif mode == "on-cpu":
        undo.enter_context(OnCpu(recorder))
