"""What --auto costs, on a scripted clock that every part of its work moves on."""

import collections
import contextlib
import itertools
import socket
import sys
import threading
import time

import pytest
import torch

from uncliff.model.race import Race, Winner
from uncliff.pytorch.candidates.candidate import Candidate
from uncliff.pytorch.candidates.registry import all_candidates
from uncliff.pytorch.hooks import dispatch, observer
from uncliff.pytorch.policies import auto, auto_hooks
from uncliff.pytorch.policies.activation import activate_policy
from uncliff.pytorch.policies.auto_races import AutoRaces

SHARE, UNIT = 0.1, 3e-5  # A slow machine, on which few calls make a flood.
CALL, NEW_SHAPE = 33 * UNIT, 140 * UNIT
SLOW, QUICK = "uncliff_cost::slow", "uncliff_cost::quick"
NOW = [0.0]


def takes(seconds, tensor):
    NOW[0] += seconds
    return torch.empty_like(tensor)


LIBRARY = torch.library.Library("uncliff_cost", "DEF")
for name in ("slow", "quick"):
    LIBRARY.define(f"{name}(Tensor x, float seconds) -> Tensor")
    LIBRARY.impl(name, lambda x, seconds: takes(seconds, x), "CPU")
slow, quick = torch.ops.uncliff_cost.slow, torch.ops.uncliff_cost.quick


class Script:
    def __init__(self):
        self.spent, self.raced, self.speedup, self.last_tick = collections.Counter(), [], None, 0.0
        self.policy = auto.AutoKernels(SHARE, None, pytest.fail)

    def spend(self, kind, seconds):
        self.spent[kind] += seconds
        NOW[0] += seconds

    def run(self, steps, step):
        for _ in range(steps):
            step()
            if NOW[0] >= self.last_tick + 0.25:
                self.last_tick = NOW[0]
                self.policy.tick()

    @property
    def share(self):
        return self.spent.total() / NOW[0]


