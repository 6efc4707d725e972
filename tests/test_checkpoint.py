import errno
import os
import pickle
import random
import re
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_zoo_helpers import EARLY, replay, train

from sb3_double_dueling import (
    DoubleDQN,
    DuelingDoubleDQN,
    OverestimationCallback,
    ResumeCheckpointCallback,
    TargetQCallback,
    load_checkpoint,
)
from sb3_double_dueling.storage.checkpoints import latest_checkpoint
from sb3_double_dueling.zoo.resume import resume

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Crash(Exception):
    pass


def crash():
    raise Crash


class At(BaseCallback):
    """Calls a function at one step."""

    def __init__(self, step, function):
        super().__init__()
        self.step, self.function = step, function

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.function()
        return True


def make_env(normalize=False, **options):
    env = make_vec_env("CartPole-v1", seed=0, **options)
    return VecNormalize(env) if normalize else env


def make_model(env=None, algorithm=DoubleDQN, **options):
    small = {"learning_starts": 16, "batch_size": 8, "buffer_size": 300, "policy_kwargs": {"net_arch": [8]}}
    return algorithm("MlpPolicy", env or make_env(), seed=0, **small | options)


def files(folder):
    return sorted(file.name for file in Path(folder).iterdir() if file.suffix != ".lock")


def whole(step):
    return [
        f"rl_model_{name}"
        for name in (f"{step}_steps.zip", f"replay_buffer_{step}_steps.pkl", f"resume_{step}_steps.pkl")
    ]


@pytest.fixture(autouse=True)
def handlers_are_left_alone():
    before = [signal.getsignal(number) for number in SIGNALS]
    yield
    after = [signal.signal(number, handler) for number, handler in zip(SIGNALS, before, strict=True)]
    assert after == before


def draw_from_every_stream(model):
    observations = np.zeros((50, 4), np.float32)
    model.train(gradient_steps=3, batch_size=8)
    draws = [random.random(), np.random.rand(), th.rand(1).item(), model.predict(observations)[0].tolist()]
    return draws + [model.action_space.sample() for _ in range(20)]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(DuelingDoubleDQN, {"prioritized_replay": True}), (DQN, {})],
    ids=["ours", "stock"],
)
def test_a_loaded_run_draws_and_updates_as_the_live_one_does(tmp_path, algorithm, options):
    live = make_model(make_env(normalize=True, n_envs=2), algorithm, exploration_final_eps=0.5, **options)
    random.random(), th.rand(1)
    live.learn(200, ResumeCheckpointCallback(1000, tmp_path))
    expected = draw_from_every_stream(live)

    loaded = load_checkpoint(tmp_path, make_env(normalize=True, n_envs=2))
    loaded.set_logger(live.logger)
    assert type(loaded) is algorithm
    assert draw_from_every_stream(loaded) == expected
    th.testing.assert_close(loaded.policy.state_dict(), live.policy.state_dict(), rtol=0, atol=0)
    for name in ("obs_rms", "ret_rms"):
        np.testing.assert_equal(vars(getattr(loaded.env, name)), vars(getattr(live.env, name)))


def test_a_continued_run_does_not_replay_its_first_episodes(tmp_path):
    first_observation = make_env().reset()
    make_model().learn(40, ResumeCheckpointCallback(40, tmp_path))
    starts = [load_checkpoint(tmp_path, make_env()).env.reset() for _ in range(2)]
    assert not np.array_equal(starts[0], first_observation)
    np.testing.assert_equal(*starts)


def test_disk_use_is_bounded_and_other_files_stay(tmp_path):
    others = ["notes.txt", "rl_model_b_8_steps.zip", ".rl_model_b_8_steps.zip.0123abcd.partial"]
    left_by_kills = [*whole(7)[1:], f".{whole(7)[0]}.0123abcd.partial"]
    for name in others + left_by_kills:
        (tmp_path / name).touch()
    make_model(make_env(n_envs=2)).learn(208, ResumeCheckpointCallback(20, tmp_path, keep_last=3))
    assert files(tmp_path) == sorted([*others, whole(160)[0], whole(200)[0], *whole(208)])


