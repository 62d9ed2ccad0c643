"""Finds causes in a GPU's libraries: the kernels that they pick, and the time that they take to pick them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from uncliff.model.evidence import Evidence
from uncliff.model.kernel_names import KernelKind, kernel_kind, short_name
from uncliff.model.plan import EntryIndex
from uncliff.model.profile import OperatorProfile
from uncliff.model.report import Finding
from uncliff.model.trials import LibraryTrial
from uncliff.model.units import counted, duration, percent, times
from uncliff.operators.naming import MATH_ATTENTION, shapes_of
from uncliff.operators.problem import CONVOLUTIONS
from uncliff.operators.sizes import layer_key
from uncliff.rules.layers import about, passes_of
from uncliff.rules.rule import GITHUB, MIOPEN, PYTORCH_ISSUES, ROCM_LIBRARIES, Rule, pytorch_check

NAIVE_SHARE, COSTLY_SHARE = 0.01, 0.05  # Of the step: worth telling, and worth a warning.
TRANSPOSE_SHARE = 0.1
_NOTICEABLE_SEARCH_SECONDS, _LONG_SEARCH_SECONDS = 10.0, 60.0
_NEW_SIZES_SHARE, _MOST_OF_IT = 0.2, 0.5  # Of the step: worth telling on a GPU, and worth a warning anywhere.
_EXAMPLES = 3
_STEADY_STEP = "each steady step"
_SHORTER_SEARCH = (
    "`MIOPEN_SEARCH_CUTOFF=1` shortens the search, "
    "and `MIOPEN_FIND_MODE=FAST` skips it but may pick slower kernels"
)
_MIOPEN_NHWC = (
    "; MIOpen also needs `PYTORCH_MIOPEN_SUGGEST_NHWC=1` and `PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM=1`, "
    "which pay on Instinct cards and can be much slower on Radeons"
)


def runs_naively(operator: OperatorProfile) -> bool:
    """Tells whether the naive kernel serves it. Kernels may be a replay's, so its own time must agree."""
    naive = _seconds_in("naive convolution", operator)
    return (
        naive > sum(each.seconds for each in operator.kernels) / 2 and operator.seconds_per_step > naive / 2
    )


NAIVE_KERNEL = Rule(
    code="naive-kernel",
    explanation="MIOpen's naive convolution, its last resort, serves a layer in steady state. It can be a hundred "
    "times slower than the card allows. One that the search only tries, and that loses, is not this.",
    applies_to="MIOpen, any version.",
    fix="`uncliff run SCRIPT` races other ways to compute that layer. Switching the naive solver off can leave a "
    "shape with no algorithm at all.",
    sources=(f"{MIOPEN}/issues/3310", f"{ROCM_LIBRARIES}/pull/9513"),
)


