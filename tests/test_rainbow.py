"""Noisy layers, and all of Rainbow's options with each other."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor, wait

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv
from test_zoo_helpers import EARLY, replay, train
from toys import DICT, ENGINES, IMAGE, VARIANTS, VECTOR, CountingEnv, Each, NoiseEnv, scripted, small, weights

from sb3_double_dueling import (
    DoubleDQN,
    DuelingDoubleDQN,
    ImpalaCNN,
    RainbowDQN,
    ResumeCheckpointCallback,
    VanillaDQN,
    load_checkpoint,
)
from sb3_double_dueling.networks.noisy import NoisyLinear, noise_from

STATES = np.random.default_rng(0).uniform(-1, 1, (200, 5)).astype(np.float32)


def noisy_q(network, states, stream):
    """Equations 9 to 11 of Fortunato et al., with the stream's numbers in the order of the layers."""
    layers = list(network.q_net[::2])
    normal = th.tensor(stream.standard_normal(sum(sum(layer.weight.shape) for layer in layers), np.float32))
    parts = iter((normal.sign() * normal.abs().sqrt()).split([n for layer in layers for n in layer.weight.shape[::-1]]))
    for layer in layers:
        of_inputs, of_outputs = next(parts), next(parts)
        weight = layer.weight + layer.weight_sigma * of_outputs[:, None] * of_inputs
        states = states @ weight.T + layer.bias + layer.bias_sigma * of_outputs
        states = states if layer is layers[-1] else states.relu()
    return states


@pytest.mark.parametrize("engine", ENGINES)
def test_each_pass_of_an_update_has_noise_of_its_own(engine):
    model = scripted(DoubleDQN, noisy=True, engine=engine, loss="mse", max_grad_norm=None)
    online, stream = copy.deepcopy((model.q_net, model._streams["noise"]))
    states, actions, following, dones, rewards, _ = copy.deepcopy(model.replay_buffer).sample(16)
    best = noisy_q(online, following, stream).argmax(1, keepdim=True)
    targets = rewards + 0.99 * (1 - dones) * noisy_q(model.q_net_target, following, stream).gather(1, best)
    (noisy_q(online, states, stream).gather(1, actions) - targets.detach()).square().mean().backward()
    model.train(1, 16)
    for ours, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_noise_explores_in_place_of_epsilon_and_deterministic_uses_the_means(engine):
    model, plain = small(noisy=True, engine=engine, learning_rate=0).learn(100), small()
    assert model.exploration_rate == 0 and len(set(model.env.envs[0].unwrapped.actions[10:])) == 3
    plain.policy.load_state_dict(model.policy.state_dict(), strict=False)
    means = plain.predict(STATES, deterministic=True)[0]
    assert not np.array_equal(model.predict(STATES)[0], model.predict(STATES)[0])
    assert np.array_equal(model.predict(STATES, deterministic=True)[0], means)
    assert np.array_equal(model.policy.predict(STATES)[0], means)
    np.testing.assert_allclose(model.predict_q(STATES), plain.predict_q(STATES), atol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_no_thread_gets_the_noise_of_another(engine):
    model = small(RainbowDQN, engine=engine)
    state = model.env.reset()
    expected = model.predict_q(state)
    with ThreadPoolExecutor() as pool, noise_from(np.random.default_rng(0), model.policy):
        wait([other := pool.submit(model.predict_q, state)], 0.1)
    np.testing.assert_array_equal(other.result(), expected)


def test_evaluation_and_torchs_generator_leave_the_noise_alone():
    def meddle(model):
        model.predict(STATES), th.rand(1), np.random.rand()

    assert np.array_equal(weights(small(RainbowDQN).learn(60)), weights(small(RainbowDQN).learn(60, Each(meddle))))


def test_the_noise_and_the_range_survive_a_checkpoint(tmp_path):
    options = {"value_range": (0, 1), "learning_rate": 1e-2, "prioritized_replay_beta": 1}
    model = small(RainbowDQN, CountingEnv(4), **options).learn(40, ResumeCheckpointCallback(40, tmp_path))
    resumed = load_checkpoint(tmp_path, CountingEnv(4))
    for each in (model, resumed):
        each.learn(40, reset_num_timesteps=False)
    assert np.array_equal(weights(model), weights(resumed)) and resumed.q_net.value_range[1] > 1


@pytest.mark.parametrize("variant", [VanillaDQN, RainbowDQN])
@pytest.mark.parametrize("extractor", [{}, {"features_extractor_class": ImpalaCNN}])
def test_every_dense_layer_after_the_convolutions_is_noisy(variant, extractor, tmp_path):
    model = small(variant, NoiseEnv(IMAGE), noisy=True, layer_norm=True, policy_kwargs=extractor).learn(16)
    layers = [module for module in model.q_net.modules() if isinstance(module, th.nn.Linear)]
    assert model.engine.reason is None and {type(layer) for layer in layers} == {NoisyLinear}
    assert all(layer.weight_sigma.grad.any() for layer in layers)
    model.q_net.save(tmp_path / "network")
    images = th.tensor(IMAGE.sample()[None])
    assert th.equal(type(model.q_net).load(tmp_path / "network")(images), model.q_net(images))


def test_impala_has_fifteen_convolutions_and_a_width():
    convolutions = [m for m in ImpalaCNN(IMAGE, width=2).modules() if isinstance(m, th.nn.Conv2d)]
    assert [m.out_channels for m in convolutions] == [32] * 5 + [64] * 10
    with pytest.raises(ValueError, match="width"):
        ImpalaCNN(IMAGE, width=0)


@pytest.mark.parametrize(("shape", "last", "channels"), [((10, 10, 4), None, 4), ((12, 6, 7), False, 12)])
def test_impala_takes_a_board_with_its_channels_at_either_end(shape, last, channels):
    network = ImpalaCNN(spaces.Box(0, 1, shape), channels_last=last)
    assert network.cnn[0].in_channels == channels and network(th.zeros(2, *shape)).shape == (2, 256)


class MaskedEnv(NoiseEnv):
    def observe(self):
        sizes = np.ravel(getattr(self.action_space, "nvec", getattr(self.action_space, "n", 0)))
        self.mask = np.concatenate([self.np_random.permutation(size) != 0 for size in sizes])
        return super().observe()

    def action_masks(self):
        return self.mask


OPTIONS = {
    "head": st.sampled_from(["scalar", "quantile", "categorical"]),
    "n_steps": st.integers(1, 3),
    "max_joint_actions": st.sampled_from([1, 256]),
    **dict.fromkeys(["noisy", "munchausen", "prioritized_replay", "use_masking", "layer_norm"], st.booleans()),
}
ACTIONS = [spaces.Discrete(3, start=2), spaces.MultiDiscrete([3, 2])]


@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.sampled_from(VARIANTS), st.sampled_from([VECTOR, DICT]), st.sampled_from(ACTIONS), st.fixed_dictionaries(OPTIONS)
)
def test_any_options_together_learn_the_same_on_both_engines(variant, space, actions, options):
    options = options | {"n_quantiles": 7, "n_atoms": 9, "value_range": (-1, 1), "learning_rate": 1e-3}
    options["policy_kwargs"] = {"optimizer_kwargs": {"eps": 1e-3}, "net_arch": [16]}

    def build(engine):
        envs = DummyVecEnv([lambda: MaskedEnv(space, actions)] * 2)
        return small(variant, envs, engine=engine, **options)

    if options["head"] == "categorical" and options["max_joint_actions"] == 1 and actions.shape:
        with pytest.raises(ValueError, match="branching"):
            build("auto")
        return
    dense, reference = (build(engine).learn(60).learn_offline(3) for engine in ENGINES)
    np.testing.assert_allclose(weights(dense), weights(reference), atol=2e-5)
    np.testing.assert_allclose(dense.update_statistics, reference.update_statistics, atol=1e-4, rtol=1e-4)
    dense.save(file := io.BytesIO())
    observations = dense.env.reset()
    assert np.array_equal(variant.load(file).predict_q(observations), dense.predict_q(observations))


