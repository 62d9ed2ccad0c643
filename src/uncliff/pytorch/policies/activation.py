"""Switches plans on and off in this process. The latest that is still on serves."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from uncliff.model.plan import Plan
from uncliff.pytorch.devices import built_device_types, device_name, framework_build
from uncliff.pytorch.hooks import dispatch, routable
from uncliff.pytorch.policies.coverage import Coverage
from uncliff.pytorch.policies.planned import PlannedKernels
from uncliff.pytorch.policies.settings import apply_settings
from uncliff.pytorch.regions.modules import apply_module_regions
from uncliff.pytorch.regions.optimizers import apply_optimizer_regions
from uncliff.pytorch.regions.winners import respect_winners

_active: dict[dispatch.Policy, list[str]] = {}  # With the operators that each needs hooked.


def why_foreign(plan: Plan) -> str | None:
    """Says why the plan is not for this build or device, or gives None."""
    made_for = plan.machine
    if made_for.framework != framework_build():
        return f"was made for {made_for.framework}, and this is {framework_build()}"
    # A GPU's entries hold beside any CPU. Each entry is checked against its own device when it is first used.
    uses_gpu = made_for.devices.keys() != {"cpu"}
    for device_type, name in made_for.devices.items():
        if device_type not in built_device_types():
            return f"was made for {name}, and this machine has no such device"
        if not uses_gpu and name != device_name("cpu"):
            return f"was made for {name}, and this machine has {device_name('cpu')}"
    return None


def activate_plan(plan: Plan, undo: ExitStack, warn: Callable[[str], None]) -> None:
    kernels = prepare_plan(plan, undo, warn)
    coverage = Coverage(kernels, plan, warn)
    atexit.register(coverage.tell)
    undo.callback(atexit.unregister, coverage.tell)
    undo.callback(coverage.tell)
    dispatch.allow_build()
    activate_policy(coverage, kernels.operators, undo)


def prepare_plan(
    plan: Plan,
    undo: ExitStack,
    warn: Callable[[str], None],
    on_traced: Callable[[float], None] = lambda seconds: None,
) -> PlannedKernels:
    """Applies the plan's settings and regions, and returns the policy of its entries."""
    apply_settings(plan, undo, warn)
    apply_optimizer_regions(plan.optimizer_regions, undo)
    apply_module_regions(plan.module_regions, undo, on_traced)
    kernels = planned_kernels(plan, warn)
    respect_winners(kernels.entry_for, undo)
    return kernels


def planned_kernels(plan: Plan, warn: Callable[[str], None]) -> PlannedKernels:
    """Makes the policy of the plan's entries, and says what of the plan is left to stock."""
    if plan.layout:
        warn(
            "the plan keeps channels-last between layers, which changes the strides that the script sees. "
            'The layout is left to stock; run "uncliff run SCRIPT" for a new plan.'
        )
    kernels = PlannedKernels(plan.entries, plan.machine, warn)
    if unknown := {each for each in kernels.operators if not routable.is_known(each)}:
        warn(f"the plan names operators that uncliff does not know: {', '.join(sorted(unknown))}.")
    return kernels


def activate_policy(policy: dispatch.Policy, operators: Iterable[str], undo: ExitStack) -> None:
    def deactivate() -> None:
        if _active.pop(policy, None) is not None:
            dispatch.set_policy(*next(reversed(_active.items()), (None, [])))

    _active[policy] = list(operators)
    dispatch.set_policy(policy, _active[policy])
    undo.callback(deactivate)


def is_serving(policy: dispatch.Policy) -> bool:
    return next(reversed(_active.copy()), None) is policy
