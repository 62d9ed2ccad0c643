"""Finds causes on the host's side of a GPU job."""

from __future__ import annotations

from collections.abc import Iterator

from uncliff.model.evidence import Evidence
from uncliff.model.profile import Profile
from uncliff.model.report import Finding
from uncliff.model.units import counted, duration, percent, times
from uncliff.rules.rule import GITHUB, MIOPEN, PYTORCH_ISSUES, ROCM_LIBRARIES, Rule, pytorch_check

IDLE_SHARE = 0.5  # Of the step, apart from its wait for data.
LONGEST_LAUNCH_SECONDS = 2e-4  # A host that takes longer for each kernel is busy with something else.
LAUNCH_FIX = (
    'use a larger batch, or capture the step in a graph: `torch.compile(model, mode="reduce-overhead")`'
)
_KEEPING_UP_SHARE, _BUSY_HOST_SHARE = 0.1, 0.8
_COSTLY_FALLBACK = 0.05
_CLEAR_GAIN = 1.15


LAUNCH_BOUND = Rule(
    code="launch-bound",
    explanation="The GPU waits for the host to launch many small kernels.",
    applies_to="Any GPU.",
    fix='Use a larger batch, or `model = torch.compile(model, mode="reduce-overhead")`.',
)


@pytorch_check
def launch_bound(evidence: Evidence) -> Iterator[Finding]:
    profile, step = evidence.profile, evidence.profile.step
    if not profile.steady:
        return
    if not step.gpu_busy_seconds or not step.gpu_launches:
        yield from _launch_bound_without_profiler(profile)
        return
    issuing, busy = step.seconds - step.data_seconds, step.gpu_busy_seconds
    if busy > (1 - IDLE_SHARE) * issuing or issuing > LONGEST_LAUNCH_SECONDS * step.gpu_launches:
        return
    yield LAUNCH_BOUND.finding(
        message=(
            f"the GPU is idle for {percent((issuing - busy) / step.seconds)} of each step, "
            "waiting for Python to launch its kernels"
        ),
        evidence=[
            (
                f"{counted(step.gpu_launches, 'kernel')} of {duration(busy / step.gpu_launches)} on "
                f"average: busy for {duration(busy)} of {duration(step.seconds)}"
            ),
            (
                "estimate, not measured: "
                f"graph capture would give up to {times(step.seconds / (busy + step.data_seconds))}"
            ),
            f"estimate, not measured: the GPU has room for {times(issuing / busy)} the batch in the same time",
        ],
        fix=_graphs_in_plan(evidence) or LAUNCH_FIX,
    )


def _graphs_in_plan(evidence: Evidence) -> str | None:
    speedups = [each.speedup for each in evidence.plan.module_regions if each.strategy == "graph"]
    return f"GPU graphs, up to {times(max(speedups))} on a module" if speedups else None


def _launch_bound_without_profiler(profile: Profile) -> Iterator[Finding]:
    """Judges by the GPU's queue, which is empty after a pass if the host is the bottleneck."""
    step = profile.step
    if (
        step.gpu_wait_seconds is None
        or step.host_seconds is None
        or step.inner_syncs
        or profile.cpu_fallbacks
    ):
        return
    issuing, calls = (
        step.seconds - step.data_seconds,
        sum(each.calls_per_step for each in profile.operators if each.on_gpu),
    )
    keeps_up = (
        step.gpu_wait_seconds < _KEEPING_UP_SHARE * issuing and step.host_seconds > _BUSY_HOST_SHARE * issuing
    )
    if keeps_up and issuing < LONGEST_LAUNCH_SECONDS * calls:
        on_mps = any(each.problem.device_type == "mps" for each in profile.operators)
        yield LAUNCH_BOUND.finding(
            severity="info",
            message="the GPU finishes its work as fast as Python can launch it, so the host sets the pace",
            evidence=[
                f"of {duration(step.seconds)} a step, the host waits for the GPU for {duration(step.gpu_wait_seconds)}",
                "no profiler was available to measure the GPU's idle time",
            ],
            fix="use a larger batch" if on_mps else LAUNCH_FIX,
        )


