"""The distributional heads and Munchausen, against textbook versions, sb3-contrib and known distributions."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import QRDQN
from stable_baselines3.dqn.policies import DQNPolicy
from toys import ENGINES, VECTOR, CountingEnv, NoiseEnv, scripted, small

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, OverestimationCallback, RainbowDQN, VanillaDQN
from sb3_double_dueling.learning_rule import LOSSES, CategoricalHead, QuantileHead
from sb3_double_dueling.learning_rule.categorical import OutOfRange
from sb3_double_dueling.networks.value_range import widen
from sb3_double_dueling.policies import MlpPolicy

SEEDS, BOTH_KINDS = st.integers(0, 2**32), (np.asarray, th.as_tensor)
STATES = np.random.default_rng(0).uniform(-1, 1, (9, 5)).astype(np.float32)


def quantile_losses(quantiles, targets):
    count = quantiles.shape[1]
    u = targets[:, None, :] - quantiles[:, :, None]
    levels = (2 * th.arange(count)[:, None] + 1) / (2 * count)
    return ((levels - (u < 0).float()).abs() * th.where(u.abs() <= 1, u**2 / 2, u.abs() - 0.5)).mean(2).sum(1)


def projection(rewards, discounts, probabilities, atoms):
    """Equation 7 of Bellemare et al."""
    moved = (rewards[:, None] + discounts[:, None] * atoms).clamp(atoms[0], atoms[-1])
    closeness = (1 - (moved[:, None, :] - atoms[:, None]).abs() / (atoms[1] - atoms[0])).clamp(0, 1)
    return (closeness * probabilities[:, None, :]).sum(2)


@given(st.integers(1, 70), st.sampled_from([0.1, 1, 30]), SEEDS)
def test_the_quantile_loss_and_its_derivative(count, spread, seed):
    outputs, targets = th.tensor(np.random.default_rng(seed).normal(0, spread, (2, 3, count)), dtype=th.float32)
    expected = quantile_losses(outputs.requires_grad_(), targets)
    (gradient,) = th.autograd.grad(expected.sum(), outputs)
    for kind in BOTH_KINDS:
        losses, d_outputs, _ = QuantileHead(count).learn(kind(outputs.detach()), kind(targets), LOSSES["huber"])
        np.testing.assert_allclose(losses, expected.detach(), rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(d_outputs, gradient, atol=1e-5)


@given(st.integers(2, 60), SEEDS)
def test_the_projection_is_the_papers_and_keeps_the_mean(count, seed):
    stream, head, atoms = np.random.default_rng(seed), CategoricalHead(count, (-4, 6)), th.linspace(-4, 6, count)
    discounts = th.tensor([0, 0, 0, 1, 0.5, 0.9])
    rewards = (1 - discounts) * th.tensor([-4, 6, *stream.uniform(-4, 6, 4)], dtype=th.float32)
    probabilities = th.tensor(stream.dirichlet(np.ones(count), 6), dtype=th.float32)
    for kind in BOTH_KINDS:
        targets = head.backup(*map(kind, (rewards, discounts, probabilities)))
        np.testing.assert_allclose(targets, projection(rewards, discounts, probabilities, atoms), atol=2e-5)
        np.testing.assert_allclose(head.q_values(targets), rewards + discounts * (probabilities @ atoms), atol=2e-5)
        with pytest.raises(OutOfRange, match="7"):
            head.backup(*map(kind, (rewards + th.eye(6)[1], discounts, probabilities)))


def textbook_loss(model, online, batch):
    """From the networks' raw outputs, for any head, with or without Double and Munchausen."""
    states, actions, following, dones, rewards, discounts = batch
    rows, rewards, discounts = range(len(dones)), rewards[:, 0], (discounts * (1 - dones))[:, 0]
    target, atoms = model.q_net_target, th.linspace(*model.value_range, model.n_atoms)
    with th.no_grad():
        q = (online if isinstance(model, DoubleDQN) else target)(following)
        policy = th.eye(3)[q.argmax(1)]
        if model.munchausen:
            tau = model.munchausen_temperature
            bonus = (tau * (target(states) / tau).log_softmax(1))[rows, actions[:, 0]].clamp(min=-1)
            policy, log_policy = (q / tau).softmax(1), (q / tau).log_softmax(1)
            rewards = rewards + model.munchausen_scale * bonus - discounts * tau * (policy * log_policy).sum(1)
        ahead = th.einsum("ba,ba...->b...", policy, getattr(target, "outputs", target)(following))
    now = getattr(online, "outputs", online)(states)[rows, actions[:, 0]]
    if model.head == "categorical":
        return -(projection(rewards, discounts, ahead, atoms) * now.log()).sum(1).mean()
    if model.head == "quantile":
        return quantile_losses(now, rewards[:, None] + discounts[:, None] * ahead).mean()
    return th.nn.functional.smooth_l1_loss(now, rewards + discounts * ahead)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.parametrize("variant", [VanillaDQN, DuelingDoubleDQN])