@pytest.mark.parametrize("failing_file", range(3))
def test_a_full_disk_leaves_the_last_checkpoint_and_training_goes_on(tmp_path, monkeypatch, failing_file):
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) % (failing_file + 1) == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    callbacks = [
        ResumeCheckpointCallback(40, tmp_path),
        At(50, lambda: monkeypatch.setattr(os, "fsync", fsync)),
    ]
    with pytest.warns(UserWarning, match="No space left on device. That of step 40 is intact"):
        model = make_model().learn(120, callbacks)
    assert model.num_timesteps == 120
    assert files(tmp_path) == [whole(0)[0], *whole(40)]
    assert load_checkpoint(tmp_path, make_env()).replay_buffer.size() == 40


def test_ctrl_c_writes_a_checkpoint_and_then_interrupts(tmp_path):
    callbacks = [At(42, lambda: signal.raise_signal(signal.SIGINT)), ResumeCheckpointCallback(None, tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        make_model().learn(100, callbacks)
    assert files(tmp_path) == whole(44)


def test_a_second_ctrl_c_does_not_wait(tmp_path, monkeypatch):
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # An echo from a launcher does not count.
        (tmp_path / "survived").touch()
        later = time.monotonic() + 2
        monkeypatch.setattr(time, "monotonic", lambda: later)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make_model().learn(100, [At(42, press_twice), ResumeCheckpointCallback(None, tmp_path)])
    assert files(tmp_path) == ["survived"]


def test_the_users_own_handler_runs_after_the_checkpoint(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(latest_checkpoint(tmp_path)))
    terminations = [At(step, lambda: signal.raise_signal(signal.SIGTERM)) for step in (10, 50, 100)]
    make_model().learn(100, [*terminations, ResumeCheckpointCallback(None, tmp_path)])
    signal.signal(signal.SIGTERM, previous)
    assert seen == [12, 52, 100]


def test_handlers_are_restored_when_learn_raises(tmp_path):
    with pytest.raises(Crash):
        make_model().learn(100, [At(10, crash), ResumeCheckpointCallback(None, tmp_path)])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_signals_work_as_before_when_stock_learn_raises(tmp_path):
    previous = signal.signal(signal.SIGTERM, lambda *_: crash())
    with pytest.raises(Crash):
        make_model(algorithm=DQN).learn(100, [At(10, crash), ResumeCheckpointCallback(None, tmp_path)])
    with pytest.raises(Crash):
        signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    assert files(tmp_path) == []


def test_checkpoints_are_written_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=make_model().learn, args=(40, ResumeCheckpointCallback(40, tmp_path)))
    thread.start()
    thread.join()
    assert files(tmp_path) == [whole(0)[0], *whole(40)]


class Counting(BaseCallback):
    def _on_training_start(self):
        self.count = 0

    def _on_step(self):
        self.count += 1
        return True

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def test_callbacks_go_on_and_the_best_model_matches_the_evaluations(tmp_path):
    def callbacks():
        evaluation = EvalCallback(
            make_env(),
            eval_freq=30,
            n_eval_episodes=1,
            log_path=tmp_path,
            best_model_save_path=tmp_path,
            verbose=0,
        )
        return [ResumeCheckpointCallback(40, tmp_path), evaluation, Counting()]

    first = callbacks()
    at_checkpoint = {}

    def remember_and_force_a_new_best():
        at_checkpoint.update(best=first[1].best_mean_reward, model=(tmp_path / "best_model.zip").read_bytes())
        first[1].best_mean_reward = -np.inf

    with pytest.raises(Crash):
        make_model().learn(200, [*first, At(41, remember_and_force_a_new_best), At(70, crash)])
    assert (tmp_path / "best_model.zip").read_bytes() != at_checkpoint["model"]

    second = callbacks()
    load_checkpoint(tmp_path, make_env()).learn(8, second, reset_num_timesteps=False)
    assert (tmp_path / "best_model.zip").read_bytes() == at_checkpoint["model"]
    assert list(np.load(tmp_path / "evaluations.npz")["timesteps"]) == [30]
    assert (second[1].best_mean_reward, second[1].n_calls, second[2].count) == (at_checkpoint["best"], 48, 48)


def test_a_vec_monitor_and_every_logger_file_go_back_to_the_checkpoint(tmp_path):
    def env():
        inner = make_env(n_envs=2, env_kwargs={"max_episode_steps": 4})
        with pytest.warns(UserWarning, match="already wrapped"):
            return VecMonitor(inner, str(tmp_path))

    def learn(model, *callbacks):
        model.set_logger(configure(str(tmp_path), ["csv", "json", "log"]))
        callbacks = [ResumeCheckpointCallback(20, tmp_path), *callbacks]
        model.learn(96 - model.num_timesteps, callbacks, log_interval=2, reset_num_timesteps=False)

    with pytest.raises(Crash):
        learn(make_model(env()), At(70, crash))
    learn(load_checkpoint(tmp_path, env()))
    steps = list(range(8, 97, 8))
    assert list(pd.read_csv(tmp_path / "progress.csv")["time/total_timesteps"]) == steps
    assert list(pd.read_json(tmp_path / "progress.json", lines=True)["time/total_timesteps"]) == steps
    assert list(map(int, re.findall(r"total_timesteps +\| (\d+)", (tmp_path / "log.txt").read_text()))) == steps
    assert list(pd.read_csv(tmp_path / "monitor.csv", skiprows=1)["l"]) == [4] * 24


def test_tensorboard_goes_on_in_its_own_folder_when_a_newer_run_exists(tmp_path):
    def env():
        return make_env(env_kwargs={"max_episode_steps": 4})

    with pytest.raises(Crash):
        model = make_model(env(), tensorboard_log=str(tmp_path))
        model.learn(96, [ResumeCheckpointCallback(32, tmp_path), At(60, crash)])
    (tmp_path / "DoubleDQN_2").mkdir()
    model = load_checkpoint(tmp_path, env())
    model.learn(64, ResumeCheckpointCallback(32, tmp_path), reset_num_timesteps=False)
    events = EventAccumulator(str(tmp_path / "DoubleDQN_1")).Reload()
    assert [event.step for event in events.Scalars("rollout/ep_rew_mean")] == list(range(16, 97, 16))
    assert files(tmp_path / "DoubleDQN_2") == []


DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "text": lambda content: b"some notes\n",
    "another pickle": lambda content: pickle.dumps({"a": 1}),
}


