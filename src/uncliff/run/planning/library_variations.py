"""Lists the start-up settings of the GPU libraries that are worth a trial for a profile."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from uncliff.model.evidence import Evidence
from uncliff.model.kernel_names import kernel_kind
from uncliff.model.plan import EntryIndex, StartupSettings
from uncliff.model.profile import OperatorProfile, Profile
from uncliff.operators.naming import MATH_ATTENTION, ROCM_BLAS
from uncliff.operators.problem import ATTENTION, CONVOLUTION, CONVOLUTIONS, MATRIX_PRODUCTS
from uncliff.operators.sizes import layer_key

OperatorKind = Literal["convolutions", "products", "attention"]

_WORTH_A_PROCESS = 0.1  # Of the step.
_MOST_OPERATORS = 12
_LEAST_SHARE = 0.005
# The second spares the search its hopeless kernels. Older releases ignore it.
_FULL_SEARCH = {"MIOPEN_FIND_MODE": "NORMAL", "MIOPEN_SEARCH_CUTOFF": "1"}
_TUNES_CUBLAS = (2, 14)  # Before this PyTorch, TunableOp has only the default kernel on NVIDIA.
_CK_CARDS = ("gfx90a", "gfx942", "gfx950")


@dataclass(frozen=True)
class Variation:
    name: str
    title: str
    kind: OperatorKind  # Of each, one variation at most goes into the plan.
    operators: list[OperatorProfile]
    settings: StartupSettings = field(default_factory=StartupSettings)
    variables: dict[str, str] = field(default_factory=dict)
    # With it, `variables` hold only for a search, whose results are what is timed and kept.
    search: Literal["miopen", "tunable"] | None = None
    risk: str | None = None  # What it could do to a call that was not seen.
    allowed_if_unsafe: bool = False


def variations_for(evidence: Evidence) -> Iterator[Variation]:
    """Yields the variations that may pay, the quickest first."""
    profile = evidence.profile
    environment = os.environ | profile.environment
    card = evidence.plan.machine.devices.get("cuda", "")
    if is_bound_by_first_calls(evidence):  # The other settings are judged by warm calls.
        yield from _shorter_searches(evidence, environment)
        return
    rocm = "gfx" in card
    if card.endswith(_CK_CARDS) and environment.get("TORCH_ROCM_FA_PREFER_CK") != "1":
        yield from _ck_attention(profile)
    if rocm and (attention := _costly(profile, (ATTENTION,), MATH_ATTENTION)):
        yield from _attention(attention, environment)
    if layers := _costly(profile, CONVOLUTIONS, "cuDNN"):
        yield from _cudnn(evidence, layers)
    miopen = _costly(profile, CONVOLUTIONS, "MIOpen")
    if miopen:
        yield from _miopen(miopen, environment)
    products = _costly(profile, MATRIX_PRODUCTS, ROCM_BLAS)
    if products:
        yield _rocblas(products, card, environment)
    release = re.match(r"torch (\d+)\.(\d+)", evidence.plan.machine.framework)
    if release and (int(release[1]), int(release[2])) >= _TUNES_CUBLAS:
        products = products or _costly(profile, MATRIX_PRODUCTS, "cuBLAS")
    if products and environment.get("PYTORCH_TUNABLEOP_ENABLED") != "1":
        yield Variation(
            "tunableop", "TunableOp's results for these shapes", "products", products, search="tunable"
        )
    if miopen:
        tuning = _FULL_SEARCH | {"MIOPEN_FIND_ENFORCE": "SEARCH_DB_UPDATE"}
        yield Variation(
            "miopen-tuning",
            "MIOpen tuned for these shapes",
            "convolutions",
            miopen,
            variables=tuning,
            search="miopen",
        )


def is_bound_by_first_calls(evidence: Evidence) -> bool:
    return any(race.is_bound_by_first_calls for race in evidence.races)


def _shorter_searches(evidence: Evidence, environment: dict[str, str]) -> Iterator[Variation]:
    profile, index = evidence.profile, EntryIndex(evidence.plan.entries)
    layers: dict[Hashable, OperatorProfile] = {}
    for each in profile.operators:
        served = (found := index.find(each.problem)) and found[0].reach
        if each.new_size_share and not served:  # One size stands for all of its layer's.
            first = layers.get(key := layer_key(each.problem))
            layers[key] = (
                each
                if first is None
                else replace(
                    first,
                    calls_per_step=first.calls_per_step + each.calls_per_step,
                    seconds_per_step=first.seconds_per_step + each.seconds_per_step,
                )
            )
    merged = replace(profile, operators=sorted(layers.values(), key=lambda each: -each.seconds_per_step))
    operators = _costly(merged, CONVOLUTIONS, "MIOpen")
    if operators and environment.get("MIOPEN_FIND_MODE", "").upper() not in ("FAST", "2"):
        settings = StartupSettings(miopen_fast_find=True)
        yield Variation("miopen-fast-find", "`MIOPEN_FIND_MODE=FAST`", "convolutions", operators, settings)
        if environment.get("MIOPEN_SEARCH_CUTOFF") != "1":
            settings = StartupSettings(miopen_search_cutoff=True)
            yield Variation(
                "miopen-search-cutoff", "`MIOPEN_SEARCH_CUTOFF=1`", "convolutions", operators, settings
            )


def _rocblas(products: list[OperatorProfile], card: str, environment: dict[str, str]) -> Variation:
    """Tries the kernels that rocBLAS does not use now."""
    by_default = "1" if "gfx12" in card or "gfx950" in card else "0"
    if environment.get("ROCBLAS_USE_HIPBLASLT", by_default) == "0":
        settings = StartupSettings(rocblas="hipblaslt")
        return Variation("rocblas-hipblaslt", "`ROCBLAS_USE_HIPBLASLT=1`", "products", products, settings)
    title = "rocBLAS with `ROCBLAS_USE_HIPBLASLT=0`"
    return Variation("rocblas-tensile", title, "products", products, StartupSettings(rocblas="tensile"))


def _ck_attention(profile: Profile) -> Iterator[Variation]:
    if operators := _costly(profile, (ATTENTION,), "flash attention", "memory-efficient attention"):
        yield Variation(
            "ck-attention",
            "`TORCH_ROCM_FA_PREFER_CK=1`",
            "attention",
            operators,
            StartupSettings(ck_attention=True),
            risk="its kernels also get the calls that were not checked, and draw other dropout masks",
            allowed_if_unsafe=True,
        )


def _costly(profile: Profile, operators: tuple[str, ...], *backends: str) -> list[OperatorProfile]:
    seconds = profile.step.seconds
    chosen = [
        each
        for each in profile.operators
        if each.flags
        and each.outputs
        and each.problem.operator in operators
        and each.backend in backends
        and each.seconds_per_step > _LEAST_SHARE * seconds
    ][:_MOST_OPERATORS]
    return chosen if sum(each.seconds_per_step for each in chosen) > _WORTH_A_PROCESS * seconds else []


def _attention(operators: list[OperatorProfile], environment: dict[str, str]) -> Iterator[Variation]:
    variable = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    if environment.get(variable) != "1":
        yield Variation(
            "experimental-attention",
            f"`{variable}=1`",
            "attention",
            operators,
            StartupSettings(experimental_attention=True),
            risk="PyTorch calls these kernels experimental on this card",
            allowed_if_unsafe=True,
        )


def _cudnn(evidence: Evidence, layers: list[OperatorProfile]) -> Iterator[Variation]:
    if any(each.flags and (each.flags.benchmark or each.flags.deterministic) for each in layers):
        return
    convolutions = (each for each in evidence.profile.operators if each.problem.operator in CONVOLUTIONS)
    risk = None
    if any(each.share_of_steps < 1 for each in convolutions):
        risk = "the shapes vary, and each new one would start a search"
    elif evidence.disables_benchmark:
        risk = "the script sets it to False"
    yield Variation(
        "cudnn-benchmark",
        "`torch.backends.cudnn.benchmark = True`",
        "convolutions",
        layers,
        StartupSettings(cudnn_benchmark=True),
        risk=risk,
    )


def _miopen(layers: list[OperatorProfile], environment: dict[str, str]) -> Iterator[Variation]:
    yield Variation(
        "miopen-full-find",
        "the results of MIOpen's full search for these shapes",
        "convolutions",
        layers,
        variables=_FULL_SEARCH,
        search="miopen",
    )
    if last := [each for each in layers if any(x and x.channels_last for x in each.problem.operands)]:
        # Some of AMD's builds have it on by default, which shows in the results' layout.
        results = (x for each in last if each.problem.operator == CONVOLUTION for x in each.outputs or ())
        is_on = environment.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1" or any(
            x and x.channels_last and x.strides[-1] > 1 for x in results
        )
        yield Variation(
            "miopen-nhwc",
            f"`PYTORCH_MIOPEN_SUGGEST_NHWC={int(not is_on)}`",
            "convolutions",
            last,
            StartupSettings(miopen_nhwc="off" if is_on else "on"),
            risk="it changes the strides of results, which can break a .view()",
            allowed_if_unsafe=True,
        )
    if naive := [
        each for each in layers if any(kernel_kind(x.name) == "naive convolution" for x in each.kernels)
    ]:
        yield Variation(
            "miopen-no-direct",
            "`MIOPEN_DEBUG_CONV_DIRECT=0`",
            "convolutions",
            naive,
            variables={"MIOPEN_DEBUG_CONV_DIRECT": "0"},
            risk="it can leave another shape with no kernel at all",
        )
