"""The order in which a plan that takes too much memory gives up its parts."""

import pytest
from msgspec.structs import replace

from tests.examples import MACHINE, entry, product, reaching_entry
from uncliff.model.plan import EntryIndex, Plan, Region, Settings
from uncliff.run.proof.memory import leaner
from uncliff.system.allocator import can_keep_freed_memory


@pytest.mark.skipif(not can_keep_freed_memory(), reason="the allocator's settings need glibc")
def test_settings_go_first_then_greedy_fixes_and_native_ones_last():
    def runners_up(dropped):
        return [replace(each, candidate="native-matmul") for each in dropped if each.candidate == "compiled"]

    plan = Plan(
        machine=MACHINE, settings=Settings(keep_freed_memory=True), entries=[entry(candidate="compiled")]
    )
    tried = []
    while found := leaner(plan, 1000, "it grew", runners_up):
        plan = found[0]
        tried.append((plan.settings, [each.candidate for each in plan.entries]))
    assert tried == [
        (Settings(), ["compiled"]),
        (Settings(), ["native-matmul"]),
        (Settings(return_freed_memory=True), ["native-matmul"]),
        (Settings(), []),
    ]


def test_fixes_too_small_to_explain_the_growth_stay():
    assert leaner(Plan(machine=MACHINE, entries=[entry()]), 2**30, "it grew", list) is None


def test_a_small_fix_does_not_take_over_the_layer_of_a_large_one_that_goes():
    small, large = reaching_entry(8), reaching_entry(2**16)
    plan, _ = leaner(Plan(machine=MACHINE, entries=[small, large]), 2**20, "it grew", lambda dropped: [])
    index = EntryIndex(plan.entries)
    assert [bool(index.find(product(rows, 32, 16))) for rows in (8, 64, 2**16)] == [True, True, False]


@pytest.mark.parametrize(("form", "stays"), [("foreach", False), ("fused", True)])
def test_only_the_form_of_update_that_needs_memory_goes_before_the_entries(form, stays):
    plan = Plan(machine=MACHINE, entries=[entry()], regions=[Region("optimizer", "adam", form, 2.0)])
    plan, _ = leaner(plan, 1000, "it grew", lambda dropped: [])
    assert (bool(plan.regions), bool(plan.entries)) == (stays, not stays)


def test_regions_go_before_the_bounded_allocator_setting():
    kept = Plan(machine=MACHINE, settings=Settings(keep_freed_memory=True))
    plan = replace(kept, regions=[Region("module", "Block", "replay", 2.0)])
    assert leaner(plan, 1000, "it grew", list)[0] == kept
