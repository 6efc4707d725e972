"""Logged data: ``add_transitions`` and ``learn_offline``."""

import copy
import io

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from test_masks import GAMMA, MASKS, Ring, learned_q, true_q
from toys import DICT, ENGINES, VARIANTS, VECTOR, CountingEnv, Each, NoiseEnv, small, weights

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN, ResumeCheckpointCallback, TargetQCallback, load_checkpoint

NAMES = ["observations", "actions", "rewards", "next_observations", "terminations", "truncations"]


def logged(env, count=40):
    """Random play, as lists. The masks are those of a ``Ring``."""
    rows, (observation, _), is_ring = [], env.reset(seed=0), isinstance(env, Ring)
    env.action_space.seed(0)
    for _ in range(count):
        mask = MASKS[env.state] if is_ring else None
        action = env.action_space.sample(mask)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append(dict(zip(NAMES, (observation, action, reward, following, terminated, truncated), strict=True)))
        rows[-1] |= {"action_masks": mask, "next_action_masks": MASKS[env.state]} if is_ring else {}
        observation = env.reset()[0] if terminated or truncated else following
    return {name: [row[name] for row in rows] for name in rows[0]}


def everything(model):
    count = model.replay_buffer.size() * model.n_envs
    return model.replay_buffer.draw((np.arange(count) + 0.5) / count, None, 1)[0]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([*"....", "terminated", "truncated", "gap"]), min_size=1, max_size=30), st.data())
def test_windows_stop_where_episodes_do(ends, data):
    count, before = len(ends), data.draw(st.integers(0, 30))
    ends, states = np.array(ends), np.arange(count)
    columns = [states, states % 2, 2.0**-states, states + np.where(ends == "gap", 0.5, 1)]
    table = dict(zip(NAMES, [*columns, ends == "terminated", ends == "truncated"], strict=True))
    model = small(env=CountingEnv(), n_steps=3, gamma=0.5, buffer_size=count, learning_starts=99, train_freq=1)
    with pytest.warns(UserWarning, match="make room") if before else np.errstate():
        batch = everything(model.learn(before).add_transitions(table))
    assert sorted(batch.observations[:, 0]) == states.tolist()
    for row, first in enumerate(batch.observations[:, 0].astype(int)):
        last = next(step for step in range(first, count) if ends[step] != "." or step in (first + 2, count - 1))
        assert batch.rewards[row] == pytest.approx(sum(2.0**-first * 0.25**k for k in range(last - first + 1)))
        assert batch.discounts[row] == (0 if ends[last] == "terminated" else 0.5 ** (last - first + 1))
        assert (batch.next_observations[row, 0], batch.actions[row]) == (table["next_observations"][last], first % 2)


@pytest.mark.parametrize("space", [DICT, spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Discrete(3, start=4)])
def test_an_npz_fills_the_replay_as_playing_would(space, tmp_path):
    actions = spaces.MultiDiscrete([2, 3], start=[1, -1])
    data, arrays = logged(NoiseEnv(space, actions)), {}
    for name, rows in data.items():
        is_dict = isinstance(rows[0], dict)
        arrays |= {f"{name}/{key}": [row[key] for row in rows] for key in rows[0]} if is_dict else {name: rows}
    np.savez(tmp_path / "log.npz", **arrays)
    played = small(env=NoiseEnv(space, actions), n_steps=2, learning_starts=99)
    script = iter(np.array(data["actions"])[:, None])
    played._sample_action = lambda *_: (action := next(script), action - actions.start)
    for source in (data, tmp_path / "log.npz"):
        model = small(env=NoiseEnv(space, actions), n_steps=2).add_transitions(source)
        np.testing.assert_equal(everything(model), everything(played if played.num_timesteps else played.learn(40)))


def test_several_envs_and_sb3s_buffer_hold_every_row():
    data = logged(NoiseEnv(), 41)
    for options in ({"prioritized_replay": True}, {"replay_buffer_class": ReplayBuffer}):
        model = small(env=DummyVecEnv([NoiseEnv] * 3), **options).add_transitions(pd.DataFrame(data))
        assert set(model.replay_buffer.rewards[:14].flat) == set(np.float32(data["rewards"]))
        assert model.learn_offline(3)._n_updates == 3


