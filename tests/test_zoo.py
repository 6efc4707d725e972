import errno
import subprocess
import sys

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3 import DQN
from test_zoo_helpers import EARLY, SHORT, Observing, replay, train, zoo

from sb3_double_dueling import DoubleDQN, register
from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.zoo.observations import flatten_if_needed


def saved_settings(run):
    return yaml.unsafe_load(next(run.glob("*/config.yml")).read_text())


def python(code, *options):
    return subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True, check=True)


def test_the_hook_imports_nothing_else():
    code = "import sys; old = set(sys.modules); import _sb3_double_dueling_hook; print(set(sys.modules) - old)"
    hook_folder = sys.modules["_sb3_double_dueling_hook"].__file__.rpartition("_sb3_double_dueling_hook")[0]
    result = python(f"import sys; sys.path.append({hook_folder!r}); {code}", "-S", "-I")
    assert result.stdout.strip() == "{'_sb3_double_dueling_hook'}"


def test_a_failed_registration_warns_and_leaves_the_zoo_importable(tmp_path):
    (tmp_path / "rl_zoo3.py").write_text("ALGOS = {'ppo': 1}")
    setup = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.modules['sb3_double_dueling'] = None"
    result = python(f"{setup}; import rl_zoo3; print(rl_zoo3.ALGOS, type(rl_zoo3.__loader__).__name__)")
    assert result.stdout.strip() == "{'ppo': 1} SourceFileLoader"
    assert "could not add its algorithms" in result.stderr


@pytest.mark.parametrize("algo", VARIANTS)
def test_each_variant_trains_and_replays(tmp_path, algo, capsys):
    run = train(tmp_path, "-n", 1200, "--eval-freq", 600, "--eval-episodes", 1, algo=algo, env="Acrobot-v1")
    model = VARIANTS[algo].algorithm.load(run / "Acrobot-v1.zip")
    assert model.num_timesteps == 1200
    assert model._n_updates > 0
    assert len((run / "target_q.csv").read_text().splitlines()) > 1
    assert list(np.load(run / "evaluations.npz")["timesteps"]) == [600, 1200]
    replay("enjoy", tmp_path, "-n", 500, algo=algo, env="Acrobot-v1")
    assert "Episode Reward" in capsys.readouterr().out


def test_the_zoos_own_algorithms_are_untouched(tmp_path):
    from rl_zoo3.exp_manager import ExperimentManager

    register()
    register()
    manager = ExperimentManager(None, "dqn", "CartPole-v1", str(tmp_path))
    assert type(manager) is ExperimentManager
    assert manager.config.endswith("dqn.yml")
    assert not hasattr(ExperimentManager.__init__.__wrapped__, "__wrapped__")

    run = train(tmp_path, *SHORT, "--save-freq", 100, algo="dqn")
    files = {
        "0.monitor.csv",
        "CartPole-v1",
        "CartPole-v1.zip",
        "rl_model_100_steps.zip",
        "rl_model_200_steps.zip",
    }
    assert {file.name for file in run.iterdir()} == files


def test_a_subclass_of_the_manager_keeps_its_overrides(tmp_path):
    from rl_zoo3.exp_manager import ExperimentManager

    class Doubling(ExperimentManager):
        def read_hyperparameters(self):
            settings, saved = super().read_hyperparameters()
            return {**settings, "n_timesteps": 2 * settings["n_timesteps"]}, saved

    register()
    manager = Doubling(None, "ddqn", "CartPole-v1", str(tmp_path), hyperparams={"n_timesteps": "1e2"})
    assert manager.read_hyperparameters()[0]["n_timesteps"] == 200


IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
SMALL_IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
OBSERVATIONS = {
    "discrete": (spaces.Discrete(4), "MlpPolicy"),
    "offset": (spaces.Discrete(4, start=-2), "MlpPolicy"),
    "grid": (spaces.MultiDiscrete([[2, 3], [4, 5]]), "MlpPolicy"),
    "binary": (spaces.MultiBinary(3), "MlpPolicy"),
    "scalar": (spaces.Box(0, 1, ()), "MlpPolicy"),
    "image": (IMAGE, "CnnPolicy"),
    "smallimage": (SMALL_IMAGE, "CnnPolicy"),
    "board": (spaces.Box(0, 1, (10, 10, 4), bool), "CnnPolicy"),
    "dict": (spaces.Dict(image=IMAGE, vector=VECTOR, index=spaces.Discrete(2)), "MultiInputPolicy"),
    "dictsmallimage": (spaces.Dict(image=SMALL_IMAGE, vector=VECTOR), "MlpPolicy"),
    "nested": (spaces.Dict(inner=spaces.Dict(vector=VECTOR), pair=spaces.Tuple([VECTOR] * 2)), "MlpPolicy"),
    "tupleimage": (spaces.Tuple([IMAGE, spaces.Discrete(3)]), "MultiInputPolicy"),
}


