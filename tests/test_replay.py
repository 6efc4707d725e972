"""The replay buffer against a brute-force one that keeps every transition whole."""

import copy
import pickle
import tracemalloc
from collections import Counter

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import DICT, ENGINES, VECTOR, NoiseEnv, small, weights

from sb3_double_dueling import CompactReplayBuffer, DoubleDQN
from sb3_double_dueling.replay.priorities import EPSILON, Priorities

gym.register_envs(ale_py)
GAMMA, ACTIONS = 0.9, spaces.Discrete(1000)
#: The shape of one frame, how many are stacked, and along which axis.
STACKINGS = [
    ((3,), 1, 0),
    ((1, 20, 20), 4, 0),
    ((3, 16, 16), 3, 0),
    ((20, 20, 1), 4, 2),
    ((3, 20, 20), 1, 0),
    ((1500,), 1, 0),
]
EVENTS = ["step", "step", "step", "still", "terminate", "truncate", "lost life", "jump"]


class Stacker:
    def __init__(self, stacking, pad_with_zeros, generator):
        (self.shape, self.depth, self.axis), self.pad_with_zeros, self.generator = (
            stacking,
            pad_with_zeros,
            generator,
        )
        self.restart()

    def frame(self):
        return self.generator.integers(256, size=self.shape, dtype=np.uint8)

    def restart(self, first=None):
        first = self.frame() if first is None else first
        self.frames = [first * (not self.pad_with_zeros)] * (self.depth - 1) + [first]

    def advance(self, still):
        self.frames = [*self.frames[1:], self.frames[-1] if still else self.frame()]

    def observation(self):
        return np.concatenate(self.frames, self.axis)


def play(events, stacking, pad_with_zeros, capacity, n_steps, as_dict):
    """Feed a buffer a row of events for each step. Return it and each env's list of whole transitions."""
    generator, n_envs = np.random.default_rng(0), len(events[0])
    stackers = [Stacker(stacking, pad_with_zeros, generator) for _ in range(n_envs)]
    box = spaces.Box(0, 255, stackers[0].observation().shape, np.uint8)
    space = spaces.Dict({"image": box, "first": spaces.Discrete(256)}) if as_dict else box
    buffer = CompactReplayBuffer(capacity * n_envs, space, ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=GAMMA)
    logs = [[] for _ in stackers]

    def pack(name):
        images = np.stack([log[-1][name] for log in logs])
        return {"image": images, "first": images.reshape(n_envs, -1)[:, 0]} if as_dict else images

    for step, row in enumerate(events):
        for env, (stacker, event) in enumerate(zip(stackers, row, strict=True)):
            before = stacker.observation()
            stacker.advance(event == "still")
            record = {
                "obs": before,
                "next": stacker.observation(),
                "event": event,
                "action": step * n_envs + env,
            }
            logs[env].append(record | {"reward": float(generator.normal())})
            if event not in ("step", "still"):
                stacker.restart(stacker.frames[-1] if event == "lost life" else None)
        actions, rewards = (np.array([log[-1][name] for log in logs]) for name in ("action", "reward"))
        dones = np.isin(row, ["terminate", "truncate", "lost life"])
        buffer.add(
            pack("obs"),
            pack("next"),
            actions,
            rewards,
            dones,
            [{"TimeLimit.truncated": e == "truncate"} for e in row],
        )
    return buffer, logs


def brute_force(log, first, n_steps):
    total = 0
    for length, step in enumerate(log[first : first + n_steps], 1):
        total += GAMMA ** (length - 1) * step["reward"]
        if step["event"] not in ("step", "still"):
            break
    return total, step["next"], 0 if step["event"] in ("terminate", "lost life") else GAMMA**length


event_rows = st.integers(1, 3).flatmap(
    lambda n: st.lists(st.lists(st.sampled_from(EVENTS), min_size=n, max_size=n), min_size=1, max_size=30)
)


