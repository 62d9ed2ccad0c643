"""Proves a plan end to end, in rounds of two fresh processes, until the gain is shown or ruled out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median

from msgspec.structs import replace

from uncliff.frameworks import PYTORCH, framework_of
from uncliff.inprocess.events import Checked, Mode, RegionChecked
from uncliff.model.plan import MOST_MEMORY_GROWTH, Plan, PlanEntry, StartupSettings
from uncliff.model.report import Agreement, Proof, Round, Speedup
from uncliff.model.trials import AllocatorTrial
from uncliff.process.processes import describe_status
from uncliff.race.reach import without_entries
from uncliff.race.statistics import (
    SHARED_MACHINE_NOISE,
    is_decided,
    paired_speedup,
    rules_out_gain,
    sequential_speedup,
)
from uncliff.run.proof import memory
from uncliff.run.proof.agreement import (
    StepDigests,
    agreement_by_calls,
    has_losses,
    judge_agreement,
    needs_call_checks,
    why_not_compared,
)
from uncliff.run.proof.memory import RunnersUp
from uncliff.run.proof.turns import (
    TURN_SECONDS,
    can_take_turns,
    run_in_sequence,
    run_in_turns,
    steps_in_a_sample,
)
from uncliff.run.recording.recording import Recording, Step
from uncliff.run.recording.runner import ScriptRunner, repeat_seconds

_PROOF_SECONDS = 60.0  # With the script's steps.
_ROUNDS_OF_LONG_STEPS = 3  # They may take longer than that.
_VAGUE_INTERVAL, _QUICK_ROUND_SECONDS = 1.6, 15.0
_LIKELY_GAIN = 1.05  # Worth keeping for a longer proof.
# Past both, the captured run stands in for stock: its timers cost next to nothing of such steps.
_SLOW_STEP_SECONDS, _HUGE_GAIN = 10.0, 3.0
_FEW_SAMPLES, _LEAST_NOISE = 3, 0.08
_RUNS_WITH_A_TRIAL = 4  # With time for so many, a trial of the winners may yet change the plan.
_UNSEEDED = "The script is unseeded, so uncliff gave every run the same random seed."

_Pair = tuple[Recording, Recording]  # Stock's, and the plan's.
Fault = tuple[PlanEntry, Checked]


class RepeatFailed(Exception):
    """Says why the script could not be run again."""

    def __init__(self, message: str, *, blames_plan: bool) -> None:
        super().__init__(message)
        self.blames_plan = blames_plan


@dataclass(frozen=True)
class Confirmation:
    plan: Plan  # As measured, after anything was dropped for memory or for its results.
    speedup: Speedup
    proof: Proof
    allocator: AllocatorTrial
    notes: list[str]
    faults: list[Fault]

    @property
    def objection(self) -> str | None:
        """Says why the plan must not be kept, or gives None."""
        proof = self.proof
        if proof.agreement.status == "differ":
            return f"the {proof.agreement.of} changed by more than rounding explains"
        if obstacle := why_not_compared(proof.agreement):
            return f"its results could not be compared with stock's: {obstacle}"
        growth = (proof.plan_peak_bytes - proof.packed_weight_bytes) / proof.stock_peak_bytes
        if growth > MOST_MEMORY_GROWTH:
            return f"peak memory grew by {growth - 1:.0%}"
        if rules_out_gain(self.speedup):
            return "it gains nothing that matters"
        doubtful = self.speedup.low <= 1 and self.speedup.median < _LIKELY_GAIN
        return "its gain could not be told from noise" if doubtful else None


class Confirmer:
    """Repeats the steps of the first run, within the time that is left."""

    def __init__(
        self,
        runner: ScriptRunner,
        first: Recording,
        seconds_left: Callable[[], float],
        announce: Callable[[str], None],
        *,
        most_seconds: float | None = None,
        allowed_seconds: float = 0.0,
    ) -> None:
        """Prepares a proof.

        `seconds_left` does not count the script's own steps; `most_seconds`, for the rounds, does.
        `allowed_seconds` is what the whole command had.
        """
        self._runner, self.first = runner, first
        self.seconds_left, self.allowed_seconds = seconds_left, allowed_seconds
        self._announce = announce
        self._most_seconds = most_seconds
        self._notes: list[str] = []
        self._in_turns = False
        self.region_checks: list[RegionChecked] = []  # From their race, which spares tracing them again.
        self._checked_ahead: tuple[Plan, Recording] | None = None

    @property
    def has_mixed_ranks(self) -> bool:
        return self._runner.has_mixed_ranks

    def can_afford(self, runs: int) -> bool:
        return self.seconds_left() > runs * self.first.overhead_seconds

    def repeat(self, label: str, mode: Mode, plan: Plan | None) -> Recording:
        self._announce(label)
        run = self._runner.repeat(self.first, mode, plan)
        self._note_warnings(run)
        if ending := self._bad_ending(run, mode, plan):
            arm = "with the plan" if plan else "again without a plan"
            raise RepeatFailed(f"Run {arm}, the script {ending}.", blames_plan=plan is not None)
        return run

    def repeat_and_check(self, label: str, mode: Mode, plan: Plan, checked: Plan) -> Recording:
        """Repeats the script as `repeat` does.

        If time is short and the proof is sure to check the calls of `checked`, that run starts up beside this one.
        """
        first = self.first
        is_wanted = checked.entries and _has_partial_digests(first, _digests(first))
        if (
            is_wanted
            and not self.can_afford(_RUNS_WITH_A_TRIAL)
            and can_take_turns(self._runner, first, plan)
        ):
            self._announce(label)
            runs = run_in_sequence(self._runner, first, (mode, plan), ("check", checked))
            if runs and not any(self._bad_ending(run, mode, plan) for run in runs):
                self._note_warnings(runs[0])
                self._checked_ahead = checked, runs[1]
                return runs[0]
        return self.repeat(label, mode, plan)

    def _check_calls(self, plan: Plan) -> Recording:
        if self._checked_ahead and self._checked_ahead[0] == plan:
            self._note_warnings(self._checked_ahead[1])
            return self._checked_ahead[1]
        return self.repeat("Checking each call on the script's own inputs", "check", plan)

    def _note_warnings(self, run: Recording) -> None:
        self._notes += [f"With the plan: {text}" for text in run.state.warnings]

    def _bad_ending(self, run: Recording, mode: Mode, plan: Plan | None) -> str | None:
        steps, wanted = len(run.steps), len(self.first.steps)
        if run.status:
            return f"{describe_status(run.status)} ({run.last_error_line})"
        if steps < min(2, wanted):
            return "did not repeat its steps"
        if mode == "time" and steps < wanted and run.wall_seconds >= repeat_seconds(self.first, plan):
            return f"stalled after {steps} of {wanted} steps"
        return None

    def confirm(
        self,
        plan: Plan,
        expected_gain: float = 1.0,
        earlier: Proof | None = None,
        runners_up: RunnersUp = lambda dropped: [],
    ) -> Confirmation:
        """Measures the plan against stock, after dropping any part that takes too much memory or is wrong.

        `earlier` is an undecided proof of the same plan, whose timings count too.
        """
        first, given = self.first, plan
        self._notes = [] if first.state.seeded else [_UNSEEDED]
        self._in_turns = can_take_turns(self._runner, first, plan)
        faults: list[Fault] = []
        while True:
            stock, planned = self._first_pair(plan, expected_gain)
            pairs = [(stock, planned)]
            if leaner := self._leaner(plan, pairs, runners_up):
                plan = leaner
                continue
            agreement, found = self._agreement(plan, stock, planned)
            faults += found
            rest = replace(plan, entries=without_entries(plan.entries, [entry for entry, _ in found]))
            if agreement.status == "differ" and not found and plan.module_regions:
                rest = replace(plan, regions=plan.optimizer_regions)
                self._notes.append("The modules' regions were dropped: with them, the results changed.")
            elif agreement.status == "differ" and not found and plan.regions:  # No call check sees these.
                rest = replace(plan, regions=[])
                self._notes.append("The optimizer's faster form was dropped: with it, the results changed.")
            if rest != plan and not rest.empty:
                plan = rest
                continue

            same = earlier and plan == given and earlier.in_turns == self._in_turns and stock is not first
            before = earlier.rounds if earlier and same else []
            agrees = agreement.status != "differ" and not why_not_compared(agreement)
            while agrees and stock is not first and self._needs_another(before, pairs):
                pairs.append(self._pair(plan, stock_first=len(pairs) % 2 == 1))
            # Peaks vary from one process to the next, so later rounds may show what the first did not.
            if len(pairs) == 1 or not (leaner := self._leaner(plan, pairs, runners_up)):
                break
            plan = leaner

        if before:
            self._notes.append("The timings of the earlier, undecided proof are included.")
        if why_not_compared(agreement):
            self._notes.append("With --no-confirm, the plan is written without this comparison.")
        if stock is first:
            self._notes.append("Stock is so slow that the profiled run serves as its timing.")
        speedup = self._speedup(before, pairs)
        proof = self._proof(before, pairs, speedup, agreement)
        return Confirmation(
            plan, speedup, proof, _allocator(*pairs[0]), list(dict.fromkeys(self._notes)), faults
        )

    def _first_pair(self, plan: Plan, expected_gain: float) -> _Pair:
        seconds = median(self.first.step_seconds)
        if seconds <= _SLOW_STEP_SECONDS or (self._in_turns and expected_gain < _HUGE_GAIN):
            return self._pair(plan, stock_first=False)
        self._in_turns, planned = False, self._with_plan(plan)
        return self.first if seconds > _HUGE_GAIN * median(planned.step_seconds) else self._stock(), planned

    def _pair(self, plan: Plan, *, stock_first: bool) -> _Pair:
        if self._in_turns:
            self._announce("Timing stock and the plan in turns")
            pair = run_in_turns(self._runner, self.first, plan)
            if pair and not any(self._bad_ending(run, "time", plan) for run in pair):
                self._note_warnings(pair[1])
                return pair
            self._in_turns = False  # If the plan is to blame, it fails alone too.
        if stock_first:
            return self._stock(), self._with_plan(plan)
        planned = self._with_plan(plan)
        return self._stock(), planned

    def _stock(self) -> Recording:
        return self.repeat("Timing stock", "time", None)

    def _with_plan(self, plan: Plan) -> Recording:
        return self.repeat("Timing the plan", "time", plan)

    def _leaner(self, plan: Plan, pairs: list[_Pair], runners_up: RunnersUp) -> Plan | None:
        """Gives a plan that needs less memory, if this one needs too much and there is another."""
        stock_bytes, plan_bytes = _peaks(pairs)
        excess = plan_bytes - pairs[0][1].packed_weight_bytes - stock_bytes  # Those have their own cap.
        if (growth := excess / stock_bytes) <= MOST_MEMORY_GROWTH - 1:
            return None
        found = memory.leaner(plan, excess, f"peak memory grew by {growth:.0%}", runners_up)
        if found is None:
            return None
        self._notes.append(found[1])
        return None if found[0].empty else found[0]

    def _agreement(self, plan: Plan, stock: Recording, planned: Recording) -> tuple[Agreement, list[Fault]]:
        """Compares the two runs' results, and their single calls where those results cannot settle it."""
        first, ours, theirs = self.first, _digests(planned), _digests(stock)
        dtypes = {entry.problem.dtype for entry in plan.entries}
        dtypes |= {"bfloat16" for entry in plan.entries if entry.lowers_precision}
        checkable = bool(plan.entries or plan.module_regions)
        can_check = checkable and self._runner.ranks == 1 and framework_of(plan.machine) is PYTORCH
        # A library's start-up setting changes calls in a way that one process cannot show both sides of.
        by_calls = can_check and plan.startup_settings == StartupSettings() and not has_losses(theirs)

        def judged(again: Recording) -> Agreement:
            return judge_agreement(theirs, _digests(again), ours, dtypes, list if by_calls else perturbed)

        @functools.cache
        def perturbed() -> StepDigests:
            return _digests(self.repeat("Measuring stock's own sensitivity", "perturb", plan))

        agreement = judged(first)
        # The first run alone cannot show that the script does not repeat itself.
        if agreement.status == "differ" and stock is first:
            agreement = judged(self._stock())
        partial = _has_partial_digests(first, theirs)
        if not can_check or why_not_compared(agreement) or not (partial or needs_call_checks(agreement)):
            return agreement, []
        planned_calls = {(each.call, each.strategy) for each in plan.module_regions}
        regions = [each for each in self.region_checks if (each.call, each.strategy) in planned_calls]
        unchecked = replace(plan, regions=plan.optimizer_regions) if regions else plan
        run = self._check_calls(unchecked)
        calls = run.events(Checked)
        if faults := [(plan.entries[call.entry], call) for call in calls if not call.passed]:
            return replace(agreement, status="differ"), faults
        regions += run.events(RegionChecked)
        if not all(each.passed for each in regions):
            return replace(agreement, status="differ"), []
        if by_calls:
            agreement = agreement_by_calls(agreement, theirs, ours, _digests(run), [*calls, *regions], dtypes)
        return agreement, []

    def _rounds(self, before: list[Round], pairs: list[_Pair]) -> list[Round]:
        size = steps_in_a_sample(self.first) if self._in_turns else self.first.state.loader_workers or 1
        return [*before, *(_round(*pair, size) for pair in pairs)]

    def _speedup(self, before: list[Round], pairs: list[_Pair]) -> Speedup:
        first, rounds = self.first, self._rounds(before, pairs)
        if self._in_turns:
            few = len(rounds[-1].stock_seconds) <= _FEW_SAMPLES
            return sequential_speedup(
                rounds, noise=_noise_of(first.steps[-1]) if few else SHARED_MACHINE_NOISE
            )
        # The profiled run waits for a GPU at every operator, so there it is no sample of stock's step.
        unusable = pairs[0][0] is first or first.on_gpu
        return paired_speedup(
            rounds, None if unusable else median(step.seconds for step in first.steady_steps)
        )

    def _needs_another(self, before: list[Round], pairs: list[_Pair]) -> bool:
        def wall_seconds(pair: _Pair) -> float:
            return (max if self._in_turns else math.fsum)([run.wall_seconds for run in pair])

        speedup, next_seconds = self._speedup(before, pairs), wall_seconds(pairs[-1])
        own_seconds = next_seconds - sum(seconds for run in pairs[-1] for seconds in run.step_seconds)
        in_time = sum(map(wall_seconds, pairs)) + next_seconds <= (self._most_seconds or _PROOF_SECONDS)
        few_rounds = len(pairs) < _ROUNDS_OF_LONG_STEPS
        if own_seconds > self.seconds_left() or not (in_time or (few_rounds and not self._most_seconds)):
            return False
        vague = speedup.high > _VAGUE_INTERVAL * speedup.low and speedup.low > 1
        return not is_decided(speedup) or (vague and few_rounds and next_seconds < _QUICK_ROUND_SECONDS)

    def _proof(
        self, before: list[Round], pairs: list[_Pair], speedup: Speedup, agreement: Agreement
    ) -> Proof:
        rounds = self._rounds(before, pairs)
        stock_bytes, plan_bytes = _peaks(pairs)
        typical = geometric_mean if self._in_turns else median
        stock_seconds = typical([seconds for each in rounds for seconds in each.stock_seconds])
        return Proof(
            rounds=rounds,
            stock_step_seconds=stock_seconds,
            plan_step_seconds=stock_seconds / speedup.median,
            stock_peak_bytes=stock_bytes,
            plan_peak_bytes=plan_bytes,
            agreement=agreement,
            packed_weight_bytes=pairs[0][1].packed_weight_bytes,
            in_turns=self._in_turns,
            tracing_seconds=max((mark.totals.tracing_seconds for mark in pairs[0][1].marks), default=0.0),
        )


