"""A network's Python may do anything. The dense engine follows it, or leaves it to torch and says why."""

import random
from argparse import Namespace
from collections import UserDict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
import torch.nn.functional as F
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from torch import nn
from toys import Each, small, weights

from sb3_double_dueling import DoubleDQN

STATES = np.random.default_rng(0).uniform(-1, 1, (9, 5)).astype(np.float32)
FACTOR, SETTINGS = 1.0, {"factors": [1.0]}
DEFAULTS = Namespace(factor=1.0)


class Config:
    factor: float = 1.0


class Table(dict):
    pass


def model_with(forward, **options):
    class Extractor(BaseFeaturesExtractor):
        shared: float = 1.0

        def __init__(self, space):
            super().__init__(space, 5)
            self.layer, self.factor, self.flag, self.config = nn.Linear(5, 5), 1.0, False, Config()
            self.array, self.tensor, self.activation = np.ones(5, np.float32), th.ones(5), F.relu
            self.register_buffer("scales", th.ones(5))
            self.register_buffer("count", th.tensor(1))

        @property
        def twice(self):
            return 2 * self.factor

        def helper(self, x):
            return x * self.factor

    Extractor.forward = forward
    kwargs = {"features_extractor_class": Extractor, "optimizer_kwargs": {"eps": 1e-3}}
    return small(DoubleDQN, policy_kwargs=kwargs, **options)


def torch_q(model):
    return model.q_net(th.tensor(STATES)).detach().numpy()


def with_closure():
    factor = 1.0

    def change(_):
        nonlocal factor
        factor = 3.0

    return lambda self, x: self.layer(x) * factor, change


def assigning(name, value, owner=lambda extractor: extractor):
    return lambda extractor: setattr(owner(extractor), name, value)


def holding(holder, read=lambda holder: holder.factor, change=assigning("factor", 3.0)):  # noqa: B008
    holder.factor = 1.0
    return lambda self, x: self.layer(x) * read(holder), lambda _: change(holder)


