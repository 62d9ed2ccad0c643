"""Says how a step and the whole run divide into phases, and what the plan would gain over the run."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from uncliff.model.evidence import Evidence
from uncliff.model.profile import Profile, WholeRun
from uncliff.model.units import counted, duration, percent, times

_LEAST_SHOWN = 0.01
_MUCH_EVALUATION = 0.1  # Of the run.


def phase_facts(evidence: Evidence) -> Iterator[tuple[str, str]]:
    profile = evidence.profile
    if len(phases := {name: share for name, share in profile.phases.items() if share >= _LEAST_SHOWN}) > 1:
        yield "Phases of a step", ", ".join(f"{name} {percent(share)}" for name, share in phases.items())
    if (run := profile.whole_run) is None:
        return
    run = replace(run, parts=_parts(profile, run))
    total = sum(run.parts.values())
    parts = ", ".join(
        f"{name} {duration(seconds)}"
        for name, seconds in run.parts.items()
        if seconds >= _LEAST_SHOWN * total
    )
    name = "Whole run" if run.finished else f"Run, stopped after {counted(len(profile.step_seconds), 'step')}"
    yield name, f"about {duration(total)}: {parts}"
    if gain := _whole_gain(evidence, run):
        yield "Gain for the whole run", gain


def phase_notes(evidence: Evidence) -> Iterator[str]:
    if (run := evidence.profile.whole_run) is None:
        return
    if run.unreached_model:
        yield (
            f"The script was stopped before {run.unreached_model} ran, so that model was neither timed nor raced. "
            "A larger budget, such as --budget 600, waits longer for it."
        )
    if (share := run.parts.get("evaluation", 0.0) / sum(run.parts.values())) >= _MUCH_EVALUATION:
        yield f"Evaluation took {percent(share)} of this run. It is no part of a step, and was not raced."


def _parts(profile: Profile, run: WholeRun) -> dict[str, float]:
    """Counts each steady step at the length that the report gives for one."""
    steps = len(profile.step_seconds) - profile.warm_up_steps
    lone = len(profile.step_seconds) == 1  # All of the tensor work is then the step.
    parts = {name: each for name, each in run.parts.items() if not lone or name.startswith("start-up")}
    return parts | {"steps": steps * profile.step.seconds}


def _whole_gain(evidence: Evidence, run: WholeRun) -> str | None:
    """Applies a step's gain to the steps, and takes the rest of the run to stay as it is."""
    step_seconds = evidence.profile.step.seconds
    if evidence.plan.empty or not step_seconds:
        return None
    if evidence.speedup:
        gain, source = evidence.speedup.median, "a step's measured gain"
    else:
        gain, source = step_seconds / evidence.expected_step_seconds(), "the races"
    total, steps = sum(run.parts.values()), len(evidence.profile.step_seconds)
    # A first step does a steady step's work, and its set-up besides.
    saved = min(run.parts["steps"] + run.parts.get("warm-up steps", 0.0), steps * step_seconds)
    tracing = evidence.tracing_seconds()
    saved = saved * (1 - 1 / gain) - tracing
    longer = "" if run.finished else f"; a longer run comes nearer to {times(gain)}"
    figures = f"{duration(total)} -> {duration(total - saved)}"
    figures += f", with {duration(tracing)} of tracing" if tracing else ""
    return f"about {times(total / (total - saved))} ({figures}), an estimate from {source}{longer}"
