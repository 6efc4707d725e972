"""``MultiDiscrete`` and ``MultiBinary`` actions, joint and branching."""

import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv
from test_zoo_helpers import EARLY, replay, train
from toys import ENGINES, VARIANTS, NoiseEnv, small

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, OverestimationCallback, load_checkpoint
from sb3_double_dueling import ResumeCheckpointCallback as Checkpoints
from sb3_double_dueling.actions import actions_for

LINES = [256, 1]  # joint, and branching
SPACES = [
    spaces.MultiDiscrete([3, 1, 4], start=[-1, 7, 0]),
    spaces.MultiDiscrete([[2, 3], [2, 2]], dtype=np.uint8),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
]
gym.register("Levers-v0", lambda: NoiseEnv(action_space=spaces.MultiDiscrete([9, 8, 7])))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.sampled_from(LINES), st.integers(0, 2**32))
def test_every_operation_agrees_with_a_list_of_all_actions(sizes, line, seed):
    stream, actions = np.random.default_rng(seed), actions_for(spaces.MultiDiscrete(sizes), line)
    every = np.array(list(itertools.product(*map(range, sizes))))
    parts = [stream.permuted(np.c_[np.ones(2), stream.random((2, size - 1))] > 0.5, axis=1) for size in sizes]
    mask, q = np.hstack(parts), th.tensor(stream.normal(size=(2, actions.n_outputs)), requires_grad=True)
    legal = np.array([[all(part[row, i] for part, i in zip(parts, a, strict=True)) for a in every] for row in (0, 1)])
    values = th.stack([actions.take(q, th.tensor(np.array([action] * 2))) for action in every], 1)
    if len(every) <= line:
        assert th.equal(values, q)
    masked = values.masked_fill(th.tensor(~legal), -np.inf)
    best = every[masked.argmax(1)]
    gradients = [th.autograd.grad(y.sum(), q, retain_graph=True)[0] for y in (masked.amax(1), masked.logsumexp(1))]
    for convert in (np.asarray, th.as_tensor):
        outputs = convert(q.detach())
        assert actions.greedy(outputs, convert(mask)).tolist() == best.tolist()
        np.testing.assert_allclose(actions.take(outputs, convert(best)), masked.detach().amax(1))
        np.testing.assert_allclose(actions.spread(convert(np.ones(2)), convert(best)), gradients[0])
        total, derivative = actions.log_sum_exp(outputs, convert(mask))
        np.testing.assert_allclose(total, logsumexp(masked.detach(), 1))
        np.testing.assert_allclose(derivative, gradients[1], atol=1e-12)
    drawn = actions.random(1500, stream, np.repeat(mask[:1], 1500, 0))
    assert np.unique(drawn, axis=0).tolist() == every[legal[0]].tolist()


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(("space", "variant"), list(zip(SPACES, VARIANTS, strict=True)))
def test_any_space_learns_predicts_and_resumes(space, variant, line, tmp_path):
    def envs():
        return DummyVecEnv([lambda: NoiseEnv(action_space=space)] * 2)

    model = small(variant, envs(), max_joint_actions=line, n_steps=3, prioritized_replay=True)
    model.learn(80, [Checkpoints(40, tmp_path), OverestimationCallback(envs(), n_eval_episodes=2)])
    loaded, observations = load_checkpoint(tmp_path, envs()), model.env.reset()
    chosen = loaded.predict(observations, deterministic=True)[0]
    assert chosen.dtype == space.dtype and all(map(space.contains, chosen))
    assert np.array_equal(chosen, model.policy.predict(observations)[0])
    assert space.contains(loaded.learn(20, reset_num_timesteps=False).predict(observations[0])[0])
    model.policy.save(tmp_path / "policy")
    assert np.array_equal(type(model.policy).load(tmp_path / "policy").predict(observations)[0], chosen)


class Bandit(gym.Env):
    observation_space = spaces.Discrete(2)

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(self.reward(self.state, action)), True, False, {}