def _has_partial_digests(first: Recording, digests: StepDigests) -> bool:
    """Tells where digests miss something: the later tokens of a generation, or the gradients of a lone step."""
    return len(first.steps) == 1 if has_losses(digests) else first.kind == "generate" or not all(digests)


def _peaks(pairs: list[_Pair]) -> tuple[int, int]:
    """Gives stock's typical peak memory, and the plan's."""
    stock, planned = (int(median(run.scarce_memory_bytes for run in arm)) for arm in zip(*pairs, strict=True))
    return stock, planned


def _digests(run: Recording) -> StepDigests:
    """Returns each step's results. Those of single operators count only where a step has no others."""
    if run.kind == "operator":
        return [[replace(each, of="output") for each in step.digests] for step in run.steps]
    return [[each for each in step.digests if each.of != "operator"] for step in run.steps]


def _round(stock: Recording, planned: Recording, size: int) -> Round:
    """Pairs the steady steps, as means of `size` steps each."""
    end = min(len(stock.steps), len(planned.steps))
    start = min(max(stock.warm_up_steps, planned.warm_up_steps), end - 1)
    steps = list(zip(stock.steps[start:end], planned.steps[start:end], strict=True))
    # What is left of a step once seconds of tracing are taken out is too rough to count.
    untraced = [pair for pair in steps if pair[1].after.tracing_seconds == pair[1].before.tracing_seconds]
    pairs = [_same_work(*pair) for pair in untraced or steps]
    size = min(size, len(pairs))
    groups = [pairs[place : place + size] for place in range(len(pairs) % size, len(pairs), size)]
    return Round(*([max(fmean(pair[arm] for pair in group), 1e-9) for group in groups] for arm in (0, 1)))