def test_rainbow_is_a_preset_and_opens_its_bases_files(tmp_path):
    options = {"head": "categorical", "noisy": True, "n_steps": 3, "prioritized_replay": True}
    spelled_out = small(DuelingDoubleDQN, prioritized_replay_alpha=0.5, **options)
    assert np.array_equal(weights(small(RainbowDQN).learn(40)), weights(spelled_out.learn(40)))
    (plain := small(DuelingDoubleDQN)).save(tmp_path / "plain")
    with pytest.warns(UserWarning, match="goes on as RainbowDQN"):
        assert np.array_equal(RainbowDQN.load(tmp_path / "plain").predict_q(STATES), plain.predict_q(STATES))


def test_stock_dqn_plays_a_saved_rainbow(tmp_path):
    (model := small(RainbowDQN).learn(40)).save(tmp_path / "model")
    assert np.array_equal(
        DQN.load(tmp_path / "model").policy.predict(STATES)[0], model.predict(STATES, None, None, True)[0]
    )


@pytest.mark.parametrize("head", ["quantile", "categorical"])
def test_onnx_gives_the_q_values_of_the_mean_weights(head, tmp_path):
    model = small(RainbowDQN, CountingEnv(), head=head, value_range=(0, 1)).learn(40)
    states = np.arange(4, dtype=np.float32)[:, None]
    th.onnx.export(model.q_net.eval(), (th.tensor(states),), tmp_path / "q.onnx", input_names=["x"], verbose=False)
    (q_values,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"x": states})
    np.testing.assert_allclose(q_values, model.predict_q(states), atol=1e-5)


def test_a_zoo_file_takes_every_option(tmp_path):
    gym.register("Pixels-v0", lambda: NoiseEnv(IMAGE))
    (tmp_path / "own.yml").write_text("""
Pixels-v0:
  n_timesteps: 48
  policy: CnnPolicy
  policy_kwargs: "dict(features_extractor_class=ImpalaCNN, features_extractor_kwargs=dict(width=2))"
  n_atoms: 21
  value_range: [-5e1, 50]
  munchausen: true
""")
    where = {"algo": "rainbow", "env": "Pixels-v0"}
    run = train(tmp_path, "--conf-file", tmp_path / "own.yml", "--eval-freq", -1, "-params", *EARLY, **where)
    model = RainbowDQN.load(run / "Pixels-v0.zip")
    assert model.predict_distribution(IMAGE.sample())[0][0].tolist() == list(range(-50, 51, 5))
    assert model.munchausen and model._n_updates and type(model.q_net.features_extractor) is ImpalaCNN
    replay("enjoy", tmp_path, **where)