def trained(variant, env, steps, **options):
    schedule = LinearSchedule(0.01, 0, 1)
    return small(variant, env, learning_rate=schedule, exploration_final_eps=1, batch_size=32, **options).learn(steps)


@pytest.mark.parametrize("engine", ENGINES)
def test_joint_actions_learn_a_reward_that_needs_coordination(engine):
    # On average each lever is best left at 0, and the best action has neither there.
    payoff = np.array([[0.5, 0, 0], [0, 1, -2]])
    env = Bandit(spaces.MultiDiscrete([2, 3]), lambda _, action: payoff[tuple(action)])
    model = trained(DuelingDoubleDQN, env, 800, engine=engine)
    np.testing.assert_allclose(model.predict_q(0).reshape(2, 3), payoff, atol=0.03)
    assert model.predict(0, deterministic=True)[0].tolist() == [1, 1]


@pytest.mark.parametrize("variant", [DoubleDQN, DuelingDoubleDQN])
def test_branching_finds_the_best_of_millions_of_actions(variant):
    space = spaces.MultiDiscrete([10, 10, 10, 7, 7, 12, 5, 2], start=[0, 1, 2, -3, 0, 0, 0, 9])
    goals = space.start + np.array([[3, 9, 0, 6, 1, 11, 2, 0], [4, 0, 0, 2, 5, 7, 4, 1]])
    env = Bandit(space, lambda state, action: np.mean(action == goals[state]))
    model = trained(variant, env, 2000, buffer_size=2000)
    assert np.prod(space.nvec) > 5e6 and model.predict_q(0).shape == (63,)
    assert np.array_equal(model.predict(np.arange(2), deterministic=True)[0], goals)
    np.testing.assert_allclose(model.learner.actions.take(model.predict_q(np.arange(2)), goals - space.start), 1, 0.05)
    if variant.dueling:
        advantages = model.policy.predict_value_and_advantages(np.array(0))[1]
        np.testing.assert_allclose(np.add.reduceat(advantages, np.cumsum(space.nvec) - space.nvec), 0, atol=1e-5)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("in_parts", [False, True])
def test_masks_are_the_parts_end_to_end(line, in_parts):
    env = NoiseEnv(action_space=spaces.MultiDiscrete([3, 2], start=[1, 0]))
    mask = (np.array([1, 0, 1]), np.array([0, 1])) if in_parts else [1, 0, 1, 0, 1]
    env.action_masks = lambda: mask
    model = small(DuelingDoubleDQN, env, use_masking=True, max_joint_actions=line).learn(80)
    assert np.unique(env.actions, axis=0).tolist() == [[1, 1], [3, 1]]
    assert model.predict(np.zeros(5), action_masks=mask)[0][1] == 1
    with pytest.raises(ValueError, match="no legal action"):
        model.predict(np.zeros(5), action_masks=[1, 1, 1, 0, 0])


def test_sb3s_own_buffer_serves_too():
    env = NoiseEnv(action_space=spaces.MultiBinary(9))
    assert small(env=env, replay_buffer_class=ReplayBuffer).learn(40)._n_updates == 8


def test_the_line_belongs_to_the_network():
    options = {"policy_kwargs": {"net_arch": [8]}}
    small(env=NoiseEnv(action_space=spaces.MultiBinary(9)), max_joint_actions=512, **options).save(file := io.BytesIO())
    assert DoubleDQN.load(file, **options).predict_q(np.zeros(5)).shape == (512,)
    with pytest.raises(ValueError, match="max_joint_actions=512"):
        DoubleDQN.load(file, max_joint_actions=256)


def test_the_zoo_trains_and_replays_them(tmp_path):
    options = {"algo": "dueling_ddqn", "env": "Levers-v0"}
    run = train(tmp_path, "-n", 96, "--eval-freq", 48, "--hyperparams", *EARLY, "max_joint_actions:1e3", **options)
    replay("enjoy", tmp_path, **options)
    assert DuelingDoubleDQN.load(run / "Levers-v0.zip").predict_q(np.zeros(5)).shape == (504,)
