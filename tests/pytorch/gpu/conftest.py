import pytest

from tests.pytorch.gpu.card import kernels
from tests.pytorch.gpu.card.device import Card, Model
from uncliff.pytorch.devices import best_device
from uncliff.pytorch.devices.library_flags import current_flags, use_flags
from uncliff.pytorch.hooks import dispatch, routable


@pytest.fixture(scope="module")
def card_kernels():
    if not kernels.IS_POSSIBLE:
        pytest.skip(kernels.NEEDS)
    # Hooks stay for good, so they are made first, as for a CPU. Attention's are tested in a child.
    dispatch.set_policy(None, routable.HEAVY_OPERATORS)
    with kernels.intercepted():
        yield


@pytest.fixture
def card(card_kernels, monkeypatch, tmp_path):
    """The simulated card, in this process. Its device is "cpu", and a test may change its `model`."""
    flags, card = current_flags(), Card(Model())
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(tmp_path / "miopen"))
    card.install(monkeypatch)
    kernels.install(monkeypatch)
    yield card
    use_flags(flags)


@pytest.fixture
def real_gpu():
    if (device := best_device()) == "cpu":
        pytest.skip("PyTorch sees no GPU")
    flags = current_flags()
    yield device
    use_flags(flags)


@pytest.fixture(params=["card", "real_gpu"])
def device(request):
    found = request.getfixturevalue(request.param)
    return "cpu" if request.param == "card" else found
