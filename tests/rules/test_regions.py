import pytest
from msgspec.structs import replace

from tests.examples import evidence_of
from uncliff.model.plan import Region
from uncliff.model.report import Agreement, Proof
from uncliff.model.trials import ModuleTrial
from uncliff.rules.regions import slow_modules


@pytest.mark.parametrize(("in_proof", "steps"), [(0.0, [8, 160]), (8.0, [8, 24]), (50.0, [8, 160])])
def test_compiling_is_repaid_by_what_a_process_spends_once_inductors_cache_is_filled(in_proof, steps):
    raced = {"replay": 2.0, "compile": 40.0}
    evidence = evidence_of(other=1.0)
    regions = [Region("module", name, name, 2.0, name, False, seconds) for name, seconds in raced.items()]
    timed = {"calls_per_step": 1, "stock_seconds": 0.5, "speedup": 2.0}
    trials = [
        ModuleTrial(target=name, call=name, strategy=name, compile_seconds=seconds, **timed)
        for name, seconds in raced.items()
    ]
    evidence.plan = replace(evidence.plan, regions=regions)
    evidence.trials = replace(evidence.trials, modules=trials)
    evidence.proof = Proof([], 1.0, 0.5, 1, 1, Agreement("agree"), tracing_seconds=in_proof)
    found = [int(each.fix.split()[-2]) for each in slow_modules(evidence)]
    assert found == pytest.approx(steps, abs=1)
    assert evidence.tracing_seconds() == (8.0 if in_proof == 8 else 42.0)