def test_vec_normalize_learns_the_scale_of_the_data():
    env = VecNormalize(DummyVecEnv([CountingEnv]))
    small(env=env).add_transitions(logged(CountingEnv(), 101))
    assert env.obs_rms.mean == pytest.approx(50, 1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_keeps_its_episodes_and_masks(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    env, episodes = gym.make(taxi), []
    for seed in range(3):  # recordings that just stop
        states, actions = [env.reset(seed=seed)[0]], []
        for _ in range(4):
            actions.append(env.unwrapped.action_mask(states[-1]).argmax())
            states.append(env.step(actions[-1])[0])
        infos = {"action_mask": np.array([env.unwrapped.action_mask(state) for state in states])}
        ends = {"terminations": [False] * 4, "truncations": [False] * 4}
        episodes.append(EpisodeBuffer(observations=states, actions=actions, rewards=[-1] * 4, infos=infos, **ends))
    dataset = minari.create_dataset_from_buffers("taxi-v0", episodes, env)
    batch = everything(small(env=gym.make(taxi), use_masking=True, n_steps=9, gamma=0.5).add_transitions(dataset))
    assert batch.discounts.tolist() == [0.0625, 0.125, 0.25, 0.5] * 3
    assert batch.next_observations[::4, 0].tolist() == [episode.observations[-1] for episode in dataset]
    assert np.array_equal(batch.next_action_mask, [env.unwrapped.action_mask(s) for s in batch.next_observations[:, 0]])
    with pytest.raises(ValueError, match="In step 0 of episode 0, `observations`"):
        small(env=NoiseEnv(spaces.Discrete(2), spaces.Discrete(6))).add_transitions(dataset)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rewards", np.nan, "`rewards` holds nan"),
        ("rewards", 1e300, "which is no float32"),
        ("rewards", "high", "does not hold numbers"),
        ("actions", 8, "outside Discrete"),
        ("actions", 5.5, "holds 5.5"),
        ("observations", [1, 2], r"shape \(3,\)"),
        ("next_observations", [0, np.inf, 0], "holds inf"),
        ("terminations", 2, "which is no bool"),
        ("truncations", None, "does not hold numbers"),
        ("action_masks", [0, 0, 0], "its mask forbids"),
        ("next_action_masks", [0, 0, 0], "no legal action"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(name, value, message):
    model, data = small(env=Ring(), use_masking=True), logged(Ring())
    data[name][17] = value
    with pytest.raises(ValueError, match=f"In row 17, .*{message}"):
        model.add_transitions(data)
    assert model.replay_buffer.size() == 0


def test_bad_data_and_arguments_are_refused(tmp_path):
    model, data = small(), logged(NoiseEnv())
    (tmp_path / "cut.npz").write_bytes(b"PK")
    for bad, message in [
        ({name: data[name] for name in NAMES[:5]}, "lacks truncations"),
        (data | {"actions": [0]}, "`actions` has 1 rows"),
        (data | {"actions": 0}, "`actions` must have a row"),
        ({name: [] for name in NAMES}, "no rows"),
        (logged(NoiseEnv(), 501), "buffer_size=501"),
        (tmp_path / "cut.npz", "not a whole .npz"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.add_transitions(bad)
    with pytest.raises(ValueError, match="lacks action_masks"):
        small(use_masking=True).add_transitions(data)
    with pytest.raises(ValueError, match="is empty"):
        model.learn_offline(1)
    with pytest.raises(ValueError, match="conservative_weight"):
        model.add_transitions(data).learn_offline(1, conservative_weight=-1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_update_is_that_of_the_textbook(variant, engine):
    options = {"learning_rate": 0.1, "policy_kwargs": {"optimizer_kwargs": {"eps": 1}}, "max_grad_norm": None}
    data = logged(Ring(), 1)
    model = small(variant, Ring(), use_masking=True, engine=engine, loss="mse", **options).add_transitions(data)
    network = copy.deepcopy(model.q_net)
    q, next_q = (network(th.tensor(data[name][0])[None])[0] for name in ("observations", "next_observations"))
    target = data["rewards"][0] + 0.99 * next_q.detach()[data["next_action_masks"][0] == 1].max()
    taken = q[data["actions"][0] - 5]
    loss = (taken - target) ** 2 + 3 * (q[data["action_masks"][0] == 1].logsumexp(0) - taken)
    loss.backward()
    model.learn_offline(1, conservative_weight=3)
    assert model.update_statistics[0, 3] == pytest.approx(loss.item(), 1e-5)
    for old, new in zip(network.parameters(), model.q_net.parameters(), strict=True):
        th.testing.assert_close(new, old - 0.1 * old.grad / (abs(old.grad) + 1))  # the first step of Adam


@pytest.mark.parametrize(("source", "options"), [("method", {"prioritized_replay": True}), ("observation", {})])
def test_without_the_penalty_it_finds_the_true_q(source, options):
    options = options | {"gamma": GAMMA, "learning_rate": LinearSchedule(0.01, 0, 1), "batch_size": 32}
    model = small(DuelingDoubleDQN, Ring(source), use_masking=True, **options).add_transitions(logged(Ring(source)))
    np.testing.assert_allclose(learned_q(model.learn_offline(600, None, 0), source), true_q(), atol=0.03)


@pytest.mark.parametrize("line", [256, 1])
def test_the_penalty_keeps_to_the_actions_in_the_data(line):
    env = NoiseEnv(VECTOR, spaces.MultiDiscrete([3, 2]))
    data = logged(env) | {"actions": [[2, 0]] * 40, "rewards": [-1] * 40, "terminations": [True] * 40}
    for weight, keeps in ((0, False), (1, True)):
        model = small(env=env, max_joint_actions=line, learning_rate=0.01).add_transitions(data)
        chosen = model.learn_offline(100, None, weight).predict(np.array(data["observations"]), deterministic=True)[0]
        assert (chosen == [2, 0]).all() == keeps


def test_callbacks_logs_and_checkpoints_count_updates(tmp_path):
    model = small(learning_rate=lambda left: left / 100).add_transitions(logged(NoiseEnv()))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    evaluation = EvalCallback(Monitor(NoiseEnv()), eval_freq=20, log_path=str(tmp_path), verbose=0)
    callbacks = [evaluation, TargetQCallback(), ResumeCheckpointCallback(25, tmp_path / "run")]
    model.learn_offline(100, [*callbacks, Each(lambda model: model.num_timesteps < 50)], 1, 10, progress_bar=True)
    log = pd.read_csv(tmp_path / "progress.csv").dropna(subset="train/learning_rate")
    np.testing.assert_allclose(log["train/learning_rate"], (101 - log["time/total_timesteps"]) / 1e4)
    assert evaluation.evaluations_timesteps == [20, 40] and len(log) == 5 and not model.env.envs[0].unwrapped.actions
    resumed = load_checkpoint(tmp_path / "run", NoiseEnv())
    for each in (model, resumed):
        each.learn_offline(50, reset_num_timesteps=False)
    assert resumed.num_timesteps == 100 and np.array_equal(weights(resumed), weights(model))


def test_learn_goes_on_without_a_warm_up_and_without_the_penalty():
    data = logged(NoiseEnv()) | {"actions": [1] * 40}
    options = {"learning_starts": 30, "learning_rate": 0.01, "exploration_final_eps": 0}
    model = small(**options).add_transitions(data).learn_offline(100, conservative_weight=10)
    model.save(file := io.BytesIO())
    loaded = DoubleDQN.load(file, NoiseEnv())
    for each, n_updates in ((model, 102), (loaded, 100)):  # which must refill its replay first
        assert each.learn(8)._n_updates == n_updates and each.env.envs[0].unwrapped.actions == [1] * 8
    assert model._conservative_weight == 0
