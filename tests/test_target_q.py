import os
import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from toys import CountingEnv, Each, NoiseEnv, small, weights

from sb3_double_dueling import DoubleDQN, OverestimationCallback, TargetQCallback
from sb3_double_dueling.callbacks import csv_log, target_q


def test_a_window_of_one_keeps_every_update_and_wider_ones_average_them():
    seen = []

    class Watched(DoubleDQN):
        def compute_target(self, *args):
            seen.append(super().compute_target(*args))
            return seen[-1]

    each, sevens = TargetQCallback(1), TargetQCallback(7)
    env = VecNormalize(make_vec_env(lambda: CountingEnv(9), 2))
    small(Watched, env, gradient_steps=3).learn(80, [each, sevens])
    np.testing.assert_allclose(each.mean_target_q, [targets.mean() for targets in seen], rtol=1e-5)
    assert each.timesteps.tolist() == each.cumulative_reward.tolist() == np.repeat(range(16, 81, 8), 3).tolist()
    assert sevens.history()["updates"].tolist() == [7, 14, 21, 27]
    for name in ("mean_target_q", "mean_q", "td_error", "loss"):
        expected = [part.mean() for part in np.split(getattr(each, name), [7, 14, 21])]
        np.testing.assert_allclose(getattr(sevens, name), expected, rtol=1e-5)


def test_it_has_values_before_any_episode_is_logged():
    callback = TargetQCallback()
    DoubleDQN("MlpPolicy", gym.make("MountainCar-v0"), seed=0).learn(700, callback)
    assert callback.timesteps.tolist() == [500, 700]
    assert callback.mean_target_q == pytest.approx([-1, -1], abs=0.3)


def test_it_writes_as_training_goes_logs_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(target_q, "_SECONDS_BETWEEN_WRITES", 0)
    path, lengths, model = tmp_path / "new folder" / "q.csv", [], small()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    callback = TargetQCallback(2, path)
    model.learn(100, [callback, Each(lambda _: lengths.append(len(path.read_text().split())))], log_interval=1)
    assert 1 == lengths[0] < lengths[50] < lengths[-1]
    logged = pd.read_csv(tmp_path / "progress.csv")["target_q/mean_target_q"].dropna()
    assert len(logged) > 3 and np.isclose(logged.to_numpy()[:, None], callback.mean_target_q).any(1).all()
    assert np.array_equal(weights(model), weights(small().learn(100)))


def test_a_continued_run_drops_what_came_after_its_checkpoint(tmp_path):
    path, model = tmp_path / "q.csv", small()
    model.learn(40, TargetQCallback(1, path)).save(tmp_path / "model")
    model.learn(40, TargetQCallback(1, path), reset_num_timesteps=False)
    path.write_bytes(path.read_bytes() + b"8")
    callback = TargetQCallback(1, path)
    DoubleDQN.load(tmp_path / "model", model.env, learning_starts=0).learn(20, callback, reset_num_timesteps=False)
    assert callback.timesteps.tolist() == list(range(12, 61, 4))


def target_q_callback(path):
    return TargetQCallback(1, path)


def overestimation_callback(path):
    return OverestimationCallback(NoiseEnv(length=999), eval_freq=10, n_eval_episodes=1, csv_path=path)


def table(callback):
    return pd.DataFrame(callback.history() if isinstance(callback, TargetQCallback) else callback.history)


each_callback = pytest.mark.parametrize("make", [target_q_callback, overestimation_callback])


@each_callback
def test_two_runs_on_one_path_keep_their_own_rows(tmp_path, make, monkeypatch):
    monkeypatch.setattr(csv_log, "_CHUNK_BYTES", 100)
    path = tmp_path / "log.csv"
    models, callbacks = [small(seed=seed) for seed in (1, 2)], [make(path), make(path)]
    for reset in (True, False):
        for model, callback in zip(models, callbacks, strict=True):
            model.learn(40, callback, reset_num_timesteps=reset)
    for seed, callback in zip((1, 2), callbacks, strict=True):
        alone = make(own := tmp_path / f"{seed}.csv")
        small(seed=seed).learn(40, alone).learn(40, alone, reset_num_timesteps=False)
        for copy in (callback, pickle.loads(pickle.dumps(callback))):
            pd.testing.assert_frame_equal(table(copy), pd.read_csv(own), check_dtype=False)
    with pytest.raises(FileExistsError, match="another run's rows"):
        models[0].learn(40, make(path), reset_num_timesteps=False)
    assert path.read_bytes() == own.read_bytes()


def test_a_run_with_the_same_first_row_is_still_another(tmp_path):
    path, model = tmp_path / "q.csv", small().learn(40, TargetQCallback(1, tmp_path / "q.csv"))
    small(learning_rate=0.1).learn(40, TargetQCallback(1, path))
    with pytest.raises(FileExistsError, match="another run's rows"):
        model.learn(40, TargetQCallback(1, path), reset_num_timesteps=False)


def test_two_runs_at_once_do_not_mix_their_rows(tmp_path):
    path, outer = tmp_path / "q.csv", TargetQCallback(1, tmp_path / "q.csv")

    def start_another(model):
        if model.num_timesteps == 30:
            small(seed=1).learn(100, TargetQCallback(1, path))

    small().learn(40, [outer, Each(start_another)])
    assert pd.read_csv(path).timesteps.tolist() == outer.timesteps.tolist() == list(range(12, 41, 4))


@each_callback
def test_a_file_of_another_kind_or_a_read_only_one_is_refused(tmp_path, make):
    path = tmp_path / "mine.csv"
    path.write_text("my,data\n")
    with pytest.raises(FileExistsError, match="not written by this callback"):
        small().learn(20, make(path))
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        small().learn(20, make(path))
    assert path.read_text() == "my,data\n"


@pytest.mark.posix
@each_callback
def test_a_pipe_is_refused(tmp_path, make):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        small().learn(20, make(tmp_path / "pipe"))
    assert (tmp_path / "pipe").is_fifo()


def test_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr(target_q, "_SECONDS_BETWEEN_WRITES", 0.01)
    model, sizes = small(env=make_vec_env(CountingEnv), gradient_steps=16), []
    model.learn(50)
    tracemalloc.start()
    model.learn(600, [TargetQCallback(1), Each(lambda _: sizes.append(tracemalloc.get_traced_memory()[0]))])
    tracemalloc.stop()
    assert min(sizes[-100:]) - min(sizes[100:200]) < 60_000  # 1,600 rows would take twice that


def test_stock_dqn_is_pointed_to_vanilla_dqn():
    with pytest.raises(TypeError, match="VanillaDQN"):
        small(DQN).learn(10, TargetQCallback())


def test_rows_before_an_error_reach_the_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        small().learn(99, [TargetQCallback(1, tmp_path / "q.csv"), Each(lambda model: 1 / (model.num_timesteps - 21))])
    assert pd.read_csv(tmp_path / "q.csv").timesteps.tolist() == [12, 16, 20]


def test_a_later_run_without_the_callback_adds_no_row():
    model, callback = small(), TargetQCallback(window=1)
    model.learn(100, callback)
    rows = callback.timesteps.tolist()
    model.learn(100)
    assert callback.timesteps.tolist() == rows