GPU_TIMER_BROKEN = Rule(
    code="gpu-timer-broken",
    explanation="The GPU's event timer reads zero or less, so a library's search fails or picks at random, and "
    "times taken with events are wrong.",
    applies_to="HIP, mostly on Windows and on integrated GPUs.",
    fix="Restart the machine, and update the driver and the wheel. Until then, bypass MIOpen with "
    "`torch.backends.cudnn.enabled = False`.",
    sources=(f"{MIOPEN}/issues/3964", f"{ROCM_LIBRARIES}/pull/6379"),
)


@pytorch_check
def broken_timer(evidence: Evidence) -> Iterator[Finding]:
    if evidence.timer_is_broken:
        yield GPU_TIMER_BROKEN.finding(
            "the GPU's event timer reads zero or less, so its libraries cannot tell which kernel is fastest",
            ["the times in this report were taken by the clock instead"],
        )


CPU_FALLBACK = Rule(
    code="cpu-fallback",
    explanation="An operator has no kernel for the GPU, so its tensors are copied to the CPU and back on every "
    "call.",
    applies_to="PyTorch on MPS, DirectML and XPU; TensorFlow.",
    fix="`pip install --upgrade torch`, since each release adds kernels, or move that operator out of the step.",
    sources=(f"{PYTORCH_ISSUES}/77764",),
)


@pytorch_check
def cpu_fallbacks(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    if not (fallbacks := profile.cpu_fallbacks):
        return
    seconds = min(sum(each.seconds for each in fallbacks), profile.step.seconds)
    yield CPU_FALLBACK.finding(
        severity="warning" if seconds > _COSTLY_FALLBACK * profile.step.seconds else "info",
        message=f"MPS has no kernel for {', '.join(each.operator for each in fallbacks[:3])}, so the CPU runs it: "
        f"{percent(seconds / profile.step.seconds)} of the step, copies included",
        evidence=[
            f"{each.operator} at {each.location}: {counted(each.calls, 'call')}, {duration(each.seconds)} a step"
            for each in fallbacks
        ],
        fix="use an operator that MPS has, or a newer PyTorch, which may have this one",
        location=fallbacks[0].location,
    )


GPU_NOT_FASTER = Rule(
    code="gpu-not-faster",
    explanation="Measured figures show the GPU no faster than the CPU. Either the work is too small to fill it, or "
    "a layer falls on a slow kernel.",
    applies_to="Any GPU.",
    fix="Try a larger batch, and find the slow layer with `uncliff run SCRIPT`. Until then, the CPU is as good.",
    sources=(f"{PYTORCH_ISSUES}/138898", f"{GITHUB}/ROCm/tensorflow-upstream/issues/895"),
)


@pytorch_check
def gpu_not_faster(evidence: Evidence) -> Iterator[Finding]:
    if (trial := evidence.trials.on_cpu) is None:
        return
    planned = evidence.speedup is not None and not evidence.plan.empty
    gpu_seconds = trial.gpu_seconds / (evidence.speedup.median if evidence.speedup and planned else 1.0)
    if (gain := gpu_seconds / trial.cpu_seconds) < 1:
        return
    comparison = (
        f"the CPU is {times(gain)} faster than the GPU"
        if gain > _CLEAR_GAIN
        else "the GPU is no faster than the CPU"
    )
    yield GPU_NOT_FASTER.finding(
        message=f"at this batch size {comparison}",
        evidence=[
            f"the same steps took {duration(trial.cpu_seconds)} on the CPU and {duration(gpu_seconds)} on the GPU"
            + (" with the plan" if planned else "")
        ],
        fix="run this script on the CPU, or give the GPU a larger batch",
        saves_seconds=gpu_seconds - trial.cpu_seconds,
    )