@pytest.mark.parametrize("head", ["scalar", "quantile", "categorical"])
def test_an_update_is_the_textbooks_under_autograd(head, variant, munchausen, engine):
    options = {"munchausen": munchausen, "munchausen_temperature": 0.5, "n_quantiles": 21, "value_range": (-90, 80)}
    model = scripted(variant, n_step=True, head=head, engine=engine, max_grad_norm=None, **options)
    online = copy.deepcopy(model.q_net)
    loss = textbook_loss(model, online, copy.deepcopy(model.replay_buffer).sample(16))
    loss.backward()
    model.train(1, 16)
    assert model.update_statistics[0, 3] == pytest.approx(loss.item(), rel=1e-4)
    for ours, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_quantile_head_equals_qrdqn(engine):
    shared, optimizer = {"learning_rate": 1e-2, "max_grad_norm": 5, "n_step": True}, {"optimizer_class": th.optim.Adam}
    optimizer["optimizer_kwargs"] = {"eps": 1e-3}
    theirs = scripted(QRDQN, policy_kwargs={"n_quantiles": 11, **optimizer}, **shared)
    ours = scripted(VanillaDQN, head="quantile", n_quantiles=11, policy_kwargs=optimizer, engine=engine, **shared)

    def by_action(tensor):
        """QRDQN's outputs run through the actions first."""
        return tensor.unflatten(0, (11, 3)).transpose(0, 1).flatten(0, 1) if len(tensor) == 33 else tensor

    for own, other in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        own.data.copy_(by_action(other))
    for model in (ours, theirs):
        model.train(8, 16)
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-4)
    for own, other in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        th.testing.assert_close(own, by_action(other), atol=1e-4, rtol=1e-4)