@pytest.mark.parametrize("name", ["Blackjack-v1", "FrozenLake-v1", *OBSERVATIONS])
def test_any_observations_get_a_policy_that_works(tmp_path, name, monkeypatch):
    env, policy = name, "MlpPolicy"
    if name in OBSERVATIONS:
        env, (space, policy) = "Observing-v0", OBSERVATIONS[name]
        monkeypatch.setitem(gym.registry, env, gym.envs.registration.EnvSpec(env, lambda: Observing(space)))
    options = ["-n", 48, "--eval-freq", 48, "--eval-episodes", 1, "--hyperparams", *EARLY]
    run = train(tmp_path, *options, algo="dueling_ddqn", env=env)
    assert saved_settings(run)["policy"] == policy
    replay("enjoy", tmp_path, algo="dueling_ddqn", env=env)


def test_flattening_keeps_the_values():
    space = spaces.Tuple([IMAGE, spaces.Dict(index=spaces.Discrete(3, start=5))])
    image = IMAGE.sample()
    flat = flatten_if_needed(Observing(space)).observation((image, {"index": 7}))
    np.testing.assert_equal(flat, {"0": image, "1/index": [0, 0, 1]})


def test_observations_of_no_fixed_size_are_refused():
    with pytest.raises(ValueError, match=r"Sequence.*env_wrapper"):
        flatten_if_needed(Observing(spaces.Sequence(VECTOR)))


@pytest.mark.parametrize(("env", "conf"), [("ALE/Pong-v5", "nature"), ("Pong-v4", "plain")])
def test_atari_skips_four_frames_in_training_evaluation_enjoy_and_videos(tmp_path, env, conf, monkeypatch):
    from stable_baselines3.common.vec_env import DummyVecEnv

    skips = {}
    step_wait = DummyVecEnv.step_wait

    def counting_step_wait(venv):
        ale = venv.envs[0].unwrapped.ale
        before = ale.getEpisodeFrameNumber()
        result = step_wait(venv)
        if not result[2][0]:
            skips.setdefault(venv, set()).add(ale.getEpisodeFrameNumber() - before)
        return result

    monkeypatch.setattr(DummyVecEnv, "step_wait", counting_step_wait)
    short_games = ["--env-kwargs", "max_num_frames_per_episode:300"]
    options = ["-n", 40, "--eval-freq", 40, "--eval-episodes", 1, "--conf-file", conf, *short_games]
    run = train(tmp_path, *options, "--hyperparams", "learning_starts:32", "batch_size:2", env=env)
    replay("enjoy", tmp_path, env=env)
    replay("record_video", tmp_path, env=env)
    assert list(skips.values()) == [{4}] * 4
    assert next(run.glob("videos/*.mp4")).stat().st_size > 1000


def test_env_kwargs_in_the_file_reach_evaluation_and_videos(tmp_path, monkeypatch):
    conf = tmp_path / "short.yml"
    conf.write_text("CartPole-v1:\n  env_kwargs:\n    max_episode_steps: 3\n")
    run = train(tmp_path, "-n", 8, "--eval-freq", 8, "--conf-file", conf)
    assert set(np.load(run / "evaluations.npz")["ep_lengths"].flat) == {3}
    # The only place where record_video looks.
    assert yaml.unsafe_load((run / "CartPole-v1/args.yml").read_text())["env_kwargs"] == {"max_episode_steps": 3}


def test_env_kwargs_from_the_command_add_to_the_files(tmp_path):
    conf = tmp_path / "short.yml"
    conf.write_text("CartPole-v1:\n  env_kwargs: {max_episode_steps: 3, sutton_barto_reward: false}\n")
    run = train(tmp_path, "-n", 8, "--eval-freq", 8, "--conf-file", conf, "--env-kwargs", "sutton_barto_reward:True")
    evaluations = np.load(run / "evaluations.npz")
    assert (set(evaluations["ep_lengths"].flat), set(evaluations["results"].flat)) == ({3}, {0})


def test_a_single_stream_variant_takes_a_block_with_streams(tmp_path):
    run = train(tmp_path, "-n", 8, "--hyperparams", "policy_kwargs:dict(net_arch=[7],stream_arch=[5])")
    assert DoubleDQN.load(run / "CartPole-v1.zip").q_net.net_arch == [7, 5]