def _same_work(stock: Step, planned: Step) -> list[float]:
    """Gives two steps' times. Generations that part at a near tie count only as far as the shorter."""
    ends = [[mark.end for mark in step.marks if mark.kind == "module"] for step in (stock, planned)]
    shorter = min(map(len, ends))
    if stock.marks[-1].kind != "generate" or not shorter:
        return [stock.seconds, planned.seconds]
    return [
        step.seconds - (own[-1] - own[shorter - 1]) for step, own in zip((stock, planned), ends, strict=True)
    ]


def _noise_of(step: Step) -> float:
    """Gives the noise to assume of a step's ratio, which is less for one that spans many turns."""
    ends = [mark.end for mark in step.marks if mark.kind]
    parts = [later - earlier for earlier, later in itertools.pairwise([ends[-1] - step.seconds, *ends])]
    turns = step.seconds**2 / max(sum(part * max(part, TURN_SECONDS) for part in parts), 1e-12)
    return max(_LEAST_NOISE, SHARED_MACHINE_NOISE / math.sqrt(max(turns, 1.0)))


def _allocator(stock: Recording, planned: Recording) -> AllocatorTrial:
    def faults(run: Recording) -> float:
        return fmean(step.after.page_faults - step.before.page_faults for step in run.steady_steps)

    def system_seconds(run: Recording) -> float:
        return fmean(step.after.system_seconds - step.before.system_seconds for step in run.steady_steps)

    return AllocatorTrial((faults(stock), faults(planned)), (system_seconds(stock), system_seconds(planned)))