@pytest.fixture(scope="module")
def good_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    make_model(make_env(normalize=True)).learn(40, ResumeCheckpointCallback(40, folder))
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def checkpoint(tmp_path, good_checkpoint):
    for name, content in good_checkpoint.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [*whole(40), "rl_model_vecnormalize_40_steps.pkl"])
def test_a_damaged_or_foreign_file_is_named(checkpoint, name, damage):
    (checkpoint / name).write_bytes(DAMAGE[damage]((checkpoint / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name} is cut short, damaged or not"):
        load_checkpoint(checkpoint, make_env(normalize=True))


def test_a_newer_format_is_refused(checkpoint):
    state = checkpoint / whole(40)[2]
    state.write_bytes(state.read_bytes().replace(b"format 1\n", b"format 2\n", 1))
    with pytest.raises(ValueError, match=r"checkpoint format 2.*upgrade"):
        load_checkpoint(checkpoint, make_env(normalize=True))


def test_a_different_env_is_refused(checkpoint):
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        load_checkpoint(checkpoint, make_env())
    with pytest.raises(ValueError, match="n_envs=1"):
        load_checkpoint(checkpoint, make_env(normalize=True, n_envs=2))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(checkpoint / "missing", make_env())


def test_a_model_that_another_run_has_overwritten_is_not_continued(tmp_path):
    make_model().learn(40, ResumeCheckpointCallback(40, tmp_path))
    make_model().learn(40).save(tmp_path / whole(40)[0])
    with pytest.raises(ValueError, match="different checkpoints"):
        load_checkpoint(tmp_path, make_env())


def test_a_new_run_does_not_replace_an_old_one(checkpoint):
    with pytest.raises(FileExistsError, match=r"step 40.*load_checkpoint"):
        make_model().learn(40, ResumeCheckpointCallback(8, checkpoint))
    (checkpoint / whole(40)[2]).unlink()  # What SB3's own callback leaves.
    before = files(checkpoint)
    with pytest.raises(FileExistsError, match="another run's"):
        make_model().learn(40, ResumeCheckpointCallback(8, checkpoint))
    assert files(checkpoint) == before


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files(folder)}


@pytest.mark.parametrize("algorithm", [DoubleDQN, DQN])
def test_the_files_of_sb3s_callback_are_neither_removed_nor_replaced(tmp_path, algorithm):
    theirs = {}

    class Remembering(CheckpointCallback):
        def _on_step(self):
            before = set(files(tmp_path))
            super()._on_step()
            theirs.update({name: (tmp_path / name).read_bytes() for name in set(files(tmp_path)) - before})
            return True

    def callbacks():
        return [Remembering(8, tmp_path, "rl_model", True, True), ResumeCheckpointCallback(20, tmp_path, keep_last=1)]

    make_model(make_env(normalize=True), algorithm).learn(40, callbacks())
    load_checkpoint(tmp_path, make_env(normalize=True)).learn(40, callbacks(), reset_num_timesteps=False)
    assert len(theirs) == 30
    assert theirs.items() <= contents(tmp_path).items()
    assert len(files(tmp_path)) == 34
    assert load_checkpoint(tmp_path, make_env(normalize=True)).replay_buffer.size() == 80


@pytest.mark.parametrize("algorithm", [DoubleDQN, DQN])
def test_only_a_model_that_comes_from_the_latest_checkpoint_goes_on_in_its_folder(tmp_path, algorithm):
    first = make_model(algorithm=algorithm).learn(40, ResumeCheckpointCallback(20, tmp_path))
    before = contents(tmp_path)
    fork = algorithm.load(tmp_path / whole(20)[0], make_env())
    for other in (make_model(algorithm=algorithm), fork):
        other.learn(60, reset_num_timesteps=False)
        with pytest.raises(FileExistsError, match="another run's checkpoint"):
            other.learn(20, ResumeCheckpointCallback(20, tmp_path), reset_num_timesteps=False)
    assert contents(tmp_path) == before
    callback = ResumeCheckpointCallback(None, tmp_path)
    first.learn(8, callback, reset_num_timesteps=False)
    callback.save_checkpoint()
    assert latest_checkpoint(tmp_path) == 48


@pytest.mark.parametrize("algorithm", [DoubleDQN, DQN])
def test_a_folder_is_locked_while_a_run_learns_and_no_longer(tmp_path, algorithm):
    def start_another():
        with pytest.raises(BlockingIOError, match="Another run"):
            make_model().learn(8, ResumeCheckpointCallback(4, tmp_path))

    callbacks = [ResumeCheckpointCallback(20, tmp_path), At(2, start_another), At(30, crash)]
    with pytest.raises(Crash):
        make_model(algorithm=algorithm).learn(40, callbacks)
    load_checkpoint(tmp_path, make_env()).learn(20, ResumeCheckpointCallback(20, tmp_path), reset_num_timesteps=False)
    assert latest_checkpoint(tmp_path) == 40


def test_another_runs_logs_are_not_taken_back(tmp_path):
    def learn(model, steps, name, logs):
        logs = tmp_path / logs
        evaluation = EvalCallback(model_env(), None, None, 1, 40, logs, logs, verbose=0)
        model.learn(steps, [evaluation, ResumeCheckpointCallback(40, tmp_path / name)], reset_num_timesteps=False)

    def model_env(logs=None, length=5, **options):
        folder = logs and str(tmp_path / logs)
        return make_env(monitor_dir=folder, env_kwargs={"max_episode_steps": length}, monitor_kwargs=options)

    learn(make_model(model_env("a")), 40, "a", "a")
    other = make_model(model_env("b", length=3))
    other.learn(80, EvalCallback(model_env(length=3), None, None, 1, 40, tmp_path / "b", tmp_path / "b", verbose=0))
    before = contents(tmp_path / "b")
    with pytest.warns(UserWarning, match="is another run's") as caught:
        learn(load_checkpoint(tmp_path / "a", model_env("b", override_existing=False)), 4, "a", "b")
    assert contents(tmp_path / "b") == before
    assert len(caught) == len(before) == 3


def test_another_runs_events_in_the_same_folder_stay(tmp_path):
    other = configure(str(tmp_path / "DoubleDQN_1"), ["tensorboard"])
    model = make_model(tensorboard_log=str(tmp_path))  # Without a reset, SB3 takes the newest folder.
    model.learn(32, ResumeCheckpointCallback(32, tmp_path), reset_num_timesteps=False)
    other.record("other", 1)
    other.dump(5)
    (tmp_path / "DoubleDQN_1/events.out.tfevents.1.host.2.0.from_32").touch()
    before = contents(tmp_path / "DoubleDQN_1")
    load_checkpoint(tmp_path, make_env()).learn(4, ResumeCheckpointCallback(32, tmp_path), reset_num_timesteps=False)
    assert len(before) == 3
    assert before.items() <= contents(tmp_path / "DoubleDQN_1").items()


class Signalling(gym.Wrapper):
    """Presses Ctrl-C at its third step. Each step takes a second by the clock of the ``monkeypatch``."""

    def __init__(self, env, monkeypatch):
        super().__init__(env)
        self.steps, clock = 0, time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + self.steps)

    def step(self, action):
        self.steps += 1
        if self.steps == 3:
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


