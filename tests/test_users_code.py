"""Users' own extractors, spaces, buffers and wrappers around the model."""

import copy
import io

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toys import ENGINES, IMAGE, VECTOR, Each, NoiseEnv, scripted, small, weights

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.uint64]


class Viewing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, x):
        return th.cat([part.view(len(part), -1) for part in (x.values() if isinstance(x, dict) else [x])], 1)


@pytest.mark.parametrize("shape", [(30, 10), (20, 20, 2), (3,)])
@pytest.mark.parametrize("in_dict", [False, True])
def test_users_code_gets_contiguous_arrays(shape, in_dict):
    def parts(observations):
        return list(observations.values()) if in_dict else [observations]

    class Checking(DoubleDQN):
        def compute_target(self, batch, networks):
            arrays = [*parts(batch.observations), *parts(batch.next_observations), batch.rewards, batch.discounts]
            assert all(array.is_contiguous() for array in arrays)
            return super().compute_target(batch, networks)

    box = spaces.Box(0, 255, shape, np.uint8) if len(shape) == 3 else spaces.Box(-1, 1, shape)
    space = spaces.Dict({"x": box}) if in_dict else box
    model = small(Checking, NoiseEnv(space), policy_kwargs={"features_extractor_class": Viewing}).learn(30)
    assert model._n_updates == 6
    assert all(part.is_contiguous() for part in parts(model.replay_buffer.sample(4).observations))
    sample = np.asfortranarray(box.sample())
    assert model.predict_q({"x": sample} if in_dict else sample).shape == (3,)


def test_a_hook_on_a_convolution_gets_contiguous_arrays():
    model, seen = small(env=NoiseEnv(IMAGE)), set()
    model.q_net.features_extractor.cnn[0].register_forward_hook(lambda _, __, out: seen.add(out.is_contiguous()))
    model.learn(20)
    assert seen == {True}


def test_an_extractor_that_works_in_place_changes_no_other_pass():
    class Halving(Viewing):
        def forward(self, x):
            return x / 2

    class InPlace(Viewing):
        def forward(self, x):
            x /= 2
            return x

    first, second = (small(policy_kwargs={"features_extractor_class": kind}).learn(60) for kind in (Halving, InPlace))
    np.testing.assert_allclose(weights(first), weights(second), atol=1e-6)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_discrete_spaces_of_any_dtype(dtype, engine):
    parts = {
        "one": spaces.Discrete(120, start=3, dtype=dtype),
        "many": spaces.MultiDiscrete([100, 4, 100, 100], dtype=dtype),
        "late": spaces.MultiDiscrete([3, 4], dtype=dtype, start=[1, 2]),
    }
    for space in (*parts.values(), spaces.Dict(parts)):
        env = NoiseEnv(space, spaces.Discrete(3, start=1, dtype=dtype))
        model = small(env=env, engine=engine, exploration_final_eps=0.5)
        observation = model.learn(20).observation_space.sample()
        expected = model.q_net(model.policy.obs_to_tensor(observation)[0])[0].detach()
        np.testing.assert_allclose(model.predict_q(observation), expected, atol=1e-6)
        assert model.action_space.contains(model.predict(observation, deterministic=True)[0])


@pytest.mark.parametrize("dtype", [bool, np.float16, np.float64, *INTEGERS])
def test_boxes_of_any_dtype(dtype):
    space = spaces.Box(0, 1, (5,), dtype)
    dense, reference = (small(env=NoiseEnv(space), engine=engine).learn(30) for engine in ENGINES)
    np.testing.assert_allclose(weights(dense), weights(reference), atol=1e-5)


def compile_policy(model):
    model.policy = th.compile(model.policy, backend="eager")


def compile_network(model):
    model.policy.q_net = th.compile(model.policy.q_net, backend="eager")


def compile_layers(model):
    model.q_net.trunk = th.compile(model.q_net.trunk, backend="eager")


@pytest.mark.parametrize("compile_part", [compile_policy, compile_network, compile_layers])
def test_a_compiled_model_learns_predicts_saves_and_loads(compile_part):
    plain, model, file = small(DuelingDoubleDQN).learn(40), small(DuelingDoubleDQN), io.BytesIO()
    compile_part(model)
    model.learn(40).save(file)
    np.testing.assert_allclose(weights(model), weights(plain), atol=1e-5)
    observation = VECTOR.sample()
    for loader in (DuelingDoubleDQN, DQN):
        loaded = loader.load(file)
        assert np.array_equal(weights(loaded), weights(model))
        assert loaded.predict(observation, deterministic=True) == model.predict(observation, deterministic=True)
    model.learn(20).set_parameters(file)
    assert np.array_equal(weights(model), weights(loaded))


def test_her_waits_for_the_first_episode():
    model, updates = small(env=BitFlippingEnv(30, max_steps=30), replay_buffer_class=HerReplayBuffer), {}
    model.learn(60, Each(lambda model: updates.update({model.num_timesteps: model._n_updates})))
    assert updates[32] == 0 < updates[33]


@pytest.mark.parametrize("send", [lambda model: cloudpickle.loads(cloudpickle.dumps(model)), copy.deepcopy])
def test_a_copied_model_keeps_the_dense_engine(send):
    model = scripted(DoubleDQN)
    model.train(1, 8)
    clone = send(model)
    for each in (model, clone):
        each.train(1, 8)
    assert clone.engine.name == "dense" and np.array_equal(weights(clone), weights(model))


BAD_ROWS = [
    ("action", -1, "action -1"),
    ("action", 3, "action 3"),
    ("action", 0.5, "action 0.5"),
    ("reward", np.nan, "reward of env 0 holds nan"),
    ("reward", 1e39, "reward of env 0 holds inf"),
    ("done", np.nan, "done of env 0 holds nan"),
    ("obs", np.full(5, np.inf), "observation of env 0 holds inf"),
    ("next_obs", np.full(5, np.nan), "next observation of env 0 holds nan"),
    ("next_obs", np.zeros(4), "cannot reshape"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "value", "message"), BAD_ROWS)
def test_a_bad_transition_is_named_and_not_stored(name, value, message):
    buffer = small(buffer_size=4, n_steps=2).learn(8).replay_buffer
    row = {"obs": np.ones(5), "next_obs": np.ones(5), "action": 1, "reward": 1, "done": False, "infos": [{}]}
    before = cloudpickle.dumps(buffer)
    with pytest.raises(ValueError, match=message):
        buffer.add(**row | {name: value})
    assert cloudpickle.dumps(buffer) == before
    buffer.add(**row)


def test_a_negative_action_in_another_buffer_is_named():
    model = small(replay_buffer_class=ReplayBuffer).learn(8)
    model.replay_buffer.actions[:] = -1
    with pytest.raises(ValueError, match="ReplayBuffer gave the action -1"):
        model.learn(8, reset_num_timesteps=False)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


SURGERY = {
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    "another class": lambda layer: setattr(layer, "__class__", Negated),
    "no bias": lambda layer: setattr(layer, "bias", None),
    "shorter bias": lambda layer: setattr(layer.bias, "data", layer.bias.data[:1]),
}


@pytest.mark.parametrize("name", SURGERY)
def test_surgery_on_a_layer_gives_what_torch_computes(name):
    model, states = small().learn(20), th.rand(4, 5)
    before = model.predict_q(states.numpy())
    SURGERY[name](model.q_net.q_net[2])
    np.testing.assert_allclose(model.predict_q(states.numpy()), model.q_net(states).detach(), atol=1e-6)
    assert not np.allclose(model.predict_q(states.numpy()), before)
