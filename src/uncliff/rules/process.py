"""Finds causes that slow the whole process: threads, denormal numbers, the allocator, the layout."""

from __future__ import annotations

from collections.abc import Iterator

from uncliff.model.evidence import Evidence
from uncliff.model.report import Finding
from uncliff.model.units import counted, duration, times
from uncliff.operators.naming import kind_of, shapes_of
from uncliff.rules.layers import layer_label, location_of
from uncliff.rules.rule import GITHUB, Rule, pytorch_check, tensorflow_check

_WORTH_TELLING = 0.01


THREAD_OVERSUBSCRIPTION = Rule(
    code="thread-oversubscription",
    explanation="There are more threads or workers than CPUs to run them. Frameworks count the host's cores, not a "
    "container's quota.",
    fix="`export OMP_NUM_THREADS=N`, with the CPUs that each process really has.",
)
TOO_MANY_THREADS = Rule(
    code="too-many-threads",
    severity="info",
    explanation="Half the threads measured faster: the operators are too small to share among so many.",
    applies_to="CPUs.",
    fix="`uncliff run SCRIPT` puts it in the plan, and `uncliff apply SCRIPT` uses it.",
)


@pytorch_check
def threads(evidence: Evidence) -> Iterator[Finding]:
    if (trial := evidence.trials.threads) is None:
        return
    cpus, planned = evidence.trials.usable_cpus, evidence.plan.settings.threads is not None
    too_many = trial.threads > cpus
    if not planned and not too_many:
        return
    cause = (
        f"share {counted(cpus, 'usable CPU')}"
        if too_many
        else "spend longer waiting for each other than they save"
    )
    yield (THREAD_OVERSUBSCRIPTION if too_many else TOO_MANY_THREADS).finding(
        message=f"{trial.threads} threads {cause}",
        evidence=[
            f"the costliest operators run {times(trial.speedup)} faster on {counted(trial.best_threads, 'thread')}"
        ],
        fix=f"at most {counted(trial.best_threads, 'thread')}"
        if planned
        else f"torch.set_num_threads({trial.best_threads})",
        saves_seconds=evidence.profile.step.heavy_operator_seconds * (1 - 1 / trial.speedup),
    )


DENORMALS = Rule(
    code="denormals",
    explanation="Operands hold denormal numbers, on which arithmetic is many times slower. Flushing them to zero "
    "changes results slightly.",
    applies_to="CPUs.",
    fix="`uncliff run --unsafe-fixes SCRIPT`, or `torch.set_flush_denormal(True)` before the first operator.",
    sources=(f"{GITHUB}/pytorch/pytorch/blob/main/torch/_torch_docs.py",),
)


@pytorch_check
def denormals(evidence: Evidence) -> Iterator[Finding]:
    if (trial := evidence.trials.denormals) is None:
        return
    saving = trial.affected_seconds * (1 - 1 / trial.slowdown)
    if saving < 5 * _WORTH_TELLING * evidence.profile.step.seconds:
        return
    operators = [operator for operator in evidence.profile.operators if operator.problem == trial.problem]
    planned = evidence.plan.startup_settings.flush_denormals
    yield DENORMALS.finding(
        message="numbers below 1e-38 send the CPU's arithmetic down a slow path",
        evidence=[
            f"{kind_of(trial.problem)} {shapes_of(trial.problem)}: {times(trial.slowdown)} faster with them flushed"
        ],
        fix="flush them to zero" + ("" if planned else ", which loses them: run again with --unsafe-fixes"),
        layer=layer_label(operators),
        location=location_of(operators),
        saves_seconds=saving,
        problem=trial.problem,
    )


PAGE_FAULTS = Rule(
    code="page-faults",
    severity="info",
    explanation="The allocator returns freed tensors to the system, and every step pays to fault them in again.",
    applies_to="CPUs, with glibc.",
    fix="`uncliff run SCRIPT` puts it in the plan, and `uncliff apply SCRIPT` uses it.",
)


@pytorch_check
@tensorflow_check
def page_faults(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.plan.settings.keep_freed_memory:
        return
    step, trial = evidence.profile.step, evidence.trials.allocator
    lines = [f"{step.page_faults:,.0f} page faults and {duration(step.system_seconds)} of system time a step"]
    system_seconds = step.system_seconds
    if trial:
        (faults, fewer_faults), (before, after) = trial.page_faults, trial.system_seconds
        lines = [
            f"page faults a step: {faults:,.0f} -> {fewer_faults:,.0f}; "
            f"system time: {duration(before)} -> {duration(after)}"
        ]
        system_seconds = before - after
    # The threads fault side by side, so this is the least that the step gains.
    saving = system_seconds / evidence.profile.threads
    if saving > _WORTH_TELLING * evidence.expected_step_seconds():
        yield PAGE_FAULTS.finding(
            message="the allocator hands freed tensors back to the system, then faults their pages in again",
            evidence=lines,
            fix="keep freed memory in the process",
            saves_seconds=saving,
        )


BUSY_MACHINE = Rule(
    code="busy-machine",
    severity="info",
    explanation="Other processes, or the hypervisor, took CPU time that the script's threads need, so its times "
    "are longer and noisier than on a quiet machine.",
    fix="Stop the other work, or pin the script to free CPUs with `taskset -c 0-3 uncliff run SCRIPT`.",
    sources=(f"{GITHUB}/psf/pyperf/blob/main/doc/system.rst",),
)


@pytorch_check
@tensorflow_check
def busy_machine(evidence: Evidence) -> Iterator[Finding]:
    if (load := evidence.trials.load) is None:
        return
    profile = evidence.profile
    needed = 1 if profile.on_gpu else min(profile.threads, evidence.trials.usable_cpus)
    if not load.crowds(needed):
        return
    yield BUSY_MACHINE.finding(
        message="other work competed for the CPUs, so times are longer and noisier than on a quiet machine",
        evidence=[
            f"during the races, of {counted(load.cpus, 'CPU')}, other processes used {load.foreign_cpus:.1f} "
            f"and the hypervisor took {load.stolen_cpus:.1f}; the script needs {needed}"
        ],
        fix="stop the other work, or pin the script to free CPUs, and run uncliff again",
    )


SLOW_OPTIMIZER = Rule(
    code="slow-optimizer",
    explanation="The optimizer's update passes over each parameter many times, or launches a kernel for each. "
    "PyTorch has other forms of the same update, and one of them measured faster in the script.",
    applies_to="Adam, AdamW and SGD of PyTorch, on float32 parameters, and `clip_grad_norm_`. "
    "On a CPU, also Adam and AdamW in half precision.",
    fix="`uncliff run SCRIPT` puts it in the plan. `fused=True` or `foreach=` chooses a form in the script.",
    sources=(f"{GITHUB}/pytorch/pytorch/blob/main/docs/source/optim.md",),
)


@pytorch_check
def slow_optimizer(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.plan.optimizer_regions:
        return
    operators, trials = evidence.optimizer_operators(), evidence.trials.optimizers
    seconds = sum(each.seconds_per_step for each in operators)
    yield SLOW_OPTIMIZER.finding(
        message=f"the optimizer's update takes {duration(seconds)} a step",
        evidence=[
            f"{each.rule}: the {each.form} form ran {times(each.speedup)} faster than stock's {each.stock_form}"
            for each in trials
        ],
        fix=", ".join(
            f"{each.strategy} {each.target}, {times(each.speedup)}"
            for each in evidence.plan.optimizer_regions
        ),
        layer="optimizer",
        location=location_of(operators),
        saves_seconds=evidence.optimizer_saving(),
    )
