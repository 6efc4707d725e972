"""Small images, and observations of any size."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import torch.nn.functional as F
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import LinearSchedule
from test_zoo_helpers import EARLY, replay, train
from toys import ENGINES, VARIANTS, NoiseEnv, small

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, ImpalaCNN, SlimCNN, SmallCNN

IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
FRAMES = spaces.Box(0, 255, (2, 36, 44), np.uint8)
QUICK = {"seed": 0, "learning_starts": 10, "batch_size": 8, "buffer_size": 100}


def reloaded(model):
    model.save(file := io.BytesIO())
    return type(model).load(file)


def has_small_cnn(model):
    return any(isinstance(module, SmallCNN) for module in model.q_net.modules())


@settings(max_examples=25)
@given(st.integers(1, 35), st.integers(1, 60), st.integers(1, 5))
def test_small_cnn_sees_every_cell_with_channels_first_or_last(height, width, channels):
    first = SmallCNN(spaces.Box(0, 1, (channels, height, width)), channels_last=False)
    last = SmallCNN(spaces.Box(0, 1, (height, width, channels)), channels_last=True)
    for weights in first.parameters():
        weights.data.abs_()  # so that no unit is off
    last.load_state_dict(first.state_dict())
    images = th.rand(2, channels, height, width, requires_grad=True)
    th.testing.assert_close(first(images), last(images.permute(0, 2, 3, 1)))
    assert th.autograd.grad(first(images).sum(), images)[0].all()


@pytest.mark.parametrize(
    ("variant", "space"),
    [
        (VARIANTS[0], IMAGE),
        (VARIANTS[1], spaces.Dict(small=IMAGE, large=spaces.Box(0, 255, (36, 36, 1), np.uint8))),
        (VARIANTS[2], spaces.Box(0, 1, (10, 10, 4), bool)),
        (VARIANTS[3], spaces.Box(-1, 1, (2, 6, 7))),
    ],
)
def test_a_small_image_gets_small_cnn_on_both_engines(variant, space):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy"
    dense, torch = (variant(policy, NoiseEnv(space), engine=engine, **QUICK).learn(24) for engine in ENGINES)
    observation = space.sample()
    assert has_small_cnn(dense) and dense.engine.name == "dense"
    np.testing.assert_allclose(reloaded(dense).predict_q(observation), torch.predict_q(observation), atol=2e-4)


class Prices(NoiseEnv):
    """One step, which pays the price's rise above 5,000 in thousands for action 1."""

    def __init__(self):
        super().__init__(spaces.Box(0, np.inf, (2,)), spaces.Discrete(2))

    def observe(self):
        self.price = self.np_random.uniform(4000, 6000)
        return np.array([self.price, self.np_random.random()], np.float32)

    def step(self, action):
        reward = action * (self.price - 5000) / 1000
        return self.observe(), reward, True, False, {}


@pytest.mark.parametrize("engine", ENGINES)
def test_scaling_learns_the_true_q_from_prices_and_stays_with_the_weights(engine):
    options = {"scale_observations": True, "engine": engine, "learning_starts": 100, "batch_size": 32}
    model = small(env=Prices(), learning_rate=LinearSchedule(0.01, 0, 1), exploration_final_eps=1, **options).learn(900)
    observations = np.array([[4200, 0.5], [5000, 0.5], [5800, 0.5]], np.float32)
    q_values = model.predict_q(observations)
    np.testing.assert_allclose(q_values, [[0, -0.8], [0, 0], [0, 0.8]], atol=0.05)
    np.testing.assert_allclose(model.q_net(th.tensor(observations)).detach(), q_values, atol=1e-5)
    assert model.q_net_target.features_extractor.scales[0].factor.tolist() == [pytest.approx(1 / 577, 0.2), 1]
    np.testing.assert_allclose(reloaded(model).predict_q(observations), q_values, atol=1e-5)
    other = small(env=Prices(), **options | {"seed": 1, "learning_rate": 0})
    other.set_parameters(model.get_parameters())
    np.testing.assert_allclose(other.learn(120).predict_q(observations), q_values, atol=1e-5)


def test_scaling_leaves_small_numbers_alone():
    plain, scaled = (small(env=gym.make("CartPole-v1"), scale_observations=on).learn(60) for on in (False, True))
    np.testing.assert_allclose(scaled.predict_q(np.ones(4)), plain.predict_q(np.ones(4)), atol=1e-6)