@pytest.fixture
def script(monkeypatch, tmp_path):
    def costing(owner, name, kind, seconds):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (real(*args), script.spend(kind, seconds))[0])

    def race(races, group, deadline, threads):
        leader = group.leader
        script.spend("racing", min(1.5, deadline - NOW[0]))
        script.raced.append(leader.problem.operator)
        winner = script.speedup and Winner("scripted", "", "", script.speedup, 0.0)
        return Race(leader.problem, leader.call_seconds, [], winner, leader.outputs)

    def build(problem):
        return lambda tensor: takes(problem.options["seconds"] / script.speedup, tensor)

    observer.observe(lambda *_: None)
    observer.observe(None)
    monkeypatch.setenv("UNCLIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(all_candidates(), "scripted", Candidate("scripted", "", "", build))
    monkeypatch.setattr(auto_hooks, "_unit_seconds", lambda: UNIT)
    monkeypatch.setattr(auto_hooks, "uses_compiler", lambda: False)
    monkeypatch.setattr(auto_hooks, "is_only_script_thread", lambda: True)
    monkeypatch.setattr(auto_hooks.AutoHooks, "build_router", lambda *_, **__: None)
    monkeypatch.setattr(AutoRaces, "race", race)
    monkeypatch.setattr(AutoRaces, "setup_seconds", lambda *_: 0.0)
    costing(auto_hooks.AutoHooks, "_observe", "observing", CALL)
    costing(dispatch._Override, "_route", "hooks", CALL)
    costing(dispatch._Override, "_resolve", "new shapes", NEW_SHAPE)
    NOW[0] = 0.0
    with monkeypatch.context() as clock, contextlib.ExitStack() as undo:
        for name in ("monotonic", "perf_counter"):
            clock.setattr(time, name, lambda: NOW[0])
        script = Script()
        activate_policy(script.policy, (), undo)
        undo.callback(script.policy.close)
        yield script


X = torch.ones(4)


def test_only_the_costly_operator_is_hooked_and_its_winner_serves(script):
    script.speedup = 4.0
    script.run(300, lambda: (slow(X, 0.2), quick(X, 0.001)))
    assert script.raced == [SLOW] and script.share <= SHARE
    assert (SLOW in dispatch._overrides, QUICK in dispatch._overrides) == (True, False)
    script.policy.stop_racing()
    start = NOW[0]
    slow(X, 0.2), quick(X, 0.001)
    assert NOW[0] - start == pytest.approx(0.05 + CALL + 0.001)


def test_an_operator_on_which_stock_wins_is_unhooked(script):
    script.run(300, lambda: slow(X, 0.2))
    hooks = script.spent["hooks"]
    script.run(3000, lambda: slow(X, 0.2))
    assert script.raced == [SLOW] and script.spent["hooks"] - hooks < 3000 * CALL / 2


@pytest.mark.parametrize("threads", ["one", "many"])
def test_a_flood_of_tiny_calls_stays_within_the_share(script, monkeypatch, threads):
    monkeypatch.setattr(auto_hooks, "is_only_script_thread", lambda: threads == "one")
    script.run(8000, lambda: quick(X, 0.002))
    assert script.spent.keys() == {"observing"} and script.share <= SHARE / 3


def test_a_hook_goes_when_its_operator_turns_into_a_flood(script):
    script.speedup = 2.0
    script.run(200, lambda: slow(X, 0.2))
    assert SLOW in dispatch._overrides
    script.run(6000, lambda: slow(X, 1e-5) + takes(0.002, X))
    assert SLOW not in dispatch._overrides and script.share <= SHARE


def test_a_hook_goes_when_its_winner_saves_less_than_it_costs(script):
    script.speedup = 1.2
    script.run(2000, lambda: slow(X, 0.005) + takes(0.05, X))
    hooks = script.spent["hooks"]
    script.run(2000, lambda: slow(X, 0.005) + takes(0.05, X))
    assert script.raced == [SLOW] and script.spent["hooks"] - hooks < 2000 * CALL / 2


@pytest.mark.parametrize("seconds", [0.01, 0.5])
def test_new_shapes_at_every_step_stay_within_the_share_and_level_off(script, seconds):
    sizes, blocks, debts = itertools.count(2), [], []

    def step():
        for _ in range(3):
            slow(X[:1].expand(next(sizes)), seconds)
        blocks.append(sys.getallocatedblocks())
        debts.append(script.spent.total() - SHARE * NOW[0])

    script.run(2000, step)
    assert script.spent["new shapes"] and max(debts) < 0.5 and script.share <= SHARE
    # Tables fill up to their limits. Keeping every shape would add ten times as much.
    assert max(blocks[1000:]) - max(blocks[:1000]) < 15000


def test_in_a_server_no_call_waits_for_a_race(script, monkeypatch):
    def held_race(*arguments):
        threads.append(threading.current_thread())
        assert threads[-1] is not threading.main_thread() and go_on.wait(30)
        return race(*arguments)

    race, threads, go_on, script.speedup = AutoRaces.race, [], threading.Event(), 4.0
    monkeypatch.setattr(AutoRaces, "race", held_race)
    with socket.create_server(("127.0.0.1", 0)):
        script.run(100, lambda: slow(X, 0.2))
        assert script.raced == []
        go_on.set()
        for thread in threading.enumerate():
            if thread.name == "uncliff-race":
                thread.join(30)
    start = NOW[0]
    slow(X, 0.2)
    assert (len(threads), script.raced) == (1, [SLOW])
    assert NOW[0] - start < 0.1


@pytest.mark.parametrize("place", ["observer", "saved tensor"])
def test_a_tick_in_the_middle_of_a_call_does_not_take_its_kernel_away(place, monkeypatch):
    monkeypatch.setattr(auto_hooks, "is_only_script_thread", lambda: True)
    policy, factor = auto.AutoKernels(0.0, None, pytest.fail), torch.ones(2, 2, requires_grad=True)

    def unhooking(value):
        policy._hooks._unhook("mm")
        return value

    with contextlib.ExitStack() as undo:
        activate_policy(policy, (), undo)
        undo.callback(policy.close)
        policy._hooks.hook(["mm"])
        if place == "observer":
            undo.callback(observer.observe, None)
            observer.observe(lambda schema, stock, device, args, kwargs: unhooking(stock)(*args, **kwargs))
        else:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(unhooking, lambda it: it))
        assert torch.mm(factor, factor).tolist() == [[2, 2], [2, 2]]
