"""Runs every rule, and assembles the report."""

from __future__ import annotations

from msgspec.structs import replace

from uncliff.model.evidence import Evidence
from uncliff.model.profile import Profile
from uncliff.model.report import Finding, FixedBy, Report
from uncliff.rules import gpu_host, gpu_kernels, process, regions, script, slow_kernel, tensorflow
from uncliff.rules.graph_tables import graph_facts
from uncliff.rules.rule import Rule, pytorch_check, tensorflow_check
from uncliff.rules.tables import charts_of, tables_of
from uncliff.rules.verdict import verdict_of
from uncliff.rules.whole_run import phase_facts, phase_notes

# Generation has thousands of distinct calls, each from dozens of layers.
_MOST_OPERATORS, _OPERATORS_WITH_ALL_SITES, _FEW_SITES = 600, 100, 4
_SCRIPT_CODES = {each.code for each in vars(script).values() if isinstance(each, Rule)}


def report_of(evidence: Evidence, subject: str, next_command: str | None) -> Report:
    checks = tensorflow_check if evidence.profile.graph else pytorch_check
    modules = (slow_kernel, gpu_kernels, gpu_host, process, regions, script, tensorflow)
    findings = evidence.findings + checks.run(evidence, *modules)
    if evidence.plan.optimizer_regions:  # Those operators no longer run.
        replaced = {each.problem for each in evidence.optimizer_operators()}
        findings = [each for each in findings if each.problem not in replaced]
    # A costly operator with no fix still comes before a small saving.
    costs = {each.problem: each.seconds_per_step for each in evidence.profile.operators}

    def seconds_at_stake(finding: Finding) -> float:
        is_kernel = finding.code == slow_kernel.SLOW_KERNEL.code
        return finding.saves_seconds or (
            costs.get(finding.problem, 0.0) if is_kernel and finding.problem else 0.0
        )

    findings.sort(key=lambda finding: (-seconds_at_stake(finding), finding.severity == "info"))
    verdict, summary = verdict_of(evidence, findings)
    findings = [replace(finding, fixed_by=_fixed_by(finding, evidence)) for finding in findings]
    notes = [*evidence.notes, *regions.region_notes(evidence), *phase_notes(evidence)]
    profile = _stored_profile(evidence, findings)
    if evidence.dropped and evidence.dropped not in summary:
        notes.append(f"A plan was tried and dropped, because {evidence.dropped}.")
    return Report(
        command="run",
        subject=subject,
        verdict=verdict,
        summary=summary,
        findings=findings,
        speedup=evidence.speedup,
        proof=evidence.proof,
        notes=notes,
        script_step_seconds=evidence.script_step_seconds,
        next_command=next_command,
        machine=evidence.plan.machine,
        limits=evidence.limits,
        profile=profile,
        shares_of_limit=[evidence.share_of_limit([operator]) for operator in profile.operators],
        races=evidence.races,
        trials=evidence.trials,
        facts=[*phase_facts(evidence), *graph_facts(evidence)],
        tables=tables_of(evidence, {each.problem for each in profile.operators}),
        charts=charts_of(evidence),
    )


def _fixed_by(finding: Finding, evidence: Evidence) -> FixedBy | None:
    if finding.code in _SCRIPT_CODES:
        return "script"
    plan = evidence.plan
    served = {operator.problem for operator, _ in evidence.fixes()}
    served |= {problem for trial in evidence.library_fixes() for problem in trial.problems}
    limits_threads = plan.settings.threads is not None or plan.startup_settings.inter_op_threads is not None
    by_setting = {
        process.THREAD_OVERSUBSCRIPTION.code: limits_threads,
        process.TOO_MANY_THREADS.code: limits_threads,
        process.DENORMALS.code: plan.startup_settings.flush_denormals,
        process.PAGE_FAULTS.code: plan.settings.keep_freed_memory,
        process.SLOW_OPTIMIZER.code: bool(plan.optimizer_regions),
        regions.SLOW_MODULE.code: True,
        tensorflow.RUNTIME_SETTING.code: not plan.empty,
    }
    return "plan" if by_setting.get(finding.code, finding.problem in served) else None


def _stored_profile(evidence: Evidence, findings: list[Finding]) -> Profile:
    """Keeps the costliest operators, and any other that a race or a finding is about."""
    named = {race.problem for race in evidence.races} | {finding.problem for finding in findings}
    operators = [
        each if place < _OPERATORS_WITH_ALL_SITES else replace(each, sites=each.sites[:_FEW_SITES])
        for place, each in enumerate(evidence.profile.operators)
        if place < _MOST_OPERATORS or each.problem in named
    ]
    return replace(evidence.profile, operators=operators)
