import time

import pytest

from tests.examples import operand, product, profiled
from uncliff.model.race import Race, Winner
from uncliff.operators.problem import Problem
from uncliff.race.ledger import Ledger


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def spend(ledger, problem, seconds):
    account = ledger.account_for(problem)
    account.add(profiled(problem, 0.05))
    account.seconds += seconds
    account.calls += 2
    return account


def won(problem, speedup):
    return Race(problem, 0.05, [], Winner("onednn", "", "", speedup, 0.0), (operand(100, 64),))


def test_racing_never_passes_its_share_of_the_time(clock):
    ledger, raced = Ledger(0.1), 0.0
    for columns in range(1, 200):
        clock[0] += 1
        account = spend(ledger, product(100, 64, 2**columns), 1.0)
        if ledger.is_due(account, 0.0):
            with ledger.working():
                clock[0] += account.race_seconds
            raced += account.race_seconds
            ledger.settle(account, Race(account.group().leader.problem, 0.05, []))
        assert raced <= 0.1 * clock[0] + 1e-9
    assert raced > 0.09 * clock[0]


def test_a_cheap_problem_is_not_worth_a_race(clock):
    ledger = Ledger(0.1)
    account = spend(ledger, product(100, 64, 64), 0.05)
    clock[0] = 1000
    assert not ledger.is_due(account, 0.0)


def test_the_costliest_go_first_but_one_that_has_ended_holds_up_no_other(clock):
    ledger = Ledger(0.1)
    ended, going = spend(ledger, product(100, 64, 64), 10), spend(ledger, product(100, 64, 640), 1)
    clock[0] = 1000
    assert (ledger.is_due(ended, 0.0), ledger.is_due(going, 0.0)) == (True, False)
    going.seconds += 5
    assert ledger.is_due(going, 0.0)


def test_a_family_is_raced_twice_at_most(clock):
    ledger = Ledger(0.1)
    first = ledger.settle(spend(ledger, product(100, 64, 64), 1), won(product(100, 64, 64), 2.0))
    account = spend(ledger, product(80, 64, 64), 1)
    assert account.group().size_range(may_grow=False).smallest == (40, 64, 64)
    second = ledger.settle(account, won(product(100, 64, 64), 2.0))
    assert (first.final, second.final, ledger.account_for(product(90, 64, 64))) == (False, True, None)


def test_a_narrow_win_stays_with_stock(clock):
    ledger, problem = Ledger(0.1), product(100, 64, 64)
    assert ledger.settle(spend(ledger, problem, 1), won(problem, 1.1)).entry is None


def test_an_operator_that_races_at_every_size_is_left_alone_once_stock_keeps_winning(clock):
    ledger = Ledger(0.1)
    problems = [
        Problem("vendor::layer", "cpu", (operand(length, 8), operand(8, 8)), {}) for length in range(10, 15)
    ]
    accounts = [spend(ledger, each, 1.0) for each in problems[:4]]
    for account, problem in zip(accounts[:3], problems, strict=False):
        assert not accounts[3].closed
        ledger.settle(account, Race(problem, 0.05, []))
    clock[0] = 1000
    assert not ledger.is_due(accounts[3], 0.0)
    assert (accounts[3].closed, ledger.account_for(problems[4])) == (True, None)
    assert ledger.account_for(product(100, 64, 64))
