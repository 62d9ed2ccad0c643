"""Defines all that is known of a script, from which rules draw findings."""

from __future__ import annotations

from dataclasses import dataclass, field

from uncliff.model.machine import Limits
from uncliff.model.plan import EntryIndex, Plan, StartupSettings
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.model.race import Race, Winner
from uncliff.model.report import Finding, Proof, Speedup
from uncliff.model.trials import LibraryTrial, ModuleTrial, ProcessTrials
from uncliff.operators.lookup import family_of


@dataclass
class Evidence:
    profile: Profile
    plan: Plan
    limits: dict[str, Limits] = field(default_factory=dict)
    races: list[Race] = field(default_factory=list)
    trials: ProcessTrials = field(default_factory=ProcessTrials)
    speedup: Speedup | None = None
    proof: Proof | None = None
    script_step_seconds: float = 0.0  # Over all runs.
    unproven: str | None = None  # Why there was no end-to-end test.
    dropped: str | None = None  # Why a plan that was tried is not kept.
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # Of other ranks, and of the set-up.
    unraced_share: float = 0.0  # Of the step, for lack of time or because its race could not run.
    timer_is_broken: bool = False  # A GPU's events read zero or less.
    profiler_fails: bool = False  # PyTorch's hangs or crashes on this GPU.
    disables_benchmark: bool = False  # The script sets `cudnn.benchmark = False`.

    def drop_plan(self, why: str | None) -> None:
        """Empties the plan. `why` is None for one that was not worth trying."""
        self.plan, self.dropped = Plan(machine=self.plan.machine), why

    def fixes(self) -> list[tuple[OperatorProfile, Winner]]:
        """Lists the operators that the plan serves, with their winners."""
        index = EntryIndex(self.plan.entries)
        winners = {race.problem: race.winner for race in self.races}
        served = ((operator, index.find(operator.problem)) for operator in self.profile.operators)
        return [
            (operator, winner)
            for operator, found in served
            if found and (winner := winners[found[0].problem])
        ]

    def library_fixes(self) -> list[LibraryTrial]:
        kept = self.plan.startup_settings != StartupSettings()
        return [trial for trial in self.trials.libraries if trial.planned and kept]

    def tracing_seconds(self) -> float:
        """Gives what each process spends on the plan's regions. Their race may have had to compile them too."""
        raced = self.plan.compile_seconds
        return min(raced, (self.proof and self.proof.tracing_seconds) or raced)

    def module_fixes(self) -> list[ModuleTrial]:
        planned = {(each.call, each.strategy) for each in self.plan.module_regions}
        return [each for each in self.trials.modules if (each.call, each.strategy) in planned]

    def optimizer_operators(self) -> list[OperatorProfile]:
        operators = self.profile.operators
        return [each for each in operators if {site.pass_ for site in each.sites} == {"optimizer"}]

    def optimizer_saving(self) -> float:
        """Returns the seconds of each step that the optimizers' forms save."""
        planned = {region.target: region.speedup for region in self.plan.optimizer_regions}
        most = sum(each.seconds_per_step for each in self.optimizer_operators())
        most *= 1 - 1 / max(planned.values(), default=1.0)
        timed = sum(each.saves_seconds for each in self.trials.optimizers if each.rule in planned)
        return min(timed or most, most)

    def expected_step_seconds(self) -> float:
        saved = sum(operator.seconds_per_step * (1 - 1 / winner.speedup) for operator, winner in self.fixes())
        if (threads := self.trials.threads) and self.plan.settings.threads and not self.profile.on_gpu:
            saved += (self.profile.step.heavy_operator_seconds - saved) * (1 - 1 / threads.speedup)
        saved += sum(trial.saves_seconds for trial in self.library_fixes()) + self.optimizer_saving()
        rest = self.profile.step.seconds - min(saved, 0.9999 * self.profile.step.heavy_operator_seconds)
        modules = self.module_fixes()  # They were timed with all of the above in place.
        within = max(sum(each.stock_seconds for each in modules), rest, 1e-12)
        return rest * (1 - sum(each.saves_seconds for each in modules) / within)

    def share_of_limit(self, operators: list[OperatorProfile]) -> float | None:
        """Returns their roofline time over their measured time, or None where that is not known."""
        operators = [each for each in operators if has_roofline(each)]
        seconds = sum(operator.seconds_per_step for operator in operators)
        if not seconds or any(
            each.problem.device not in self.limits or each.outputs is None for each in operators
        ):
            return None
        return sum(each.calls_per_step * self.best_call_seconds(each) for each in operators) / seconds

    def best_call_seconds(self, operator: OperatorProfile) -> float:
        """Returns the roofline time of one call, or zero where its device's limits are not known."""
        limits = self.limits.get(operator.problem.device)
        return limits.best_seconds(operator.problem, operator.outputs) if limits else 0.0


def has_roofline(operator: OperatorProfile) -> bool:
    family = family_of(operator.problem.operator)
    return not (family.random or family.costless)