@pytest.mark.parametrize("algorithm", [DoubleDQN, DQN])
@pytest.mark.parametrize("evaluator", [EvalCallback, OverestimationCallback])
def test_a_long_evaluation_gives_way_to_a_signal_and_is_made_up(tmp_path, monkeypatch, algorithm, evaluator):
    slow = Signalling(gym.make("CartPole-v1"), monkeypatch)
    first = evaluator(Monitor(slow), eval_freq=30, n_eval_episodes=100)
    with pytest.raises(KeyboardInterrupt):
        make_model(algorithm=algorithm).learn(64, [first, ResumeCheckpointCallback(None, tmp_path)])
    assert slow.steps < 7
    assert latest_checkpoint(tmp_path) == 32

    options = {"log_path": tmp_path} if evaluator is EvalCallback else {}
    second = evaluator(make_env(), eval_freq=30, n_eval_episodes=1, **options)
    model = load_checkpoint(tmp_path, make_env())
    model.learn(28, [second, ResumeCheckpointCallback(None, tmp_path)], reset_num_timesteps=False)
    assert (second.evaluations_timesteps if options else [row.timesteps for row in second.history]) == [32, 60]


def test_misuse_is_refused(tmp_path):
    for name, options in (("save_freq", {"save_freq": 0}), ("keep_last", {"save_freq": 1, "keep_last": 0})):
        with pytest.raises(ValueError, match=name):
            ResumeCheckpointCallback(save_path=tmp_path, **options)
    with pytest.raises(TypeError, match="off-policy"):
        PPO("MlpPolicy", make_env()).learn(1, ResumeCheckpointCallback(1, tmp_path))
    for child in (
        ResumeCheckpointCallback(1, tmp_path),
        CallbackList([ResumeCheckpointCallback(1, tmp_path)]),
    ):
        with pytest.raises(ValueError, match="not inside EveryNTimesteps"):
            make_model().learn(8, EveryNTimesteps(4, child))