@settings(max_examples=200)
@given(
    event_rows,
    st.sampled_from(STACKINGS),
    st.integers(1, 12),
    st.integers(1, 5),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_every_sample_is_a_transition_that_happened(events, stacking, capacity, n_steps, flags):
    pad_with_zeros, as_dict, prioritized, pickled = flags
    buffer, logs = play(events, stacking, pad_with_zeros, capacity, n_steps, as_dict)
    buffer.prioritize(0.6 if prioritized else None)
    buffer = pickle.loads(pickle.dumps(buffer)) if pickled else buffer
    n_envs = len(logs)
    stored = min(capacity, len(events)) * n_envs
    batch, _ = buffer.draw(np.full(stored, 0.5) if prioritized else (np.arange(stored) + 0.5) / stored, None, 1)
    assert sorted(batch.actions) == list(range(len(events) * n_envs))[-stored:]

    public = buffer.sample(20)
    discounts = (1 - public.dones) * (GAMMA if public.discounts is None else public.discounts)
    public = (
        public.observations,
        public.actions[:, 0],
        public.rewards[:, 0],
        public.next_observations,
        discounts[:, 0],
    )
    for observations, actions, rewards, next_observations, discounts in (batch[:5], public):
        if as_dict:
            assert np.array_equal(observations["first"][:, 0], observations["image"].reshape(len(actions), -1)[:, 0])
            observations, next_observations = observations["image"], next_observations["image"]
        for index, action in enumerate(actions.tolist()):
            step, env = divmod(action, n_envs)
            total, following, discount = brute_force(logs[env], step, n_steps)
            assert np.array_equal(observations[index], logs[env][step]["obs"])
            assert np.array_equal(next_observations[index], following)
            assert (rewards[index], discounts[index]) == pytest.approx((total, discount), abs=1e-5)


@pytest.mark.parametrize("stacking", STACKINGS)
def test_observations_read_and_write_like_an_array(stacking):
    buffer, logs = play([["step", "terminate"]] * 4, stacking, True, 6, 1, False)
    expected = np.zeros(buffer.observations.shape, np.uint8)
    expected[:4] = [[log[step]["obs"] for log in logs] for step in range(4)]
    clone = copy.deepcopy(buffer)
    for index in [
        1,
        -1,
        slice(1, 3),
        (2, 1),
        ([0, 3], [1, 0]),
        (slice(None), 0, 0),
        (..., 0),
        expected.any(axis=tuple(range(1, expected.ndim))),
    ]:
        assert np.array_equal(buffer.observations[index], expected[index])
    buffer.observations[2, 1] = 7
    assert np.array_equal(clone.observations, expected)
    expected[2, 1] = 7
    assert np.array_equal(buffer.observations, expected)


def stacked_by_gymnasium():
    def wrap(env):
        grey = gym.wrappers.ReshapeObservation(AtariWrapper(env), (84, 84))
        return gym.wrappers.FrameStackObservation(grey, 4)

    return make_vec_env("BreakoutNoFrameskip-v4", 1, seed=0, wrapper_class=wrap)


@pytest.mark.parametrize(
    "make_env",
    [lambda: VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0), 4), stacked_by_gymnasium],
)
def test_atari_takes_one_frame_a_transition_and_equals_stock_storage(make_env):
    """Breakout at random has the shortest lives, so the most extra frames."""
    models = [
        DoubleDQN("CnnPolicy", make_env(), buffer_size=600, learning_starts=10**6, seed=0, replay_buffer_class=kind)
        for kind in (None, ReplayBuffer)
    ]
    ours, stock = (model.learn(700).replay_buffer for model in models)
    assert stock.dones.sum() > 10
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        assert np.array_equal(getattr(ours, name), getattr(stock, name))
    data = pickle.dumps((ours.observations, ours.next_observations))
    tracemalloc.start()
    loaded = pickle.loads(data)
    size, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(loaded[0], stock.observations)
    assert size / 600 < 7500 and peak < 1.1 * size