def test_trained_agent_starts_a_new_run_from_the_old_weights(tmp_path):
    first = train(tmp_path, *SHORT, "--conf-file", "plain", "--save-replay-buffer", "--hyperparams", *EARLY)
    frozen = ["--hyperparams", *EARLY, "learning_rate:0", "n_steps:1"]
    second = train(tmp_path, "-n", 48, "-i", first / "CartPole-v1.zip", *frozen)
    old, new = (DoubleDQN.load(run / "CartPole-v1.zip") for run in (first, second))
    assert (second.name, new.num_timesteps) == ("CartPole-v1_2", 48)
    th.testing.assert_close(new.q_net.state_dict(), old.q_net.state_dict())


def test_optimize_and_train_the_trial_that_it_found(tmp_path):
    study = ["--storage", tmp_path / "study.log", "--study-name", "tuning", "--hyperparams", *EARLY[::2]]
    search = ["--optimize", "--n-trials", 2, "--n-evaluations", 1, "--no-optim-plots", "--eval-episodes", 1]
    zoo("train", "--algo", "dueling_dqn", "-f", tmp_path, "-n", 48, "--seed", 1, *search, *study)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(study[1])))
    trials = optuna.load_study(study_name="tuning", storage=storage).trials
    assert [trial.state for trial in trials] == [optuna.trial.TrialState.COMPLETE] * 2
    run = train(tmp_path, "-n", 48, "--trial-id", 0, *study, algo="dueling_dqn")
    assert saved_settings(run)["learning_rate"] == trials[0].params["learning_rate"]


def test_evaluations_in_an_env_that_never_ends_are_capped(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_double_dueling.zoo.evaluation.STEP_CAP", 50)
    options = ["-n", 16, "--eval-episodes", 2, "--env-kwargs", "max_episode_steps:-1"]
    with pytest.warns(UserWarning, match="had not ended after 50 steps"):
        run = train(tmp_path, *options, "--eval-freq", 16, env="MountainCar-v0")
    assert np.load(run / "evaluations.npz")["results"].tolist() == [[-50, -50]]
    search = ["--optimize", "--n-trials", 1, "--n-evaluations", 1, "--no-optim-plots"]
    with pytest.warns(UserWarning, match="had not ended after 50 steps"):
        zoo("train", "--algo", "ddqn", "--env", "MountainCar-v0", "-f", tmp_path, *options, *search)


def test_an_error_of_the_evaluation_env_is_not_taken_for_a_full_disk(tmp_path, monkeypatch):
    def step(*_):
        raise ConnectionResetError(errno.ECONNRESET, "The simulator is gone")

    monkeypatch.setattr("sb3_double_dueling.zoo.evaluation.CappedEpisodes.step", step)
    with pytest.raises(ConnectionResetError):
        train(tmp_path, "-n", 16, "--eval-freq", 16)


def test_an_evaluation_ends_at_a_time_limit_outside_the_monitor(tmp_path):
    wrapper = "env_wrapper:[{'gymnasium.wrappers.TimeLimit': {'max_episode_steps': 5}}]"
    run = train(tmp_path, "-n", 16, "--eval-freq", 16, "--hyperparams", wrapper, env="Acrobot-v1")
    assert np.load(run / "evaluations.npz")["results"].tolist() == [[-5] * 5]


@pytest.mark.parametrize("option", ["--eval-episodes", "--n-eval-envs"])
def test_an_evaluation_past_the_limits_is_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"`{option}` must be a whole number from 1 to"):
        train(tmp_path, option, 10**9)
    assert not list(tmp_path.iterdir())


def test_overestimation_callback_gets_its_env_and_file(tmp_path):
    callback = "callback:{'sb3_double_dueling.OverestimationCallback': {'n_eval_episodes': 1}}"
    run = train(tmp_path, *SHORT, "--hyperparams", callback)
    assert (run / "overestimation.csv").read_text().splitlines()[1].startswith("96,")


def test_the_variants_are_dqns_under_their_names():
    from rl_zoo3 import ALGOS

    names = {name: ALGOS[name].__name__ for name in VARIANTS}
    assert names == {
        "vanilla_dqn": "VanillaDQN",
        "ddqn": "DoubleDQN",
        "dueling_dqn": "DuelingDQN",
        "dueling_ddqn": "DuelingDoubleDQN",
        "rainbow": "RainbowDQN",
    }
    assert ALGOS["dqn"] is DQN
