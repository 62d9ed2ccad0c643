import pytest
from msgspec.structs import replace

from tests.examples import evidence_of, product, profiled
from uncliff.launch import settings_search
from uncliff.launch.worker_protocol import Answer


@pytest.mark.parametrize(("in_script", "threads"), [(0.03, 1), (0.008, None)])
def test_fewer_threads_must_beat_the_scripts_own_time_too(monkeypatch, in_script, threads):
    class SlowOnTwoThreads:
        def ask(self, request, **limits):
            return Answer(seconds=[{2: 0.03, 1: 0.01}[count] for count in request.counts])

    monkeypatch.setattr(settings_search, "usable_cpus", lambda: 2)
    profile = replace(evidence_of(profiled(product(64, 64, 64), in_script)).profile, threads=2)
    assert (
        settings_search.propose_settings(profile, SlowOnTwoThreads(), unsafe=False).settings.threads
        == threads
    )