@pytest.mark.slow
def test_memory_stays_flat_over_two_million_steps(tmp_path):
    resident = []

    class Gauge(BaseCallback):
        def _on_step(self):
            if self.num_timesteps % 100_000 == 0:
                resident.append(psutil.Process().memory_info().rss / 1e6)
            return True

    env = make_vec_env("MountainCar-v0", 4, seed=0, monitor_dir=str(tmp_path))
    model = make_model(env, buffer_size=100_000, prioritized_replay=True, n_steps=3, tensorboard_log=str(tmp_path))
    callbacks = [
        ResumeCheckpointCallback(10_000, tmp_path),
        TargetQCallback(1, tmp_path / "target_q.csv"),
        OverestimationCallback(make_vec_env("MountainCar-v0"), 100_000, 1, tmp_path / "overestimation.csv"),
        EvalCallback(make_vec_env("MountainCar-v0"), log_path=tmp_path, best_model_save_path=tmp_path, verbose=0),
        Gauge(),
    ]
    model.learn(2_200_000, callbacks)
    print(f"Resident memory: {resident[1]:.1f} MB at step 200,000, {resident[-1]:.1f} MB at 2,200,000")
    assert max(resident[1:]) - resident[1] < 10


# Through the zoo


class Event(BaseCallback):
    """For the zoo's ``callback`` key: does what a test has put in ``planned``, once."""

    planned = {}  # noqa: RUF012

    def _on_step(self):
        self.planned.pop(self.num_timesteps, lambda: None)()
        return True


def zoo_run(tmp_path, step, event, *options, hyperparams=()):
    Event.planned[step] = event
    settings = [*EARLY, "callback:'test_checkpoint.Event'", *hyperparams]
    return train(tmp_path, "-n", 160, "--eval-freq", -1, *options, "--hyperparams", *settings)


def final_step(run):
    return DoubleDQN.load(run / "CartPole-v1.zip").num_timesteps


def test_ctrl_c_without_save_freq_can_be_resumed_from_a_moved_folder(tmp_path, capsys):
    conf = tmp_path / "gone.yml"
    conf.write_text("default:\n  train_freq: 4\n")
    run = zoo_run(tmp_path, 42, lambda: signal.raise_signal(signal.SIGINT), "--conf-file", conf, "--progress")
    assert f"sb3-double-dueling resume {run}" in capsys.readouterr().out
    assert (latest_checkpoint(run), final_step(run)) == (44, 44)
    conf.unlink()
    run = run.rename(tmp_path / "moved")
    Event.planned[90] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        resume(run)
    assert latest_checkpoint(run) == 92
    resume(run)
    assert final_step(run) == 160

    before = {file: file.read_bytes() for file in run.rglob("*.*")}
    resume(run)
    assert "has finished" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in run.rglob("*.*")} == before


