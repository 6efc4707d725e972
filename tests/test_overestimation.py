import math

import ale_py
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_double_dueling import DuelingDoubleDQN
from sb3_double_dueling.callbacks.overestimation import OverestimationCallback, measure_overestimation
from sb3_double_dueling.envs.episodes import STEP_CAP, global_random_state_kept, play_episodes, q_function_of


class Corridor(gym.Env):
    """Pays `reward` a step whatever the action. Lengths are drawn from `lengths`; math.inf never ends."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(math.inf,), reward=1.0, own_limit=math.inf):
        self.lengths, self.reward, self.own_limit = lengths, reward, own_limit
        self.total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.choice(self.lengths)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        return np.ones(1, np.float32), self.reward, self.t >= self.length, self.t >= self.own_limit, {}


def vec(env):
    return DummyVecEnv([lambda: env])


def dqn_that_predicts(q, gamma, env=None, **kwargs):
    """A stock DQN that never changes, with Q = (q - 1, q) in every state."""
    model = DQN(
        "MlpPolicy", env or Corridor(), gamma=gamma, buffer_size=100, gradient_steps=0,
        policy_kwargs={"net_arch": []}, **kwargs,
    )  # fmt: skip
    with th.no_grad():
        model.q_net.q_net[0].weight.zero_()
        model.q_net.q_net[0].bias.copy_(th.tensor([q - 1.0, q]))
    return model


@settings(derandomize=True, max_examples=20, deadline=None)
@given(length=st.integers(1, 30), gamma=st.sampled_from([0.0, 0.5, 0.9, 1.0]))
def test_the_return_is_the_known_one(length, gamma):
    true_values = [sum(gamma**k for k in range(length - t)) for t in range(length)]
    result = measure_overestimation(dqn_that_predicts(7, gamma), [vec(Corridor([length]))], 2)
    assert result.true_return == pytest.approx(np.mean(true_values))
    assert result.overestimation == pytest.approx(7 - np.mean(true_values))
    assert (result.predicted_q, result.n_states, result.n_left_out) == (7, 2 * length, 0)


@pytest.mark.parametrize("q", [10.0, 1000.0])
def test_rolls_on_past_a_time_limit_and_never_fills_in_q(q):
    env = vec(TimeLimit(Corridor(), 5))
    result = measure_overestimation(dqn_that_predicts(q, 0.9), [env], 3)
    assert 9.9 < result.true_return < 10  # 1 / (1 - gamma), less at most 1%
    assert (result.n_states, result.n_left_out) == (15, 0)
    env.reset()
    assert [env.step(np.zeros(1))[2][0] for _ in range(5)] == [False] * 4 + [True]


@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.parametrize("env", [TimeLimit(Corridor(), 5), Corridor(own_limit=5)])
def test_the_return_ends_at_a_time_limit_that_the_replay_counts_as_a_termination(gamma, env):
    model = dqn_that_predicts(10, gamma, replay_buffer_kwargs={"handle_timeout_termination": False})
    result = measure_overestimation(model, [vec(env)], 3)
    assert result.true_return == pytest.approx(np.mean([sum(gamma**k for k in range(5 - t)) for t in range(5)]))
    assert (result.n_states, result.n_left_out) == (15, 0)


def test_states_near_a_cut_that_cannot_be_lifted_are_left_out_and_counted():
    # 0.9 ** 44 is the first power below 1%, so 57 of 100 states have 44 rewards ahead.
    result = measure_overestimation(dqn_that_predicts(10, 0.9), [vec(Corridor(own_limit=100))], 2)
    assert (result.n_states, result.n_left_out) == (2 * 57, 2 * 43)
    assert 9.9 < result.true_return < 10


@pytest.mark.parametrize(
    ("gamma", "env"),
    [
        (0.9, Corridor(own_limit=20)),
        (1.0, TimeLimit(Corridor(), 20)),
        # The episodes that end in time are the poor ones: keeping only them would invent a bias.
        (0.9, Corridor([3, math.inf], own_limit=20)),
    ],
)
def test_no_number_is_given_when_no_state_is_usable(gamma, env):
    result = measure_overestimation(dqn_that_predicts(10, gamma), [vec(env)], 10)
    assert math.isnan(result.overestimation)
    assert (result.n_states, result.n_left_out) == (0, env.unwrapped.total_steps)


@settings(max_examples=20)
@given(error=st.sampled_from([-3, 0, 5]), limit=st.integers(2, 40), gamma=st.sampled_from([0.5, 0.9, 0.99]))
def test_an_env_that_truncates_itself_shows_the_stated_share_of_a_known_error(error, limit, gamma):
    model = dqn_that_predicts(1 / (1 - gamma) + error, gamma)
    result = measure_overestimation(model, [vec(Corridor(own_limit=limit))], 2)
    assert result.seen_share == pytest.approx(np.mean([1 - gamma**k for k in range(1, limit)]))
    assert result.seen_overestimation == pytest.approx(error * result.seen_share, abs=1e-4)


def test_a_true_q_shows_no_error_where_some_episodes_end_and_others_are_cut():
    class Risky(Corridor):
        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            terminated = self.np_random.random() < 0.2
            return observation, reward, terminated, truncated and not terminated, info

    for error in (0, 2):
        model = dqn_that_predicts(1 / (1 - 0.99 * 0.8) + error, 0.99)
        result = measure_overestimation(model, [vec(Risky(own_limit=6)) for _ in range(20)], 1500)
        assert result.n_states == 0 and 0.3 < result.seen_share < 0.7
        assert result.seen_overestimation == pytest.approx(error * result.seen_share, abs=0.15)


def test_the_callback_says_how_to_measure_the_rest_and_that_works():
    model = dqn_that_predicts(12, 0.9)
    with pytest.warns(UserWarning, match="switch off eval_env's own time limit"):
        model.learn(4, callback=OverestimationCallback(Corridor(own_limit=20)))
    model.learn(4, callback=(callback := OverestimationCallback(TimeLimit(Corridor(), 20))))
    assert callback.history[0].overestimation == pytest.approx(2, abs=0.1)


def test_an_env_that_never_ends():
    with pytest.warns(UserWarning, match="had not ended after 74 steps"):
        result = measure_overestimation(dqn_that_predicts(10, 0.9), [vec(Corridor())], 1, max_steps=30)
    assert (result.n_states, result.n_left_out) == (30, 0)
    assert 9.9 < result.true_return < 10


def test_rewards_are_normalized_and_clipped_as_in_training():
    training_env = VecNormalize(vec(Corridor([1], reward=6)), clip_reward=2.5)
    eval_env = VecNormalize(vec(Corridor([1], reward=6)), norm_reward=False)
    model = dqn_that_predicts(0, 0.9, training_env)
    for variance, expected in [(9.0, 2.0), (1.0, 2.5)]:
        training_env.ret_rms.var = variance
        assert measure_overestimation(model, [eval_env], 3).true_return == pytest.approx(expected)
        assert training_env.ret_rms.var == variance
    assert (eval_env.norm_reward, eval_env.training, eval_env.ret_rms.var) == (False, True, 1)


def test_atari_returns_are_clipped_and_end_with_each_life():
    def make():
        return make_atari_env("SpaceInvadersNoFrameskip-v4", wrapper_kwargs={"noop_max": 0, "screen_size": 1})

    gym.register_envs(ale_py)
    env = make()
    env.reset()
    returns, life = [], []
    while True:
        _, (reward,), (done,), (info,) = env.step(np.array([1]))
        life.append(reward)
        if done:
            returns += [sum(life[t:]) for t in range(len(life))]
            life = []
        if "episode" in info:
            break
    model = dqn_that_predicts(0, 1.0)
    model.predict_q = lambda observations: np.eye(6)[[1] * len(observations)]
    result = measure_overestimation(model, [make()], 1)
    assert result.n_states == len(returns)
    assert result.true_return == pytest.approx(np.mean(returns))
    assert result.true_return < 10 < info["episode"]["r"]


@pytest.mark.parametrize("sizes", [[1], [1] * 8, [8], [3, 2]])
def test_batching_does_not_favour_short_episodes(sizes):
    q_function = q_function_of(dqn_that_predicts(0, 0.9))
    envs = [DummyVecEnv([lambda: Corridor([1, 21])] * size) for size in sizes]
    batches = [play_episodes(q_function, envs, 10, seed=seed) for seed in range(30)]
    assert {len(batch) for batch in batches} == {10}
    # The first ten episodes to finish in eight envs would average about 4.
    assert np.mean([len(episode.rewards) for batch in batches for episode in batch]) == pytest.approx(11, abs=1.5)
    if max(sizes) == 1:
        played = sum(len(episode.rewards) for batch in batches for episode in batch)
        assert sum(env.envs[0].total_steps for env in envs) == played


def test_epsilon_and_an_action_space_that_starts_at_five():
    class PaysTheAction(Corridor):
        action_space = spaces.Discrete(2, start=5)

        def step(self, action):
            self.reward = action
            return super().step(action)

    (episode,) = play_episodes(lambda _: np.eye(2)[:1], [vec(PaysTheAction([2000]))], 1, seed=0, epsilon=0.4)
    assert set(episode.rewards) == {5, 6}
    assert np.mean(episode.rewards) == pytest.approx(5.2, abs=0.03)


def test_episodes_are_capped_by_default():
    with pytest.warns(UserWarning, match="had not ended after 108,000 steps"):
        (episode,) = play_episodes(lambda _: np.zeros((1, 2)), [vec(Corridor())], 1, seed=0)
    assert (len(episode.rewards), episode.cut, episode.truncated) == (STEP_CAP, True, False)


@pytest.mark.parametrize("in_use", [True, False])
def test_the_streams_of_simulated_gpus_are_kept_only_if_cuda_is_in_use(monkeypatch, in_use):
    streams = ["first", "second"]
    monkeypatch.setattr(th.cuda, "is_initialized", lambda: in_use)
    monkeypatch.setattr(th.cuda, "get_rng_state_all", streams.copy if in_use else pytest.fail)
    monkeypatch.setattr(th.cuda, "set_rng_state_all", lambda states: streams.__setitem__(slice(2), states))
    with global_random_state_kept():
        streams[:] = ["seeded"] * 2
    assert streams == (["first", "second"] if in_use else ["seeded"] * 2)


class GlobalNoise(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.rand() + th.rand(1).item(), *rest


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, DuelingDoubleDQN])
def test_measuring_does_not_change_what_is_learned(algorithm):
    def weights(measure):
        def make():
            return VecNormalize(make_vec_env("CartPole-v1", 2, wrapper_class=GlobalNoise))

        callback = OverestimationCallback(make(), eval_freq=50, n_eval_episodes=2) if measure else None
        model = algorithm("MlpPolicy", make(), seed=1, buffer_size=500, learning_starts=20, batch_size=4)
        return model.learn(160, callback=callback).policy.parameters_to_vector()

    assert np.array_equal(weights(measure=True), weights(measure=False))


def test_a_converged_dqn_shows_no_bias():
    def make():
        return TimeLimit(Corridor(), 10)

    model = DQN(
        "MlpPolicy", make(), gamma=0.8, seed=0, learning_rate=0.05, train_freq=1, target_update_interval=10,
        buffer_size=1000, policy_kwargs={"net_arch": []},
    )  # fmt: skip
    callback = OverestimationCallback(make(), eval_freq=100, n_eval_episodes=1)
    model.learn(600, callback=callback)
    assert callback.history[0].overestimation < -3
    assert callback.history[-1].predicted_q == pytest.approx(5, abs=0.1)
    assert callback.history[-1].overestimation == pytest.approx(0, abs=0.1)


def test_csv_and_logger_and_a_continued_run(tmp_path):
    def callback():
        return OverestimationCallback(Corridor([2]), eval_freq=40, n_eval_episodes=1, csv_path=tmp_path / "o.csv")

    model = dqn_that_predicts(3, 0.5)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(100, callback=callback())
    assert list(pd.read_csv(tmp_path / "o.csv").timesteps) == [40, 80, 100]
    assert list(pd.read_csv(tmp_path / "progress.csv")["overestimation/overestimation"]) == [1.75] * 3

    model.num_timesteps = 60  # as after loading a checkpoint
    continued = callback()
    model.learn(60, callback=continued, reset_num_timesteps=False)
    assert continued.history == [(step, 3, 1.25, 1.75, 2, 0, 1.75, 1) for step in (40, 80, 120)]
    assert pd.read_csv(tmp_path / "o.csv").to_numpy().tolist() == [list(row) for row in continued.history]


def test_mistakes_are_refused_before_training():
    env, more_actions, wider = Corridor(), Corridor(), Corridor()
    more_actions.action_space, wider.observation_space = spaces.Discrete(3), spaces.Box(0, 1, (4,))
    cases = [
        (dqn_that_predicts(0, 0.9), None, "eval_env must be an env"),
        (dqn_that_predicts(0, 0.9, env), env, "is the training env"),
        (dqn_that_predicts(0, 0.9, ClipRewardEnv(Corridor())), env, "ClipRewardEnv"),
        (dqn_that_predicts(0, 0.9, VecNormalize(vec(Corridor()))), env, "VecNormalize"),
        (dqn_that_predicts(0, 0.9), more_actions, "eval_env has the actions"),
        (dqn_that_predicts(0, 0.9), wider, "eval_env's observations"),
        (PPO("MlpPolicy", Corridor()), env, "no Q-network"),
    ]
    for model, eval_env, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            model.learn(10, callback=OverestimationCallback(eval_env))
        assert model.num_timesteps == 0
    with pytest.raises(ValueError, match="eval_freq"):
        OverestimationCallback(env, eval_freq=0)
    with pytest.raises(ValueError, match="seed"):
        OverestimationCallback(env, seed=None)


def test_an_atari_eval_env_may_keep_its_channels_last():
    training, evaluation = (make_atari_env("PongNoFrameskip-v4") for _ in range(2))
    callback = OverestimationCallback(evaluation)
    callback.init_callback(DuelingDoubleDQN("CnnPolicy", training, buffer_size=100))
    assert callback.model.observation_space.shape != evaluation.observation_space.shape
