from torch import nn

from uncliff.pytorch.capture.sites import CallSites


def test_a_module_of_no_model_takes_its_callers_name_without_another_search(monkeypatch):
    model, sites = nn.Sequential(nn.Sequential(nn.Tanh())), CallSites(lambda: False)
    searched, learn = [], sites.learn_names
    monkeypatch.setattr(sites, "learn_names", lambda root: (searched.append(root), learn(root)))

    def name_within_block(*inner):
        sites.running.modules[:] = model, model[0], *inner
        return sites._module_name()

    assert [name_within_block(each) for each in (nn.ReLU(), nn.ReLU(), model[0][0])] == ["0", "0", "0.0"]
    assert name_within_block(nn.ReLU(), nn.ReLU()) == "0"
    assert searched == [model]
    model[0].append(nn.ReLU())
    assert name_within_block(model[0][1]) == "0.1"
