"""Turns a recording into a profile of the steady step."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean

from uncliff.launch.events import Called, Returned, Sampled, Totals, WeightChanged
from uncliff.launch.recording import Recording, Step
from uncliff.model.problem import LINEAR_PRODUCTS, Problem
from uncliff.model.profile import OperatorProfile, Profile, StepTime, ValueStatistics

_LEAST_SAMPLED_SECONDS = 0.04


def profile_of(recording: Recording) -> Profile:
    unfinished = recording.stopped.unfinished if recording.stopped else None
    steps = recording.steady_steps
    if len(recording.steps) < 2:
        # With nothing repeated, all that ran is the step, a call that never returned included.
        seconds = (recording.marks[-1].end if recording.marks else 0.0) + (
            unfinished[1] if unfinished else 0.0
        )
        steps = [Step(seconds, recording.marks, Totals())]
    else:
        unfinished = None
    operators = _operators(recording, steps, unfinished)
    broken = (
        number for number, step in enumerate(recording.steps) if any(d.numbers is None for d in step.digests)
    )
    return Profile(
        step_kind=recording.kind,
        step_seconds=recording.step_seconds,
        warm_up_steps=recording.warm_up_steps,
        step=_step_time(steps, sum(operator.seconds_per_step for operator in operators)),
        operators=operators,
        peak_memory_bytes=recording.peak_memory_bytes,
        threads=recording.state.threads,
        loader_workers=recording.state.loader_workers,
        first_non_finite_step=next(broken, None),
        host_syncs=_host_syncs(steps),
        recompiles=_recompiles(recording),
    )


def _operators(
    recording: Recording, steps: list[Step], unfinished: tuple[int, float] | None
) -> list[OperatorProfile]:
    called = {event.index: event for event in recording.events(Called)}
    counts: Counter[Problem] = Counter()
    seconds: defaultdict[Problem, float] = defaultdict(float)
    steps_seen: defaultdict[Problem, set[int]] = defaultdict(set)
    indices: defaultdict[Problem, set[int]] = defaultdict(set)
    calls = [
        (number, *call)
        for number, step in enumerate(steps)
        for mark in step.marks
        for call in mark.calls.items()
    ]
    if unfinished:
        calls.append((0, unfinished[0], (1, unfinished[1])))
    for number, index, (count, total) in calls:
        problem = called[index].problem
        counts[problem] += count
        seconds[problem] += total
        steps_seen[problem].add(number)
        indices[problem].add(index)

    first_return: dict[Problem, Returned] = {}
    for returned in recording.events(Returned):
        first_return.setdefault(called[returned.index].problem, returned)
    values: dict[Problem, tuple[ValueStatistics | None, ...]] = {}
    for sampled in recording.events(Sampled):
        problem = called[sampled.index].problem
        earlier = values.get(problem, sampled.values)
        values[problem] = tuple(new or old for new, old in zip(sampled.values, earlier, strict=True))

    warm_up = recording.steps[: recording.warm_up_steps]
    warmed = {called[index].problem for step in warm_up for mark in step.marks for index in mark.calls}
    changing = {called[event.index].problem for event in recording.events(WeightChanged)}
    changing |= _sharing_a_layer([called[index] for each in indices.values() for index in each])
    operators = []
    for problem, count in (+counts).items():  # A backward pass alone is no call.
        first = first_return.get(problem)
        operators.append(
            OperatorProfile(
                problem=problem,
                sites=[called[index].site for index in sorted(indices[problem])],
                backend=called[min(indices[problem])].backend,
                calls_per_step=count / len(steps),
                seconds_per_step=seconds[problem] / len(steps),
                first_call_seconds=first.seconds if first else seconds[problem],
                fixed_weight=problem.operator in LINEAR_PRODUCTS and problem not in changing,
                warm=problem in warmed or (first is not None and seconds[problem] > 2 * first.seconds),
                share_of_steps=len(steps_seen[problem]) / len(steps),
                outputs=first.outputs if first else None,
                values=values.get(problem, ()),
            )
        )
    return sorted(operators, key=lambda operator: -operator.seconds_per_step)


def _sharing_a_layer(calls: list[Called]) -> set[Problem]:
    """A weight that meets several shapes meets several kernels, which would each undo its packing."""
    by_weight: defaultdict[tuple[str, tuple[int, ...]], set[Problem]] = defaultdict(set)
    for call in calls:
        if call.site.module and call.problem.operator in LINEAR_PRODUCTS:
            by_weight[call.site.module, call.problem.operand(-1).shape].add(call.problem)
    return {problem for problems in by_weight.values() if len(problems) > 1 for problem in problems}


def _step_time(steps: list[Step], heavy_seconds: float) -> StepTime:
    before = steps[0].before
    after = steps[-1].after if steps[-1].marks else before
    data_seconds = (after.data_seconds - before.data_seconds) / len(steps)
    # Operators on several threads can add up to more than the clock shows.
    seconds = max(fmean(step.seconds for step in steps), heavy_seconds + data_seconds)
    rest = seconds - heavy_seconds - data_seconds
    in_python = after.sampled_python_seconds - before.sampled_python_seconds
    sampled = in_python + after.sampled_other_seconds - before.sampled_other_seconds
    # The samples include uncliff's bookkeeping, which is Python and is not the script's.
    own = (after.bookkeeping_seconds - before.bookkeeping_seconds) / len(steps)
    python_seconds = (
        max(0.0, (rest + own) * in_python / sampled - own) if sampled > _LEAST_SAMPLED_SECONDS else None
    )
    return StepTime(
        seconds=seconds,
        heavy_operator_seconds=heavy_seconds,
        other_seconds=max(0.0, rest - (python_seconds or 0.0)),
        python_seconds=python_seconds,
        data_seconds=data_seconds,
        system_seconds=(after.system_seconds - before.system_seconds) / len(steps),
        page_faults=(after.page_faults - before.page_faults) / len(steps),
    )


def _host_syncs(steps: list[Step]) -> dict[str, float]:
    after = steps[-1].after.host_syncs if steps[-1].marks else {}
    during = Counter(after) - Counter(steps[0].before.host_syncs)
    return {line: count / len(steps) for line, count in during.items()}


def _recompiles(recording: Recording) -> list[int]:
    """The steps, after the first, in which torch.compile made a graph."""
    steps = enumerate(recording.steps)
    return [
        number
        for number, step in steps
        if number and step.after.compiled_graphs > step.before.compiled_graphs
    ]
