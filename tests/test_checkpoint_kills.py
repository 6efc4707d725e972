"""Real processes, killed and continued. They are forked from a server that has done the slow imports."""

import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from test_zoo_helpers import train

from sb3_double_dueling import DoubleDQN, ResumeCheckpointCallback, TargetQCallback, load_checkpoint
from sb3_double_dueling.storage.checkpoints import latest_checkpoint

pytestmark = pytest.mark.posix

# The optimizer imports torch._dynamo on first use.
SLOW_IMPORTS = ["rl_zoo3.exp_manager", "sb3_double_dueling.zoo.resume", "torch._dynamo", "pandas", "pytest"]
SAVE_FREQ, EVAL_FREQ, N_ENVS = 128, 72, 2
# Every episode ends at a rollout's end, so none is cut by a checkpoint and the logs' rows are predictable.
ENV_KWARGS = {"max_episode_steps": 4}
SETTINGS = {
    "learning_starts": 160,
    "batch_size": 8,
    "buffer_size": 1000,
    "train_freq": 4,
    "gradient_steps": 3,
    "target_update_interval": 50,
    "exploration_fraction": 0.8,
    "prioritized_replay": True,
    "n_steps": 2,
    "policy_kwargs": {"net_arch": [8]},
}


class Witness(BaseCallback):
    """Logs the target network's age, and waits at ``last_step`` so that no run ends before its kill."""

    last_step = np.inf

    def _on_step(self):
        self.logger.record("witness/target_age", self.model._n_calls % (50 // N_ENVS))
        self.logger.record("witness/replay_size", self.model.replay_buffer.size())
        while self.num_timesteps > self.last_step:
            time.sleep(0.01)
        return True


def run_script(folder, total):
    """What a user's script does, the first time and every later time."""
    env = VecNormalize(make_vec_env("CartPole-v1", N_ENVS, monitor_dir=folder, env_kwargs=ENV_KWARGS))
    eval_env = VecNormalize(make_vec_env("CartPole-v1", env_kwargs=ENV_KWARGS), training=False)
    if latest_checkpoint(folder) is None:
        model = DoubleDQN("MlpPolicy", env, seed=1, learning_rate=lambda left: 1e-3 * left, **SETTINGS)
    else:
        model = load_checkpoint(folder, env)
    model.set_logger(configure(folder, ["csv", "tensorboard"]))
    callbacks = [
        ResumeCheckpointCallback(SAVE_FREQ // N_ENVS, folder),
        TargetQCallback(10, f"{folder}/target_q.csv"),
        EvalCallback(eval_env, eval_freq=EVAL_FREQ // N_ENVS, log_path=folder, best_model_save_path=folder, verbose=0),
        Witness(),
    ]
    model.learn(total - model.num_timesteps, callbacks, reset_num_timesteps=False)
    model.save(f"{folder}/CartPole-v1.zip")


def run_zoo(folder, total, *options):
    from sb3_double_dueling.zoo.resume import resume

    if os.path.exists(folder):
        return resume(folder)
    callbacks = [{"sb3_double_dueling.TargetQCallback": {"window": 10}}, f"{__name__}.Witness"]
    extra = {"learning_rate": "lin_1e-3", "n_envs": N_ENVS, "normalize": True, "env_kwargs": ENV_KWARGS}
    settings = [f"{key}:{value!r}" for key, value in {**SETTINGS, **extra, "callback": callbacks}.items()]
    options = ["-n", total, "--save-freq", SAVE_FREQ, "--eval-freq", EVAL_FREQ, "-tb", folder, *options]
    train(Path(folder).parent.parent, *options, "--hyperparams", *settings)


def child(last_step, job, *args):
    os.setpgid(0, 0)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    Witness.last_step = last_step
    # SubprocVecEnv then forks its workers from here, which spares them the imports.
    SubprocVecEnv.__init__.__defaults__ = ("fork",)
    job(*args)


@pytest.fixture
def start():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    processes = []

    def start(job, folder, *args, last_step=np.inf):
        processes.append(context.Process(target=child, args=(last_step, job, str(folder), *args)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive(), f"the run ended with {process.exitcode}"
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def exit_code(process):
    process.join(120)
    return process.exitcode


def checkpoint_step(folder):
    step = latest_checkpoint(folder)
    return -1 if step is None else step


def summary(folder):
    """All that must not depend on where the run was killed."""
    model = DoubleDQN.load(folder / "CartPole-v1.zip")
    names = (
        "num_timesteps",
        "_n_updates",
        "_n_calls",
        "_episode_num",
        "exploration_rate",
        "cumulative_reward",
    )
    result = {name: getattr(model, name) for name in names}
    result["adam_steps"] = {int(state["step"]) for state in model.policy.optimizer.state.values()}
    result["target_q"] = pd.read_csv(folder / "target_q.csv")[["timesteps", "updates"]].values.tolist()
    result["evaluations"] = np.load(folder / "evaluations.npz")["timesteps"].tolist()
    result["episodes"] = len(load_results(folder))
    for monitor in folder.glob("*.monitor.csv"):
        assert pd.read_csv(monitor, skiprows=1)["t"].is_monotonic_increasing

    schedules = ["rollout/exploration_rate", "train/learning_rate", "train/prioritized_replay_beta"]
    tags = [*schedules, "witness/target_age", "witness/replay_size", "eval/mean_reward"]
    # The raw events, before TensorBoard hides any.
    events = [event for file in folder.rglob("events.*") for event in LegacyEventFileLoader(str(file)).Load()]
    scalars = [(value.tag, event.step, value.simple_value) for event in events for value in event.summary.value]
    for tag in tags:
        result[tag] = sorted(scalar[1:] for scalar in scalars if scalar[0] == tag)
        assert result[tag]
    if (folder / "progress.csv").exists():
        result["progress"] = pd.read_csv(folder / "progress.csv")[["time/total_timesteps", *tags]].to_csv()
    result["files"] = sorted(file.name for file in folder.iterdir() if not file.name.startswith("events."))
    return result


def folders(tmp_path):
    return (tmp_path / name / "ddqn/CartPole-v1_1" for name in ("broken", "unbroken"))


def kill_and_continue(tmp_path, start, job, n_kills):
    """Gives the number of kills that landed in the middle of writing a checkpoint."""
    rng, total, mid_write = random.Random(0), (3 * n_kills + 2) * SAVE_FREQ, 0
    folder, unbroken = folders(tmp_path)

    def partial_files():
        return set(folder.glob(".rl_model_*.partial"))

    for kill in range(n_kills):
        step, old_partial_files = checkpoint_step(folder), partial_files()
        last_step = step + 3 * SAVE_FREQ + EVAL_FREQ
        process = start(job, folder, total, last_step=last_step)
        moment = "training" if kill == 0 else ["writing", "starting", "training", "writing"][kill % 4]
        if moment == "starting":
            time.sleep(rng.uniform(0, 0.6))
        elif moment == "training":
            wait_until(lambda step=step: checkpoint_step(folder) > step, process)
            time.sleep(rng.uniform(0, 0.05))
        else:
            name = rng.choice(["resume", "replay", "vecnormalize", "zip"])
            wait_until(
                lambda name=name, old=old_partial_files, last=step + 3 * SAVE_FREQ: (
                    any(name in file.name for file in partial_files() - old) or checkpoint_step(folder) >= last
                ),
                process,
            )
        process.kill()
        assert exit_code(process) == -signal.SIGKILL
        mid_write += bool(partial_files() - old_partial_files)
        assert checkpoint_step(folder) >= step or step == 0  # A new start may replace step 0.
        assert len(list(folder.glob("*rl_model_replay_buffer_*"))) <= 2

    for place in (folder, unbroken):
        job(str(place), total)
    assert summary(folder) == summary(unbroken)
    assert summary(folder)["num_timesteps"] == total
    return mid_write


@pytest.mark.parametrize("job", [run_script, run_zoo])
def test_a_few_kills(tmp_path, start, job):
    kill_and_continue(tmp_path, start, job, n_kills=4)


@pytest.mark.slow
@pytest.mark.parametrize("job", [run_script, run_zoo])
def test_fifty_kills(tmp_path, start, job):
    mid_write = kill_and_continue(tmp_path, start, job, n_kills=50)
    print(f"{mid_write} of 50 kills landed in the middle of a checkpoint's write")
    assert mid_write >= 5


def test_signals_to_the_whole_process_group_with_subprocess_envs(tmp_path, start):
    """A terminal and a cluster signal the env workers too."""
    folder, unbroken = folders(tmp_path)
    total = 4 * SAVE_FREQ
    for number, code in ((signal.SIGINT, 0), (signal.SIGTERM, -signal.SIGTERM)):
        step = max(checkpoint_step(folder), 0)
        process = start(run_until_signalled, folder, total, step + SAVE_FREQ + 10, number)
        assert exit_code(process) == code
        assert checkpoint_step(folder) == step + SAVE_FREQ + 16
    assert exit_code(start(run_zoo, folder, total)) == 0
    run_zoo(str(unbroken), total)
    assert {**summary(folder), "files": None} == {**summary(unbroken), "files": None}


def run_until_signalled(folder, total, step, number):
    on_step = Witness._on_step

    def signalling_on_step(self):
        if self.num_timesteps == step:
            os.killpg(os.getpid(), number)  # The group that `child` made: this process and its workers.
            time.sleep(0.1)
        return on_step(self)

    Witness._on_step = signalling_on_step
    run_zoo(folder, total, "--vec-env", "subproc")


def fail_with_subprocess_envs(folder):
    class Failing(BaseCallback):
        def _on_step(self):
            raise SystemExit(7)

    model = DQN("MlpPolicy", make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv), buffer_size=100)
    fail_with_subprocess_envs.env = model.env  # Still open at exit.
    model.learn(100, [ResumeCheckpointCallback(8, folder), Failing()])


def test_workers_that_still_ignore_signals_do_not_hang_the_exit(tmp_path, start):
    assert exit_code(start(fail_with_subprocess_envs, tmp_path)) == 7
