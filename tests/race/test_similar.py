"""Races many similar layers briefly when the time is short, with a worker whose timings are scripted."""

import math

import pytest

from tests.examples import LIMITS, evidence_of, product, profiled
from tests.race.test_winner import Fixed
from uncliff.model.race import Entrant, Race, Winner
from uncliff.race.protocol import Answer
from uncliff.race.scheduler import RaceScheduler
from uncliff.race.winner import pick_winner
from uncliff.race.worker import WorkerLost


def race_layers(seconds, disturbed=None, last_request=None):
    """Gives the requests and the scheduler, whose time runs out during the last request."""
    requests = []

    class Scripted:
        def ask(self, request, **limits):
            requests.append(request)
            if len(requests) == last_request:
                scheduler._deadline = -math.inf
                raise WorkerLost("hung", "quick", "")
            times = {"quick": 1.0, "close": 1.15, "slow": 2.0}
            entrants = [
                Entrant(name, "won" if name == "quick" and len(requests) - 1 != disturbed else "slower", each)
                for name, each in times.items()
                if name not in request.skip
            ]
            operator, winner = request.operator, Winner("quick", "", "", 1.2, 0.0)
            winner = None if len(requests) - 1 == disturbed else winner
            return Answer(race=Race(operator.problem, 0.1, entrants, winner, operator.outputs))

    wide = (profiled(product(64, 2**power, 64), 0.5) for power in range(5, 12))
    profile = evidence_of(*wide, profiled(product(1, 64, 64), 0.4)).profile
    scheduler = RaceScheduler(Scripted(), seconds, threads=1, unsafe=False)
    scheduler.race_profile(profile, LIMITS, lambda *_: None)
    return [each for each in requests if not each.compiling], scheduler


def requests_within(seconds, disturbed=None):
    return race_layers(seconds, disturbed)[0]


def test_candidates_drop_out_as_they_lose_and_another_kind_races_in_full():
    requests = requests_within(2.0)
    assert [(each.patience < 1, set(each.skip)) for each in requests[:3]] == [
        (False, set()),
        (True, {"slow"}),
        (True, {"slow", "close"}),
    ]
    assert [each.favourites for each in requests] == [(), *[("quick",)] * 6, ()]


@pytest.mark.parametrize("disturbed", [0, 1])
def test_a_race_that_unlike_similar_ones_had_no_winner_is_repeated_at_length(disturbed):
    requests = requests_within(2.0, disturbed)
    assert (len(requests), requests[-1].operator, requests[-1].skip) == (9, requests[disturbed].operator, ())
    assert requests[-1].patience > 1


def test_a_repeat_that_runs_out_of_time_does_not_count_its_layer_as_unraced():
    requests, scheduler = race_layers(2.0, disturbed=1, last_request=9)
    assert (len(requests), scheduler.unraced_seconds) == (9, 0)


def test_with_time_enough_every_candidate_races():
    assert {(each.patience < 1, each.skip) for each in requests_within(100)} == {(False, ())}


@pytest.mark.parametrize(
    ("favourites", "error", "winner"), [((), 1e-7, None), (("ours",), 1e-7, "ours"), (("ours",), 1e-3, None)]
)
def test_a_favourite_needs_a_smaller_lead_and_the_same_accuracy(favourites, error, winner):
    stock, ours = Fixed("stock", 0.0105), Fixed("ours", 0.01, errs=error)
    result = pick_winner(stock, [ours], stock.takes, lambda: 3e-8, favourites=favourites, patience=0.3)
    assert (result.winner, ours.calls) == (winner, 5)
