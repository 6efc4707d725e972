import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn import policies as stock
from torch import nn
from toys import DICT, IMAGE, VECTOR, NoiseEnv, small, weights

from sb3_double_dueling import (
    DoubleDQN,
    DuelingCnnPolicy,
    DuelingDoubleDQN,
    DuelingDQN,
    DuelingMlpPolicy,
    DuelingMultiInputPolicy,
)
from sb3_double_dueling.atari import make_native_atari_env

POLICIES = [(DuelingMlpPolicy, VECTOR), (DuelingCnnPolicy, IMAGE), (DuelingMultiInputPolicy, DICT)]
ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def linear_shapes(module):
    return [tuple(layer.weight.shape) for layer in module.modules() if isinstance(layer, nn.Linear)]


def test_q_is_value_plus_centred_advantage_and_does_not_depend_on_the_batch():
    model = small(DuelingDQN, policy_kwargs={"net_arch": [16], "stream_arch": [8]})
    states = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    value, advantages = model.policy.predict_value_and_advantages(states)
    raw = model.q_net.advantage_net(model.q_net.trunk(th.as_tensor(states))).detach().numpy()
    np.testing.assert_allclose(advantages, [row - sum(row) / 3 for row in raw], atol=1e-6)
    np.testing.assert_allclose(model.predict_q(states), value[:, None] + advantages, atol=1e-6)
    np.testing.assert_allclose(model.predict_q(states), [model.predict_q(state) for state in states], atol=1e-6)
    one_value, one_advantage = model.policy.predict_value_and_advantages(states[3])
    np.testing.assert_allclose(one_value + one_advantage, model.predict_q(states[3]), atol=1e-6)
    assert linear_shapes(model.q_net) == [(16, 5), (8, 16), (1, 8), (8, 16), (3, 8)]


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, [(512, 3136), (1, 512), (512, 3136), (3, 512)]),
        ({"features_extractor_kwargs": {"features_dim": 32}}, [(32, 3136), (1, 32), (32, 3136), (3, 32)]),
        ({"net_arch": [9], "stream_arch": []}, [(9, 3136), (1, 9), (3, 9)]),
        ({"features_extractor_class": NatureCNN}, [(512, 3136), (1, 512), (3, 512)]),
    ],
)
def test_the_image_network_is_the_papers_by_default(options, shapes):
    assert linear_shapes(small(DuelingDQN, NoiseEnv(ATARI), policy_kwargs=options).q_net) == shapes


def test_only_the_gradient_into_the_convolutions_is_scaled():
    images, gradients = th.as_tensor(IMAGE.sample()[None]), []
    for options in ({}, {"trunk_gradient_scale": 1}):
        network = small(DuelingDQN, NoiseEnv(IMAGE), policy_kwargs=options).q_net
        network(images)[0, 1].backward()
        gradients.append({name: parameter.grad for name, parameter in network.named_parameters()})
    for name, scaled in gradients[0].items():
        th.testing.assert_close(scaled, gradients[1][name] / (math.sqrt(2) if "cnn" in name else 1))


@pytest.mark.parametrize(("policy", "space"), POLICIES)
def test_stock_dqn_trains_and_loads_them(policy, space, tmp_path):
    model = DQN(policy, NoiseEnv(space), learning_starts=4, buffer_size=50, batch_size=4)
    before = weights(model)
    model.learn(12).save(tmp_path / "model")
    assert not np.array_equal(weights(model), before)
    for algorithm in (DQN, DuelingDoubleDQN):
        assert np.array_equal(weights(algorithm.load(tmp_path / "model")), weights(model))


@pytest.mark.parametrize("space", [VECTOR, IMAGE, DICT])
@pytest.mark.parametrize("algorithm", [DoubleDQN, DuelingDQN])
def test_a_policy_and_its_network_save_and_load_alone(algorithm, space, tmp_path):
    env = NoiseEnv(space, spaces.Discrete(3, start=5))
    model = small(algorithm, env, layer_norm=True)
    assert any(isinstance(module, nn.LayerNorm) for module in model.q_net.modules())
    for part in (model.policy, model.q_net):
        part.save(tmp_path / "part")
        loaded = type(part).load(tmp_path / "part")
        assert str(loaded) == str(part) and np.array_equal(loaded.parameters_to_vector(), part.parameters_to_vector())
        for observation in (space.sample() for _ in range(5)):
            assert loaded.predict(observation)[0] == model.predict_q(observation).argmax() + 5


def test_a_dueling_algorithm_maps_a_stock_policy_and_refuses_another():
    class Mine(stock.MlpPolicy):
        pass

    assert type(DuelingDQN(stock.CnnPolicy, NoiseEnv(IMAGE), buffer_size=9).policy) is DuelingCnnPolicy
    with pytest.raises(ValueError, match="Mine has a single stream"):
        DuelingDQN(Mine, NoiseEnv())


@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDQN])
def test_init_std_gives_a_truncated_normal_and_zero_biases(variant):
    model = small(variant, NoiseEnv(IMAGE), layer_norm=True, policy_kwargs={"init_std": 0.01})
    layers = [layer for layer in model.q_net.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    drawn = th.cat([layer.weight.detach().ravel() for layer in layers])
    assert stats.kstest(drawn, stats.truncnorm(-2, 2, scale=0.01).cdf).pvalue > 0.001
    assert not any(layer.bias.any() for layer in layers)
    assert all(layer.weight.min() == 1 for layer in model.q_net.modules() if isinstance(layer, nn.LayerNorm))
    assert np.array_equal(model.q_net.parameters_to_vector(), model.q_net_target.parameters_to_vector())


@pytest.mark.parametrize("value", [0, -1, math.nan, "0.01"])
def test_a_bad_init_std_is_named(value):
    with pytest.raises(ValueError, match="init_std"):
        small(policy_kwargs={"init_std": value})


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (VECTOR, {"stream_arch": [8], "trunk_gradient_scale": 0.5}),
        (DICT, {"stream_arch": [8], "net_arch": []}),
        (IMAGE, {"stream_arch": [8, 9], "features_extractor_kwargs": {"features_dim": 5}}),
        (IMAGE, {"stream_arch": [8], "net_arch": [7]}),
        (IMAGE, {"stream_arch": [8], "features_extractor_class": NatureCNN}),
    ],
)
def test_one_stream_is_the_dueling_network_without_its_value_stream(space, options):
    dueling = small(DuelingDQN, NoiseEnv(space), policy_kwargs=options).q_net
    single = small(DoubleDQN, NoiseEnv(space), policy_kwargs=options).q_net
    del dueling.value_net
    assert [p.shape for p in single.parameters()] == [p.shape for p in dueling.parameters()]


def test_the_convolutions_stay_alive_under_layer_norm_without_pixel_norm():
    """With torch's own initial weights, most of the last one's channels are dead by then, or all."""
    env = make_native_atari_env("SpaceInvadersNoFrameskip-v4", seed=0, wrapper_kwargs={"screen_size": 52})
    options = {"learning_rate": 1e-3, "learning_starts": 1500, "buffer_size": 1500, "n_steps": 5}
    options["pixel_norm"] = False
    model = DuelingDoubleDQN("CnnPolicy", env, layer_norm=True, seed=0, device="cpu", **options).learn(1500)
    env.close()
    model.train(150, 32)
    features = model.q_net.features_extractor(model.replay_buffer.sample(100).observations / 255)
    assert features.reshape(100, 64, -1).amax((0, 2)).count_nonzero() > 40
