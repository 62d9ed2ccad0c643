"""A region may hand out tensors that its other results are computed from, and autograd treats them as on stock."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from uncliff.pytorch.regions import modules
from uncliff.pytorch.regions.strategy import STRATEGIES, Strategy

pytestmark = pytest.mark.skipif(not modules.is_supported(), reason="regions need a newer PyTorch")


def both_ways(kind, script):
    """Compares what the script returns, and gives the operators that the region's graphs hold."""
    operators = []

    def build(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return STRATEGIES["replay"].build(graph, inputs)

    torch.manual_seed(0)
    stock = script(), torch.rand(2)
    with modules.running(kind, Strategy("replay", build)) as runner:
        torch.manual_seed(0)
        assert_close((script(), torch.rand(2)), stock, rtol=1e-3, atol=1e-4)
    assert runner.served
    return operators


def gradients(model):
    return [each.grad for each in model.parameters()]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 300)

    def forward(self, x, labels):
        features = self.body(x)
        logits = self.head(F.dropout(features + x, 0.1))
        return (
            F.cross_entropy(logits, labels),
            logits.float(),
            features,
        )  # `float` gives the very same tensor.


def test_logits_beside_a_loss_take_gradients_hooks_and_writes():
    def script():
        model, x, labels = Classifier(), torch.randn(64, 8), torch.randint(300, (64,))
        loss, logits, features = model(x, labels)
        found = [*torch.autograd.grad(loss, (logits, features), retain_graph=True)]
        features.retain_grad()
        logits.register_hook(lambda gradient: found.append(gradient.clone()) or 2 * gradient)
        (loss + logits.square().mean()).backward()
        found.append(features.grad)

        loss, logits, _ = model(x, labels)
        logits.detach().zero_()
        loss.backward()

        (slope,) = torch.autograd.grad(model(x, labels)[0], model.head.weight, create_graph=True)
        slope.square().sum().backward()
        return found, gradients(model), model.state_dict()

    assert "uncliff.cross_entropy_backward.default" in both_ways(Classifier, script)


def test_a_failure_in_a_later_piece_leaves_the_statistics_updated_once():
    def script():
        model = Classifier()
        with pytest.raises(IndexError, match="out of bounds"):
            model(torch.randn(4, 8), torch.tensor([0, 1, 2, 300]))
        return model.state_dict()

    both_ways(Classifier, script)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        policy, value = self.actor(x), self.critic(x)
        return self.actor(policy.tanh()), self.critic(value.tanh())


def test_separate_branches_take_a_backward_pass_each():
    def script():
        model = ActorCritic()
        policy, value = model(torch.randn(4, 8))
        policy.sum().backward()
        torch.optim.SGD(model.actor.parameters(), 0.1).step()
        value.sum().backward()
        return gradients(model)

    both_ways(ActorCritic, script)


class TwoHeads(ActorCritic):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)

    def forward(self, x):
        features = self.body(x).relu_()
        return self.actor(features[:2]).tanh(), self.critic(features).tanh()


def test_one_head_is_updated_before_the_other_takes_its_backward_pass():
    def script():
        model = TwoHeads()
        policy, value = model(torch.randn(4, 8))
        policy.sum().backward(retain_graph=True)
        torch.optim.SGD(model.actor.parameters(), 0.1).step()
        value.sum().backward()
        return gradients(model)

    both_ways(TwoHeads, script)


def test_a_language_model_with_labels_and_a_cache_trains_with_the_fused_loss():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=16, n_layer=1, n_head=2)

    def script():
        model, found = transformers.GPT2LMHeadModel(config), []
        for _ in range(2):
            tokens = torch.randint(300, (2, 5))
            result = model(tokens, labels=tokens)
            keys = result.past_key_values.layers[0].keys
            keys.retain_grad()
            result.loss.backward()
            found += result.logits, keys.grad
        return found, gradients(model)

    operators = both_ways(transformers.GPT2LMHeadModel, script)
    assert "uncliff.cross_entropy_backward.default" in operators


def test_a_classifier_that_chooses_its_loss_at_the_first_call_is_traced_once():
    class LateClassifier(nn.Linear):
        def forward(self, x, labels):
            self.config.problem_type = self.config.problem_type or "regression"
            return F.mse_loss(F.linear(x, self.weight), labels)

    model = LateClassifier(2, 2)
    model.config = type("Config", (), {"problem_type": None})()
    with modules.running(LateClassifier, STRATEGIES["replay"]) as runner:
        for _ in range(3):
            model(torch.ones(2), labels=torch.ones(2))
    assert (runner.traces, runner.served) == (1, 2)