@pytest.mark.parametrize("n_steps", [0, 30])
@pytest.mark.parametrize("space", [VECTOR, DICT])
def test_empty_slots_are_not_saved_and_can_be_filled_after_loading(space, n_steps):
    def fill(buffer, count):
        space.seed(count)
        for step in range(count):
            buffer.add(space.sample(), space.sample(), np.array([step]), np.array([step]), np.array([False]), [{}])

    original = CompactReplayBuffer(100_000, space, ACTIONS, "cpu")
    fill(original, n_steps)
    data = pickle.dumps(original)
    assert len(data) < 20_000
    loaded = pickle.loads(data)
    for buffer in (original, loaded):
        fill(buffer, 50)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "continues"):
        np.testing.assert_equal(getattr(loaded, name), getattr(original, name))


def test_frames_are_allocated_on_first_use_and_freed_when_overwritten():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    tracemalloc.start()
    assert CompactReplayBuffer(10**6, space, ACTIONS).size() == 0
    assert tracemalloc.get_traced_memory()[1] < 50e6
    buffer = play([["step"]] * 500, ((1, 84, 84), 4, 0), True, 20, 1, False)[0]
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert buffer.full and size < 60 * 7056


@pytest.mark.parametrize("space", [VECTOR, DICT])
def test_vec_normalize_gives_what_sb3s_buffer_gives(space):
    keys = {"norm_obs_keys": ["vector"]} if space is DICT else {}
    models = []
    for algorithm in (DoubleDQN, DQN):
        env = VecNormalize(make_vec_env(lambda: NoiseEnv(space), 1), clip_reward=1, **keys)
        model = small(algorithm, env, learning_starts=10**6, n_steps=1 if space is DICT else 3).learn(100)
        models.append(model.replay_buffer._get_samples(np.arange(100), env))
    for name in ("observations", "next_observations", "rewards", "dones"):
        ours, stock = (getattr(samples, name) for samples in models)
        for key in ours if isinstance(ours, dict) else [...]:
            np.testing.assert_allclose(ours[key], stock[key], atol=1e-5)


def test_it_is_an_n_step_buffer_that_can_be_extended():
    buffer = small(n_steps=3, gamma=0.5).replay_buffer
    assert isinstance(buffer, NStepReplayBuffer) and (buffer.n_steps, buffer.gamma) == (3, 0.5)
    states = np.arange(15, dtype=np.float32).reshape(3, 5)
    buffer.extend(states[:2], states[1:], np.array([1, 2]), np.ones(2), np.zeros(2), [[{}], [{}]])
    assert buffer.size() == 2
    assert buffer.draw(np.array([0.0, 0.9]), None, 1)[0].rewards.tolist() == [1.5, 1]


@settings(max_examples=20)
@given(
    st.lists(st.floats(0.1, 20), min_size=2, max_size=40),
    st.floats(0, 1),
    st.floats(0, 1),
    st.integers(0, 30),
)
def test_frequencies_and_weights_follow_the_priorities(errors, alpha, beta, n_empty):
    priorities, generator = Priorities(len(errors) + n_empty, alpha), np.random.default_rng(0)
    priorities.add(0, len(errors))
    priorities.update(np.arange(len(errors)), -np.float32(errors))
    chances = (np.array(errors) + EPSILON) ** alpha
    chances /= chances.sum()
    counts = Counter()
    for _ in range(1500):
        positions, importance = priorities.draw(generator.random(7), beta)
        counts.update(positions.tolist())
    expected = (len(errors) * chances[positions]) ** -beta
    np.testing.assert_allclose(importance, expected / expected.max(), rtol=1e-4)
    assert stats.chisquare([counts[position] for position in range(len(errors))], 10_500 * chances).pvalue > 1e-3


