"""Sets a process up to record its job."""

from __future__ import annotations

import atexit
from contextlib import ExitStack

import torch

from uncliff.launch.events import EventLog, Job
from uncliff.launch.measured import Stopper
from uncliff.model.problem import CONVOLUTION
from uncliff.pytorch.activation import activate_policy
from uncliff.pytorch.capture.experiments import Perturbation, Trial
from uncliff.pytorch.capture.host_syncs import count_host_syncs
from uncliff.pytorch.capture.operator_steps import OperatorSteps
from uncliff.pytorch.capture.operator_timer import OperatorTimer
from uncliff.pytorch.capture.python_share import start_sampling
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.step_hooks import StepHooks
from uncliff.pytorch.dispatch import HEAVY_OPERATORS, Policy
from uncliff.pytorch.kept_layout import KeptLayout
from uncliff.pytorch.planned import PlannedKernels
from uncliff.pytorch.settings import apply_settings

_for_life = ExitStack()


def record_process(job: Job, log: EventLog, stopper: Stopper) -> None:
    """From the import of PyTorch until the process ends."""
    torch.manual_seed(job.seed)
    atexit.register(start_recording(job, log, stopper, _for_life).save_progress)


def start_recording(job: Job, log: EventLog, stopper: Stopper, undo: ExitStack) -> Recorder:
    recorder, sites = Recorder(job, log, stopper), CallSites()
    undo.callback(recorder.retire)
    StepHooks(recorder, sites, undo).install()

    policy: Policy | None = None
    operators: set[str] = set()
    if job.mode == "profile":
        policy = OperatorTimer(recorder, sites)
        start_sampling(recorder)
        count_host_syncs(recorder, undo)
    elif job.plan:
        policy = planned = PlannedKernels(job.plan.entries, job.plan.machine, recorder.warn)
        operators = planned.operators
        if job.mode == "perturb":
            policy = Perturbation(planned, every_convolution=job.plan.layout is not None)
        else:
            apply_settings(job.plan, undo, recorder.warn)
        if job.mode == "trial":
            policy = Trial(recorder, planned, job.plan.entries)
    if policy and job.plan and job.plan.layout:
        operators |= {CONVOLUTION}
        policy = policy if job.mode == "perturb" else KeptLayout(policy)
    if job.mode == "profile" or (job.limit.marks and job.limit.marks[0] == "operator"):
        policy = OperatorSteps(recorder, policy)
        operators |= set(HEAVY_OPERATORS)
    if policy:
        activate_policy(policy, operators, undo)
    return recorder
