from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.examples import MACHINE, entry, evidence_of, product, profiled, reaching_entry
from uncliff.inprocess.events import Trialled, Updated
from uncliff.model.plan import EntryIndex, Plan, entries_from
from uncliff.model.race import Entrant, Race, Winner
from uncliff.run.proof.confirm import Confirmer
from uncliff.run.proof.pytorch_experiments import after_trial, try_optimizer_forms
from uncliff.run.recording.recording import Recording


def test_a_winner_that_loses_in_the_model_is_dropped():
    entries = [entry(rows=rows) for rows in (8, 16, 32)]
    races = [
        Race(each.problem, 1.0, [], Winner("onednn", "", "", 1.4, 0.0), each.outputs) for each in entries
    ]
    events = [
        Trialled(0, False, 1.0),
        Trialled(0, True, 1.1),
        Trialled(1, False, 1.0),
        Trialled(1, True, 0.8),
    ]
    kept = entries_from(after_trial(races, Plan(machine=MACHINE, entries=entries), Recording(events, 0, 1.0)))
    assert kept == [replace(entries[1], speedup=1.25), replace(entries[2], speedup=1.4)]


@pytest.mark.parametrize(("rounds", "speedups"), [(1, [1.25]), (3, [])])
def test_only_many_calls_can_outvote_a_winners_best_one(rounds, speedups):
    races = [Race(entry().problem, 1.0, [], Winner("onednn", "", "", 1.4, 0.0), entry().outputs)]
    events = [Trialled(0, *each) for seconds in (0.8, 1.5, 1.5) for each in ((False, 1.0), (True, seconds))]
    judged = after_trial(races, Plan(machine=MACHINE, entries=[entry()]), Recording(events * rounds, 0, 1.0))
    assert [each.speedup for each in entries_from(judged)] == speedups


def test_no_other_entry_reaches_a_layer_on_which_its_candidate_lost_in_the_model():
    entries, won = [reaching_entry(rows) for rows in (8, 512)], [Entrant("onednn", "won")]
    races = [
        Race(each.problem, 1.0, won, Winner("onednn", "", "", 1.4, 0.0), each.outputs, reach=each.reach)
        for each in entries
    ]
    trial = Recording([Trialled(0, False, 1.0), Trialled(0, True, 1.1)], 0, 1.0)
    index = EntryIndex(entries_from(after_trial(races, Plan(machine=MACHINE, entries=entries), trial)))
    assert [bool(index.find(product(rows, 32, 16))) for rows in (8, 256)] == [False, True]


@pytest.mark.parametrize("mixed", [False, True])
def test_ranks_of_different_kinds_keep_one_form_of_update(mixed, monkeypatch):
    evidence = evidence_of(profiled(product(8, 8, 8), 1.0, pass_="optimizer"))
    run = Recording([Updated("adam", 1, "loop", *each) for each in (("fused", 1.0), ("loop", 3.0))], 0, 1.0)
    confirmer = Confirmer(SimpleNamespace(has_mixed_ranks=mixed), run, lambda: 60.0, print)
    monkeypatch.setattr(confirmer, "repeat", lambda *_: run)
    try_optimizer_forms(evidence, confirmer)
    assert bool(evidence.plan.regions) != mixed


@pytest.mark.parametrize(("saved_share", "is_kept"), [(0.01, False), (0.03, True)])
def test_a_faster_update_must_save_a_part_of_the_step(saved_share, is_kept, monkeypatch):
    evidence = evidence_of(profiled(product(8, 8, 8), 1.0, pass_="optimizer"))
    saved = saved_share * evidence.expected_step_seconds()
    run = Recording(
        [Updated("sgd", 1, "loop", *each) for each in (("fused", saved), ("loop", 2 * saved))], 0, 1.0
    )
    confirmer = Confirmer(SimpleNamespace(has_mixed_ranks=False), run, lambda: 60.0, print)
    monkeypatch.setattr(confirmer, "repeat", lambda *_: run)
    try_optimizer_forms(evidence, confirmer)
    assert bool(evidence.plan.regions) == is_kept