@pytorch_check
def naive_kernels(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    operators = [each for each in profile.operators if runs_naively(each)]
    seconds = sum(min(_seconds_in("naive convolution", each), each.seconds_per_step) for each in operators)
    if not operators or seconds < NAIVE_SHARE * profile.step.seconds:
        return
    lines = [
        f"{_described(each)}: {short_name(each.kernels[0].name)}, {duration(each.call_seconds)} a warm call"
        for each in operators[:_EXAMPLES]
    ]
    lines += [trial_line(trial) for trial in _trials_of(evidence, operators)]
    unfixed = "none in the plan" if evidence.dropped else "none found that is faster"
    fix = _fix_in_plan(evidence, operators) or (unfixed if evidence.races else None)
    yield about(operators, naive_finding(seconds / profile.step.seconds, _STEADY_STEP, lines, fix))


def naive_finding(share: float, whole: str, lines: list[str], fix: str | None = None) -> Finding:
    """Writes the finding for live runs and traces alike. `whole` names what `share` is of."""
    message = (
        f"MIOpen fell back to its naive convolution kernel, which takes {percent(min(share, 1))} of {whole}"
    )
    return NAIVE_KERNEL.finding(message, lines, fix, "warning" if share > COSTLY_SHARE else "info")


KERNEL_SEARCH = Rule(
    code="kernel-search",
    severity="info",
    explanation="Time goes to searching for or compiling kernels, once for each new shape. It is a warning when "
    "the search is exhaustive, the first step takes far longer than the rest, or sizes keep changing and searches "
    "take most of each step.",
    applies_to="MIOpen; cuDNN with cudnn.benchmark; torch.compile.",
    fix="Keep MIOpen's user database between runs, and leave cudnn.benchmark off while shapes vary. `export "
    "MIOPEN_FIND_MODE=FAST` skips the search, but may pick slower kernels.",
    sources=(f"{MIOPEN}/issues/3383", f"{MIOPEN}/blob/develop/docs/how-to/find-and-immediate.rst"),
)


@pytorch_check
def kernel_search(evidence: Evidence) -> Iterator[Finding]:
    raced = {race.problem: race.stock_seconds for race in evidence.races if race.timed_on_gpu}

    def search_seconds(operator: OperatorProfile) -> float:
        warm_seconds = operator.call_seconds if operator.warm else raced.get(operator.problem)
        return 0.0 if warm_seconds is None else operator.first_call_seconds - warm_seconds

    layers = [
        each
        for each in evidence.profile.operators
        if each.on_gpu
        and (each.problem.operator in CONVOLUTIONS or each.backend == "MIOpen")
        and not each.new_size_share
    ]
    layers = sorted((each for each in layers if search_seconds(each) > 0), key=search_seconds, reverse=True)
    if (seconds := sum(map(search_seconds, layers))) < _NOTICEABLE_SEARCH_SECONDS:
        return
    library = layers[0].backend
    lines = [
        f"{_described(each)}: {duration(search_seconds(each))} more than a warm call"
        for each in layers[:_EXAMPLES]
    ]
    slow = [each for each in layers if search_seconds(each) > 1]
    only_tried = slow and all(each.kernels and not _seconds_in("naive convolution", each) for each in slow)
    if library == "MIOpen" and only_tried:
        why = "any naive_conv in a profile of the first steps is the search trying it"
        lines.insert(0, f"no naive kernel serves these layers once warm: {why}")
    yield about(layers, search_finding(seconds, library, lines))


@pytorch_check
def search_at_each_size(evidence: Evidence) -> Iterator[Finding]:
    """Reports the first calls that every step pays for, because its sizes are new."""
    raced = {layer_key(race.problem): race for race in reversed(evidence.races) if race.first_calls}
    index = EntryIndex(evidence.plan.entries)

    def search_seconds(operator: OperatorProfile) -> float:
        found = index.find(operator.problem)
        race = raced.get(layer_key(operator.problem)) or (found and raced.get(layer_key(found[0].problem)))
        if not (race and race.first_calls):
            return 0.0
        seconds = operator.new_size_share * race.first_calls.stock_seconds
        return operator.calls_per_step * min(seconds, operator.call_seconds)

    costs = [(search_seconds(each), each) for each in evidence.profile.operators if each.new_size_share]
    layers = [each for seconds, each in costs if seconds]
    seconds, step_seconds = sum(seconds for seconds, _ in costs), evidence.profile.step.seconds
    if not layers or seconds < (_NEW_SIZES_SHARE if layers[0].on_gpu else _MOST_OF_IT) * step_seconds:
        return
    library = layers[0].backend
    lines = [
        f"{_described(each)}: {duration(race.first_calls.stock_seconds)} more at a new size than a warm "
        f"call's {duration(race.warm_stock_seconds)}"
        for race in evidence.races
        for each in layers
        if race.first_calls and each.problem == race.problem
    ]
    fix = "pad inputs to a few sizes" + (f"; {_SHORTER_SEARCH}" if library == "MIOpen" else "")
    finding = KERNEL_SEARCH.finding(
        f"sizes keep changing, and {library} picks or builds a kernel for each new one: that takes "
        f"{duration(seconds)} of each step ({percent(min(1.0, seconds / step_seconds))})",
        lines[:_EXAMPLES],
        _fix_in_plan(evidence, layers) or fix,
        "warning" if seconds >= _MOST_OF_IT * step_seconds else "info",
    )
    yield about(layers, finding)


def search_finding(seconds: float, library: str, lines: list[str]) -> Finding:
    return KERNEL_SEARCH.finding(
        f"first calls spend {duration(seconds)} while {library} searches for and compiles kernels; steady steps do not",
        lines,
        f"keep MIOpen's database and cache between runs; {_SHORTER_SEARCH}"
        if library == "MIOpen"
        else "it is paid for each new shape, so keep shapes fixed; `cudnn.benchmark = False` shortens it",
        "warning" if seconds > _LONG_SEARCH_SECONDS else "info",
    )


ATTENTION_FALLBACK = Rule(
    code="attention-fallback",
    explanation="Attention runs on the math back end, which builds the whole score matrix. On some Radeon cards "
    "the fused kernels are in the wheel but switched off. That only flash attention is absent is a note: another "
    "fused kernel may serve.",
    applies_to="PyTorch 2.",
    fix="On a Radeon, `export TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1`; otherwise use half precision and a newer "
    "wheel.",
    sources=(f"{GITHUB}/unslothai/unsloth/pull/8821", f"{PYTORCH_ISSUES}/112997"),
)


@pytorch_check
def attention_fallback(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    # A script that disables the fused kernels means to.
    operators = [
        each
        for each in profile.operators
        if each.backend == MATH_ATTENTION
        and not (each.flags and {"flash", "mem_efficient"} <= set(each.flags.disabled_attention))
    ]
    seconds = sum(each.seconds_per_step for each in operators)
    if not operators or not profile.steady or seconds < COSTLY_SHARE * profile.step.seconds:
        return
    trials = _trials_of(evidence, operators)
    withheld = next(
        (f"{each.title} is not in the plan: {each.objection}" for each in trials if each.objection), None
    )
    lines = [f"{_described(each)}: {duration(each.call_seconds)} a call" for each in operators[:_EXAMPLES]]
    lines[:0] = map(trial_line, trials)
    fix = _fix_in_plan(evidence, operators) or withheld
    yield about(operators, attention_finding(seconds / profile.step.seconds, _STEADY_STEP, lines, fix))


def attention_finding(share: float, whole: str, lines: list[str], fix: str | None = None) -> Finding:
    return ATTENTION_FALLBACK.finding(
        f"attention runs on the math back end, which stores every score, and takes {percent(share)} of {whole}",
        lines,
        fix
        or "the fused kernels need half precision, a supported head size and mask, and not to be disabled",
    )


LAYOUT_CONVERSIONS = Rule(
    code="layout-conversions",
    severity="info",
    explanation="Time goes to converting tensors between memory layouts around convolutions.",
    fix="Keep one layout throughout, as with `model.to(memory_format=torch.channels_last)`.",
)


@pytorch_check
def transposes(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    fixed = {operator.problem for operator, _ in evidence.fixes()}
    operators = [
        each
        for each in profile.operators
        if each.problem not in fixed and _seconds_in("layout transpose", each)
    ]
    by_name: Counter[str] = Counter()
    for kernel in (kernel for each in operators for kernel in each.kernels):
        if kernel_kind(kernel.name) == "layout transpose":
            by_name[short_name(kernel.name)] += kernel.seconds  # type: ignore[assignment]
    seconds = sum(by_name.values())
    if not operators or seconds < TRANSPOSE_SHARE * profile.step.seconds:
        return
    lines = [f"{name}: {duration(total)} a step" for name, total in by_name.most_common(_EXAMPLES)]
    yield about(
        operators, layout_finding(seconds / profile.step.seconds, _STEADY_STEP, lines, operators[0].backend)
    )


def layout_finding(share: float, whole: str, lines: list[str], library: str | None) -> Finding:
    return LAYOUT_CONVERSIONS.finding(
        f"the library transposes tensors around its convolution kernels for {percent(share)} of {whole}",
        lines,
        "keep the model and its inputs in `torch.channels_last`, and measure"
        + (_MIOPEN_NHWC if library == "MIOpen" else ""),
    )


def _seconds_in(kind: KernelKind, operator: OperatorProfile) -> float:
    return sum(kernel.seconds for kernel in operator.kernels if kernel_kind(kernel.name) == kind)


def _described(operator: OperatorProfile) -> str:
    return f"{passes_of([operator])}, {operator.problem.dtype} {shapes_of(operator.problem)}"


def _trials_of(evidence: Evidence, operators: list[OperatorProfile]) -> list[LibraryTrial]:
    return [
        trial
        for trial in evidence.trials.libraries
        if any(each.problem in trial.problems for each in operators)
    ]


def trial_line(trial: LibraryTrial) -> str:
    change = (
        f"{duration(trial.stock_seconds)} -> {duration(trial.seconds)} a step "
        f"({times(trial.stock_seconds / trial.seconds)})"
    )
    return f"with {trial.title}, in a fresh process: {change} over {counted(len(trial.problems), 'problem')}"


def _fix_in_plan(evidence: Evidence, operators: list[OperatorProfile]) -> str | None:
    winners = (
        f"{winner.title}, {times(winner.speedup)}"
        for operator, winner in evidence.fixes()
        if operator in operators
    )
    settings = (trial.title for trial in _trials_of(evidence, operators) if trial in evidence.library_fixes())
    return next(winners, None) or next(settings, None)