class Coins(gym.Env):
    """Two steps. At each, action 0 pays 20, and action 1 pays 0 or 100 by a fair coin."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return self.age, 100.0 * self.np_random.integers(2) if action else 20.0, self.age == 2, False, {}


@pytest.mark.parametrize("head", ["quantile", "categorical"])
@pytest.mark.parametrize("variant", [VanillaDQN, DuelingDoubleDQN])
def test_both_heads_find_a_known_distribution(variant, head):
    options = {"head": head, "n_quantiles": 40, "gamma": 1, "batch_size": 64, "exploration_final_eps": 1}
    options |= {"learning_rate": lambda left: 5e-3 * left, "train_freq": 2, "buffer_size": 10_000}
    model = small(variant, Coins(), target_update_interval=100, **options).learn(6000)
    returns, probabilities = model.predict_distribution(0)
    for action, truth in enumerate([{20: 0.5, 120: 0.5}, {0: 0.25, 100: 0.5, 200: 0.25}]):
        for value, probability in truth.items():
            assert probabilities[action][abs(returns[action] - value) < 20].sum() == pytest.approx(
                probability, abs=0.08
            )
    np.testing.assert_allclose(model.predict_q(0), (returns * probabilities).sum(1), rtol=1e-4)
    np.testing.assert_allclose(model.predict_q([0, 1]), [[70, 100], [20, 50]], atol=8)  # 3 standard errors
    # Half of the transitions are from each state, with random actions.
    model.train(50, 64)
    assert model.update_statistics[:, 0].mean() == pytest.approx(60, abs=5)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_range_widens_to_a_return_that_no_episode_shows(engine):
    """Episodes are cut after 5 rewards of 1, and the true return is 20."""
    options = {"gamma": 0.95, "learning_rate": 3e-3, "train_freq": 1, "target_update_interval": 5, "n_steps": 5}
    model = small(DoubleDQN, CountingEnv(5), head="categorical", value_range=(0, 2), engine=engine, **options)
    watching = OverestimationCallback(gym.wrappers.TimeLimit(CountingEnv(), 5), 10_000, 1)
    model.learn(600, watching)
    low, high = model.q_net.value_range.tolist()
    assert low == 0 and 20 <= high < 35 and model.engine.name == engine
    np.testing.assert_allclose(model.predict_q([[0], [3]]), 20, atol=0.5)

    model.save(file := io.BytesIO())
    fresh = small(DoubleDQN, CountingEnv(5), head="categorical", engine=engine).learn(20)
    fresh.set_parameters(model.get_parameters())
    for other in (DoubleDQN.load(file), fresh, copy.deepcopy(model)):
        np.testing.assert_allclose(other.predict_q([[0], [3]]), model.predict_q([[0], [3]]), rtol=1e-5)


@pytest.mark.parametrize("variant", [DoubleDQN, RainbowDQN])
@pytest.mark.parametrize("ends", [(-12, 0), (0, 30), (-15, 15)])
def test_widening_keeps_the_q_values_within_two_atoms(variant, ends):
    model = scripted(variant, head="categorical", prioritized_replay=False, n_steps=1)
    before = [network(th.tensor(STATES)).detach() for network in (model.q_net, model.q_net_target)]
    widen(model.policy, *ends, STATES)
    low, high = model.q_net.value_range.tolist()
    assert low <= min(ends[0], -10) and high >= max(ends[1], 10)
    after = model.predict_q(STATES), model.q_net_target(th.tensor(STATES)).detach()
    assert max(np.abs(np.asarray(new) - old.numpy()).mean() for new, old in zip(after, before, strict=True)) < 2


@pytest.mark.parametrize(("rewards", "n_ends"), [(np.linspace(-1.8, 2.2, 50), 0), (np.full(50, 1e9), 10)])
def test_a_range_that_has_widened_leaves_no_bias(rewards, n_ends):
    options = {"gamma": 0.99, "learning_rate": 1e-3, "target_update_interval": 10, "batch_size": 32, "train_freq": 1}
    model = DoubleDQN("MlpPolicy", CountingEnv(), head="categorical", seed=0, **options)
    still, never = np.ones((100, 1), np.float32), np.zeros(100, bool)
    steps = {"observations": still, "next_observations": still, "truncations": never, "rewards": rewards.repeat(2)}
    model.add_transitions(steps | {"actions": np.arange(100) % 2, "terminations": np.arange(100) < n_ends})
    model.learn_offline(3000, conservative_weight=0)
    np.testing.assert_allclose(model.predict_q(still[0]), rewards.mean() / (1 - 0.99 * (1 - n_ends / 100)), rtol=0.2)


def test_a_range_that_ends_at_the_highest_return_stays():
    model = small(DoubleDQN, CountingEnv(), head="categorical", value_range=(0, 10), gamma=0.9).learn(200)
    assert model.q_net.value_range.tolist() == [0, 10]


def test_value_and_advantages_add_up_to_q():
    model = scripted(DuelingDoubleDQN, head="categorical")
    value, advantages = model.policy.predict_value_and_advantages(STATES)
    np.testing.assert_allclose(value[:, None] + advantages, model.predict_q(STATES), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head": "quantile", "n_quantiles": 0}, "n_quantiles"),
        ({"head": "quantile", "n_quantiles": 10**9}, "n_quantiles.*10,000"),
        ({"head": "categorical", "n_atoms": 1}, "n_atoms"),
        *[({"head": "categorical", "value_range": x}, "value_range") for x in (5, (1, 1), (0, np.inf), (np.nan, 1))],
        ({"noisy": "yes"}, "noisy"),
        ({"policy_kwargs": {"noisy": True}}, "Give `noisy` to the model"),
        ({"policy_kwargs": {"n_quantiles": 5}}, "Give `n_quantiles` to the model"),
        ({"munchausen": True, "munchausen_temperature": 0}, "munchausen_temperature"),
        ({"munchausen_scale": 2}, "munchausen_scale"),
        ({"head": "categorical", "max_joint_actions": 4}, "categorical.*branching.*quantile"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        small(env=NoiseEnv(VECTOR, spaces.MultiDiscrete([3, 3])), **options)


def test_a_network_that_lacks_the_models_head_is_refused(tmp_path):
    class Own(MlpPolicy):
        def make_q_net(self):
            return DQNPolicy.make_q_net(self)

    with pytest.raises(ValueError, match=r"head='quantile'.*head='scalar'"):
        DoubleDQN(Own, "CartPole-v1", head="quantile")
    (model := small()).head = "quantile"
    with pytest.raises(ValueError, match="constructor"):
        model.save(tmp_path / "model")


def test_the_scalar_head_says_how_to_get_a_distribution():
    with pytest.raises(ValueError, match="head='quantile'"):
        small().predict_distribution(STATES)