def test_new_transitions_get_the_highest_priority_and_empty_slots_none():
    priorities = Priorities(5, alpha=0.5)
    priorities.add(0, 2)
    priorities.update(np.array([0, 1]), np.float32([9, np.nan]))
    priorities.add(2, 1)
    assert priorities.values[:5] == pytest.approx([3, 1, 3, 0, 0])
    assert priorities.draw(np.array([0, np.nextafter(1, 0)]), 1)[0].tolist() == [0, 2]


@pytest.mark.parametrize("loss", ["huber", "mse"])
@pytest.mark.parametrize("engine", ENGINES)
def test_importance_weights_apply_under_every_loss(engine, loss):
    model = small(engine=engine, prioritized_replay=True, loss=loss, n_steps=2, max_grad_norm=None).learn(100)
    model.num_timesteps = 50
    before = copy.deepcopy(model.policy)
    uniforms = copy.deepcopy(model._streams["replay"]).random(16)
    batch, positions = model.replay_buffer.draw(uniforms, None, beta=0.7)  # half way from 0.4 to 1
    batch = batch.convert(th.as_tensor)
    assert batch.weights.min() < 0.9
    with th.no_grad():
        best = before.q_net(batch.next_observations).argmax(1)
        targets = batch.rewards + batch.discounts * before.q_net_target(batch.next_observations)[range(16), best]
    q = before.q_net(batch.observations)[range(16), batch.actions]
    losses = getattr(th.nn.functional, f"{loss}_loss")(q, targets, reduction="none")
    before.zero_grad()
    (batch.weights * losses).mean().backward()

    model.train(1, 16)
    for ours, expected in zip(model.q_net.parameters(), before.q_net.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad, atol=1e-6, rtol=1e-4)
    errors = (q - targets).abs().detach().numpy()
    np.testing.assert_allclose(model.replay_buffer.priorities.values[positions], (errors + EPSILON) ** 0.6, rtol=1e-3)


def test_the_parts_compose_and_the_engines_still_agree():
    def train(engine):
        env = VecNormalize(make_vec_env(lambda: NoiseEnv(DICT), 3), norm_obs_keys=["vector"])
        return small(env=env, engine=engine, prioritized_replay=True, n_steps=3, buffer_size=90).learn(240)

    np.testing.assert_allclose(weights(train("dense")), weights(train("torch")), atol=1e-4)


def test_the_users_buffer_class_wins(tmp_path):
    model = small(replay_buffer_class=ReplayBuffer).learn(40)
    model.save(tmp_path / "model")
    assert type(model.replay_buffer) is type(DoubleDQN.load(tmp_path / "model").replay_buffer) is ReplayBuffer
    with pytest.raises(ValueError, match=r"prioritized_replay.*ReplayBuffer"):
        small(replay_buffer_class=ReplayBuffer, prioritized_replay=True)


@pytest.mark.parametrize("one_array", [False, True])
def test_a_stock_buffer_is_converted_on_loading(tmp_path, one_array):
    options = {
        "optimize_memory_usage": one_array,
        "replay_buffer_kwargs": {"handle_timeout_termination": not one_array},
    }
    stock = small(DQN, buffer_size=30, **options).learn(44)
    stock.save_replay_buffer(tmp_path / "replay")
    model = small(n_steps=3, prioritized_replay=True)
    model.load_replay_buffer(tmp_path / "replay")
    ours, oldest_first = model.replay_buffer, np.arange(14 + one_array, 44) % 30
    assert (ours.n_steps, ours.size()) == (3, len(oldest_first))
    for name in ("observations", "actions", "rewards", "dones", "timeouts"):
        assert np.array_equal(getattr(ours, name)[: ours.size()], getattr(stock.replay_buffer, name)[oldest_first])
    assert model.learn(20)._n_updates > 0


@pytest.mark.parametrize("space", [VECTOR, DICT])
def test_batches_drawn_together_are_those_drawn_one_by_one(space):
    together, singly = (small(env=NoiseEnv(space), n_steps=2).learn(60) for _ in range(2))
    together.train(70, 64)
    for _ in range(70):
        singly.train(1, 64)
    assert np.array_equal(weights(together), weights(singly))
