"""Sets a measured process up for its job, as soon as it has imported PyTorch."""

from __future__ import annotations

import atexit
from contextlib import ExitStack

import torch

from uncliff.launch.events import EventWriter, Job
from uncliff.launch.measured import Watchdog
from uncliff.pytorch import dispatch
from uncliff.pytorch.capture.experiments import Perturbation, Trial
from uncliff.pytorch.capture.operator_steps import OperatorSteps
from uncliff.pytorch.capture.operator_timer import HEAVY_OPERATORS, OperatorTimer
from uncliff.pytorch.capture.python_share import start_sampling
from uncliff.pytorch.capture.recorder import Recorder
from uncliff.pytorch.capture.sites import CallSites
from uncliff.pytorch.capture.step_hooks import StepHooks
from uncliff.pytorch.devices import built_device_types
from uncliff.pytorch.planned import PlannedKernels
from uncliff.pytorch.settings import apply_settings


def start_recording(job: Job, log: EventWriter, watchdog: Watchdog) -> None:
    torch.manual_seed(job.seed)
    recorder, sites = Recorder(job, log, watchdog), CallSites()
    StepHooks(recorder, sites).install()
    atexit.register(recorder.save_progress)

    policy: dispatch.Policy | None = None
    operators: set[tuple[str, str]] = set()
    if job.plan:
        policy = planned = PlannedKernels(job.plan.entries, job.plan.machine, recorder.warn)
        operators = planned.operators
        if job.mode == "perturb":
            policy = Perturbation(planned)
        else:
            apply_settings(job.plan, ExitStack(), recorder.warn)
        if job.mode == "trial":
            policy = Trial(recorder, planned, job.plan.entries)
    if job.mode == "profile":
        policy = OperatorTimer(recorder, sites)
        start_sampling(recorder)
    if job.limit.marks is None or job.limit.marks[0] == "operator":
        policy = OperatorSteps(recorder, policy)
        operators = {(name, device) for name in HEAVY_OPERATORS for device in built_device_types()}
    dispatch.set_policy(policy, operators)