def test_enjoy_loads_the_last_checkpoint_with_its_statistics(tmp_path, capsys):
    with pytest.raises(Crash):
        zoo_run(tmp_path, 150, crash, "--save-freq", 32, hyperparams=["normalize:True", "keep_checkpoints:2"])
    assert len(list(tmp_path.rglob("rl_model_*.zip"))) == 2
    replay("enjoy", tmp_path, "--load-last-checkpoint")
    assert re.search(r"Loading \S+rl_model_128_steps.zip\nLoading running average", capsys.readouterr().out)


def test_a_run_killed_before_its_first_checkpoint_starts_again_only_with_save_freq(tmp_path):
    for options in (["--save-freq", 64], []):
        with pytest.raises(Crash):
            zoo_run(tmp_path, 10, crash, *options)
    with_save_freq, without = sorted(tmp_path.glob("ddqn/*"))
    for name in whole(0):
        (with_save_freq / name).unlink()
    resume(with_save_freq)
    assert final_step(with_save_freq) == 160
    with pytest.raises(FileNotFoundError, match="without --save-freq"):
        resume(without)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer
def test_a_zoo_run_outlasts_a_full_disk(tmp_path, capsys, monkeypatch):
    import resource

    monkeypatch.setattr("sb3_double_dueling.callbacks.target_q._SECONDS_BETWEEN_WRITES", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    Event.planned[130] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    callbacks = [
        "test_checkpoint.Event",
        {"sb3_double_dueling.TargetQCallback": {"window": 1}},
        {"sb3_double_dueling.OverestimationCallback": {"eval_freq": 40, "n_eval_episodes": 1}},
    ]
    options = ["--save-freq", 40, "--eval-freq", 40, "-tb", tmp_path, "--env-kwargs", "max_episode_steps:4"]
    try:
        with pytest.warns(UserWarning) as caught:
            run = zoo_run(
                tmp_path,
                20,
                lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1])),  # No file can grow.
                *options,
                hyperparams=[f"callback:{callbacks}", "normalize:True", "train_freq:4", "gradient_steps:1"],
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    said = "\n".join(str(warning.message) for warning in caught)
    for name in ("monitor.csv", "target_q.csv", "overestimation.csv", "evaluations.npz", "best_model", "TensorBoard"):
        assert name in said
    assert final_step(run) == latest_checkpoint(run) == 160
    assert list(pd.read_csv(run / "target_q.csv").timesteps) == list(range(36, 161, 4))
    assert list(pd.read_csv(run / "0.monitor.csv", skiprows=1)["l"]) == [4] * 40
    for steps in (pd.read_csv(run / "overestimation.csv").timesteps, np.load(run / "evaluations.npz")["timesteps"]):
        assert list(steps) == [40, 80, 120, 160]
    assert (run / "best_model.zip").exists()


def test_a_running_run_cannot_be_resumed(tmp_path):
    def try_to_resume():
        with pytest.raises(OSError, match="Another process is training"):
            resume(tmp_path / "ddqn/CartPole-v1_1")

    run = zoo_run(tmp_path, 100, try_to_resume, "--save-freq", 32)
    assert not Event.planned
    assert final_step(run) == 160


def test_resume_names_what_is_wrong_and_keeps_the_logs(tmp_path):
    with pytest.raises(FileNotFoundError, match="not the folder of a run"):
        resume(tmp_path)
    with pytest.raises(Crash):
        zoo_run(tmp_path, 150, crash, "--save-freq", 32)
    run = tmp_path / "ddqn/CartPole-v1_1"
    monitor = (run / "0.monitor.csv").read_text()
    os.truncate(run / whole(128)[1], 100)
    with pytest.raises(ValueError, match=whole(128)[1]):
        resume(run)
    assert (run / "0.monitor.csv").read_text() == monitor

    record = run / "CartPole-v1/resume.yml"
    record.write_text(record.read_text().replace("format_version: 1", "format_version: 2"))
    with pytest.raises(ValueError, match=r"resume\.yml format 2.*upgrade"):
        resume(run)