def test_the_zoo_scales_prices(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Prices-v0", gym.envs.registration.EnvSpec("Prices-v0", Prices))
    run = train(tmp_path, "-n", 400, "--hyperparams", *EARLY, "layer_norm:False", env="Prices-v0")
    assert abs(DoubleDQN.load(run / "Prices-v0.zip").predict_q(np.array([5900, 0.5]))).max() < 2


def test_the_zoo_trains_minigrid_with_a_cnn(tmp_path):
    options, packages = {"algo": "dueling_ddqn", "env": "MiniGrid-Empty-5x5-v0"}, ["--gym-packages", "minigrid"]
    with pytest.warns(UserWarning, match="does not see the text in the observation: mission"):
        run = train(tmp_path, "-n", 48, *packages, "--hyperparams", *EARLY, **options)
        replay("enjoy", tmp_path, *packages, **options)
    model = DuelingDoubleDQN.load(run / "MiniGrid-Empty-5x5-v0.zip")
    assert has_small_cnn(model) and model.engine.name == "dense"


def test_slim_cnn_with_natures_sizes_is_nature_cnn():
    nature, slim = NatureCNN(FRAMES), SlimCNN(FRAMES, 512, [(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    slim.load_state_dict(nature.state_dict())
    images = th.rand(3, *FRAMES.shape)
    assert th.equal(slim(images), nature(images))


@pytest.mark.parametrize("convolutions", [[], (16, 3, 1), [(16, 3)], [(16, 3, 1), (16,)], [(16, 3, 0)], [(4, 8, 1)], 3])
def test_slim_cnn_names_bad_convolutions(convolutions):
    with pytest.raises(ValueError, match="`convolutions"):
        SlimCNN(IMAGE, convolutions=convolutions)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (FRAMES, {}),
        (FRAMES, {"features_extractor_class": SlimCNN}),
        (spaces.Box(0, 1, (10, 10, 4), bool), {}),
        (spaces.Dict(small=IMAGE, large=spaces.Box(0, 255, (36, 36, 1), np.uint8)), {}),
    ],
)
@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
def test_layer_norm_standardizes_each_pixel_of_each_convolution(variant, space, options):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy"
    dense, torch = (
        variant(policy, NoiseEnv(space), engine=engine, layer_norm=True, policy_kwargs=options, **QUICK)
        for engine in ENGINES
    )
    for stack in (module.cnn for module in dense.q_net.modules() if hasattr(module, "cnn")):
        expected = images = th.rand(2, stack[0].in_channels, 36, 36)
        for layer in (layer for layer in stack if isinstance(layer, th.nn.Conv2d)):
            outputs = F.conv2d(expected, layer.weight, layer.bias, layer.stride, layer.padding)
            variance, mean = th.var_mean(outputs, 1, correction=0, keepdim=True)
            expected = ((outputs - mean) / (variance + 1e-5).sqrt()).relu()
        th.testing.assert_close(stack(images), expected.flatten(1), atol=1e-4, rtol=0)
    observation = space.sample()
    ours, theirs = (reloaded(model.learn(20)).predict_q(observation) for model in (dense, torch))
    np.testing.assert_allclose(ours, theirs, atol=5e-3)


@pytest.mark.parametrize(("layer_norm", "pixel_norm", "count"), [(True, None, 4), (True, False, 1), (False, True, 3)])
def test_pixel_norm_can_be_set_apart_from_layer_norm(layer_norm, pixel_norm, count):
    model = DoubleDQN("CnnPolicy", NoiseEnv(FRAMES), layer_norm=layer_norm, pixel_norm=pixel_norm, **QUICK)
    assert sum(isinstance(module, th.nn.LayerNorm) for module in reloaded(model).q_net.modules()) == count


@pytest.mark.parametrize("extractor", [NatureCNN, SlimCNN, SmallCNN, ImpalaCNN])
def test_no_hidden_layer_follows_an_extractors_dense_layer(extractor):
    model = DoubleDQN("CnnPolicy", NoiseEnv(FRAMES), policy_kwargs={"features_extractor_class": extractor}, **QUICK)
    assert len(model.q_net.q_net) == 1
