"""Runs a GPU script again, for what a profile that waits at every operator cannot show."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean, median

from msgspec.structs import replace

from uncliff.frameworks import framework_of
from uncliff.inprocess.events import GpuBusy, Limit, Mode
from uncliff.model.evidence import Evidence
from uncliff.model.plan import Plan
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.model.trials import CpuTrial
from uncliff.operators.cost import flops
from uncliff.operators.sizes import layer_key, resized, sizes_of
from uncliff.run.recording.gpu_profile import without_delays
from uncliff.run.recording.phases import step_phases
from uncliff.run.recording.profiling import profile_of
from uncliff.run.recording.recording import Recording, Step
from uncliff.run.recording.runner import ScriptRunner

Repeat = Callable[[Recording, Mode, Plan | None], Recording]

_BEYOND_A_MACS_CPU_FLOPS = 3e12
_FEWEST_STEPS, _LONG_SECONDS, _SEARCH_FACTOR = 4, 10.0, 4.0
_PROFILER_FAILS = (
    "The script hung or crashed under PyTorch's profiler, as it can with rocprofiler-sdk 1.3.2, "
    "so the GPU's busy time and its kernels' names are missing."
)
_INTERRUPTED = "The step was timed with a wait for the GPU at each operator, so the real one is shorter."


def look_past_searches(
    evidence: Evidence, first: Recording, runner: ScriptRunner, limit: Limit, announce: Callable[[str], None]
) -> None:
    """Finds the layers whose sizes keep changing, where MIOpen's searches left too few steps to tell."""
    profile = evidence.profile
    unrepeated = [each for each in profile.operators if each.is_miopen_convolution and not each.warm]
    seconds = sum(each.first_call_seconds for each in unrepeated)
    was_cut_short = first.stopped and len(first.steps) < _FEWEST_STEPS and not profile.searches_at_new_sizes
    if runner.ranks > 1 or not was_cut_short or seconds < max(_LONG_SECONDS, profile.step.seconds / 2):
        return
    announce("Running more steps without MIOpen's search")
    again = profile_of(runner.capture_without_searches(replace(limit, steps=_FEWEST_STEPS)))
    changing = {layer_key(each.problem): each for each in again.operators if each.new_size_share}
    unsearched = {each.problem: each for each in again.operators}

    def marked(operator: OperatorProfile) -> OperatorProfile:
        if operator.warm or (later := changing.get(layer_key(operator.problem))) is None:
            same = unsearched.get(operator.problem) if operator.outputs is None else None
            # The run ended within a search that is paid only once, which no candidate should get credit for.
            if same and _SEARCH_FACTOR * same.call_seconds < operator.call_seconds:
                return replace(operator, outputs=same.outputs, raceable=False)
            return operator
        outputs = operator.outputs
        if outputs is None:  # The run ended within its search.
            other = resized(later.problem, later.outputs or (), sizes_of(operator.problem) or ())
            outputs = other and other[1]
        return replace(operator, new_size_share=min(1.0, 1 / operator.calls_per_step), outputs=outputs)

    operators = list(map(marked, profile.operators))
    evidence.profile = replace(
        profile, operators=operators, gpu_peak_bytes=again.gpu_peak_bytes or profile.gpu_peak_bytes
    )


def observe_gpu(
    evidence: Evidence, first: Recording, repeat: Repeat | None, announce: Callable[[str], None]
) -> None:
    """Times the step without waits for the GPU. `repeat` is None for a script that must not run again."""
    profile = evidence.profile
    if not profile.on_gpu or not framework_of(evidence.plan.machine).tunes_gpus:
        return
    if profile.has_long_searches:  # Beside those, the waits are nothing.
        return
    if repeat is None:
        evidence.notes.append(_INTERRUPTED)
        return
    announce("Timing the GPU's work")
    run = repeat(first, "time" if first.state.uses_profiler else "activity", None)
    if not first.state.uses_profiler and not _is_whole(run, first):
        announce("Timing the GPU's work without the profiler")
        run = repeat(first, "time", None)
        if _is_whole(run, first):
            evidence.profiler_fails = True
            evidence.notes.append(_PROFILER_FAILS)
    if run.status or len(run.steps) < 2:
        evidence.notes.append(_INTERRUPTED)
        return
    evidence.profile = profile = _uninterrupted(profile, run)
    work = sum(each.calls_per_step * flops(each.problem) for each in profile.operators)
    if "mps" in evidence.plan.machine.devices and work < _BEYOND_A_MACS_CPU_FLOPS * profile.step.seconds:
        announce("Timing the same steps on the CPU")
        evidence.trials = replace(evidence.trials, on_cpu=_compared(run, repeat(first, "on-cpu", None)))


def _is_whole(run: Recording, first: Recording) -> bool:
    """Tells whether a repeat ended as the first run did, and not by a crash or its time limit."""
    timed_out = run.stopped is not None and run.stopped.reason != "steps"
    return not run.status and not (
        timed_out and (len(run.steps) < len(first.steps) or not run.events(GpuBusy))
    )


def _uninterrupted(profile: Profile, run: Recording) -> Profile:
    busy = next(iter(run.events(GpuBusy)), None)
    # The last step was profiled. A DataLoader's workers deliver in bursts, which must stay whole.
    burst = run.state.loader_workers or 1
    steps = (run.steady_steps[:-burst] or run.steady_steps[:-1] if busy else None) or run.steady_steps

    def mean_of(total: str) -> float:
        return float(fmean(getattr(step.after, total) - getattr(step.before, total) for step in steps))

    seconds, data_seconds = fmean(step.seconds for step in steps), mean_of("data_seconds")
    step = replace(
        profile.step,
        seconds=seconds,
        python_seconds=None,
        data_seconds=min(data_seconds, seconds),
        gpu_wait_seconds=mean_of("gpu_wait_seconds"),
        host_seconds=mean_of("host_seconds"),
    )
    if busy and busy.launches:
        # The last step may be a smaller one, or slower for the profiler. The busier reading is kept.
        busy_seconds = min(seconds, busy.seconds * max(1.0, seconds / run.steps[-1].seconds))
        step = replace(step, gpu_busy_seconds=busy_seconds, gpu_launches=busy.launches)
    # A loop of small calls was slowed by its waits at least as much as the whole step was.
    shrinking = min(1.0, seconds / profile.step.seconds)
    lines = [
        replace(each, seconds=each.seconds * shrinking) if each.small_calls else each
        for each in profile.slow_lines
    ]
    phases = step_phases(run, steps) or profile.phases
    # The first run's peak includes what its searches borrowed.
    peak_bytes = run.scarce_memory_bytes if run.on_gpu else profile.gpu_peak_bytes
    return without_delays(
        replace(profile, step=step, slow_lines=lines, phases=phases, gpu_peak_bytes=peak_bytes)
    )


def _compared(on_gpu: Recording, on_cpu: Recording) -> CpuTrial | None:
    if on_cpu.status or on_cpu.on_gpu:
        return None
    start = max(1, on_gpu.warm_up_steps, on_cpu.warm_up_steps)
    pairs: list[tuple[Step, Step]] = list(zip(on_gpu.steps, on_cpu.steps, strict=False))[start:]
    if not pairs:
        return None
    return CpuTrial(median(gpu.seconds for gpu, _ in pairs), median(cpu.seconds for _, cpu in pairs))