#: A forward method, and a change that alters what it computes.
CHANGES = {
    "attribute": (lambda self, x: self.layer(x) * self.factor, assigning("factor", 3.0)),
    "branch": (lambda self, x: self.layer(x).tanh() if self.flag else x, assigning("flag", True)),
    "function": (lambda self, x: self.activation(self.layer(x)), assigning("activation", th.tanh)),
    "property": (lambda self, x: self.layer(x) * self.twice, assigning("factor", 3.0)),
    "helper": (lambda self, x: self.helper(self.layer(x)), assigning("factor", 3.0)),
    "replaced helper": (lambda self, x: self.helper(self.layer(x)), assigning("helper", th.tanh)),
    "class attribute": (lambda self, x: self.layer(x) * self.shared, assigning("shared", 3.0, type)),
    "shadowed class attribute": (lambda self, x: self.layer(x) * self.shared, assigning("shared", 3.0)),
    "object": (lambda self, x: self.layer(x) * self.config.factor, assigning("factor", 3.0, lambda e: e.config)),
    "global": (lambda self, x: self.layer(x) * FACTOR, lambda _: globals().update(FACTOR=FACTOR + 2)),
    "nested list": (lambda self, x: self.layer(x) * sum(SETTINGS["factors"]), lambda _: SETTINGS["factors"].append(2)),
    "closure": with_closure(),
    "namespace": holding(SimpleNamespace()),
    "command line": holding(Namespace(), lambda options: 1 + (options == DEFAULTS)),
    "attribute of a dict": holding(Table()),
    "attribute of a function": holding(lambda: None),
    "UserDict": holding(UserDict(a=1), lambda table: table["a"], lambda table: table.update(a=3)),
    "schedule": holding(LinearSchedule(1, 0, 1), lambda schedule: schedule(0.5), assigning("start", 3.0)),
    "array": (lambda self, x: self.layer(x) * th.as_tensor(self.array), lambda e: e.array.fill(3)),
    "tensor": (lambda self, x: self.layer(x) * self.tensor, lambda e: e.tensor.fill_(3)),
    "buffer": (lambda self, x: self.layer(x) * self.scales, lambda e: e.scales.data.fill_(3)),
    "new buffer": (lambda self, x: self.layer(x) * self.scales, assigning("scales", th.arange(5.0))),
    "whole number": (lambda self, x: self.layer(x) * self.count, lambda e: e.count.add_(2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_state_is_followed_on_the_dense_engine(name):
    forward, change = CHANGES[name]
    model = model_with(forward, engine="dense").learn(20)
    before = model.predict_q(STATES)
    change(model.q_net.features_extractor)
    assert not np.allclose(before, torch_q(model), atol=1e-4)
    np.testing.assert_allclose(model.predict_q(STATES), torch_q(model), atol=1e-5)


def test_a_network_may_differ_between_acting_and_learning():
    def forward(self, x):
        return self.layer(x) * (2 if self.training else 1) + (0.1 if len(x) == 1 else 0)

    dense, reference = (model_with(forward, engine=engine).learn(40) for engine in ("dense", "torch"))
    np.testing.assert_allclose(weights(dense), weights(reference), atol=1e-5)


def test_a_batch_is_not_padded_for_a_network_that_attends_across_it():
    attention = nn.MultiheadAttention(5, 1).requires_grad_(False)
    model = model_with(lambda self, x: attention(*[x[:, None]] * 3, need_weights=False)[0][:, 0], engine="dense")
    states = np.random.default_rng(0).uniform(-1, 1, (37, 5)).astype(np.float32)
    np.testing.assert_allclose(model.predict_q(states), model.q_net(th.tensor(states)).detach(), atol=1e-6)


def test_a_factor_that_a_callback_anneals_ends_up_on_torch():
    def anneal(model):
        for network in (model.q_net, model.q_net_target):
            network.features_extractor.factor *= 0.99

    forward = CHANGES["attribute"][0]
    auto, reference = (model_with(forward, engine=engine).learn(80, Each(anneal)) for engine in ("auto", "torch"))
    assert "keeps changing" in auto.engine.reason
    np.testing.assert_allclose(weights(auto), weights(reference), atol=1e-5)


class Reverse(th.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def counting(self, x):
    self.factor += 1
    return self.layer(x)


def remembering(self, x):
    SETTINGS.setdefault("seen", []).append(len(x))
    return self.layer(x)


def through_a_view(self, x):
    y = self.layer(x)
    y[:, :2].mul_(2)
    return y


def catching(self, x):
    with suppress(Exception):
        x = x / x.std()
    return self.layer(x)


NORM, LSTM = nn.BatchNorm1d(5).eval(), nn.LSTM(5, 5)
#: By a word that the reason must have.
REFUSALS = {
    "cumsum": lambda self, x: self.layer(x).cumsum(1),
    "item": lambda self, x: self.layer(x) * x.sum().item(),
    "gt": lambda self, x: self.layer(x) if x.sum() > 0 else -self.layer(x),
    "numpy": lambda self, x: self.layer(th.as_tensor(np.sin(x.numpy()))),
    "randn_like": lambda self, x: self.layer(x) + th.randn_like(x),
    "dropout": lambda self, x: F.dropout(self.layer(x), 0.5, self.training),
    "random": lambda self, x: self.layer(x) * random.random(),
    "rand": lambda self, x: self.layer(x) * np.random.rand(),
    "Reverse": lambda self, x: Reverse.apply(self.layer(x)),
    "getattr": lambda self, x: self.layer(x) * getattr(self, "factor", 1),
    "std": catching,
    "BatchNorm1d": lambda self, x: NORM(self.layer(x)),
    "LSTM": lambda self, x: LSTM(self.layer(x))[0],
    "assignment": counting,
    "own state": remembering,
    "in place": through_a_view,
    "add_": lambda self, x: self.layer(x) * self.scales.add_(0.01).clone(),
}


@pytest.mark.parametrize("word", REFUSALS)
def test_anything_else_runs_on_torch_with_a_reason_that_names_it(word):
    model = model_with(REFUSALS[word]).learn(20)
    assert model.engine.name == "torch" and word in model.engine.reason
