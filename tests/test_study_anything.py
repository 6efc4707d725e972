"""Any env, any agent and any measure. Jobs run in this process, unless a test starts a script."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from rl_zoo3 import ALGOS
from stable_baselines3 import PPO
from study_envs import Guess, Strict
from test_study_task import quick, study  # noqa: F401
from test_zoo_helpers import Observing

from sb3_double_dueling import DoubleDQN, RainbowDQN
from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.cli import main
from sb3_double_dueling.study import Agent, compare, report
from sb3_double_dueling.study.running import estimate

LEARNS = {"learning_starts": 8, "batch_size": 8, "train_freq": 8, "gradient_steps": 1}
SHORT_PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


def make_guess(prize=3):
    return gym.make("Guess-v0", prize=prize, length=-1, max_episode_steps=7)


def episodes(result, row=0):
    return pd.read_csv(result.path.parent / result.runs.folder[row] / "final_scores.csv")


def settings(result, row):
    return json.loads((result.path.parent / result.runs.folder[row] / "run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("env", "name", "steps"),
    [
        (Guess, "Guess", 5),
        ("study_envs:Guess", "Guess", 5),
        ("study_envs:Guess-v0", "Guess-v0", 5),
        (make_guess, "make_guess", 7),
        (partial(Guess, length=2), "Guess", 2),
        (partial(gym.make, "Guess-v0", length=2), "Guess", 2),
        (lambda: Guess(length=3), "Guess", 3),
        ({"Short": lambda: Guess(length=1)}, "Short", 1),
    ],
)
def test_an_env_is_an_id_a_class_or_a_function(tmp_path, env, name, steps):
    before = set(gym.registry)
    result = study(tmp_path, env)
    assert result.is_complete and list(result.runs.env) == [name] and set(episodes(result).steps) == {steps}
    assert result.runs.n_left_out[0] == 0 and name not in gym.registry.keys() - before


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Guess(), "an id, a class, or a function"),
        ([], "one env or more"),
        ([partial(Guess, length=1), partial(Guess, length=2)], "name them in a dict"),
        ({"../up": Guess}, "that of its files"),
        ({"CartPole-v1": Guess}, "id of a registered env"),
        (lambda: 3, "does not make a Gymnasium env"),
    ],
)
def test_what_is_no_env_is_refused(tmp_path, env, message):
    with pytest.raises(ValueError, match=message):
        study(tmp_path, env)
    assert not list(tmp_path.iterdir())


def test_a_lambda_takes_a_time_limit(tmp_path):
    result = study(tmp_path, lambda: Guess(length=9), env_kwargs={"max_episode_steps": 2})
    assert set(episodes(result).steps) == {2}


def test_a_changed_function_or_partial_is_another_task(tmp_path):
    for folder, first, second in [
        ("a", partial(Guess, delay=0), partial(Guess, delay=1e-9)),
        ("b", lambda: Guess(delay=0), lambda: Guess(delay=1e-9)),
    ]:
        study(tmp_path / folder, first)
        study(tmp_path / folder, first, dry_run=True)
        with pytest.raises(ValueError, match="no longer the task"):
            study(tmp_path / folder, second)


def test_several_envs_get_a_verdict_each_and_one_over_all_and_one_can_be_added(tmp_path):
    envs = {"Small": Guess, "Large": partial(Guess, prize=1000)}
    rates = {"sweep": {"learning_rate": [0, 0.05]}, "hyperparams": LEARNS | {"gradient_steps": 8, "gamma": 0}}
    options = {"seeds": 3, "n_timesteps": 96, "eval_episodes": 10, "conf_file": "plain", "verbose": False} | rates
    study(tmp_path, {"Small": Guess}, **options)
    result = study(tmp_path, envs, **options)
    verdicts = result.verdicts.query("measure == 'score'")
    assert list(verdicts.env) == ["All envs", "Small", "Large"]
    assert set(verdicts.question) == {"learning_rate=0.05 instead of 0"} and (verdicts.estimate > 0).all()
    assert list(result.summary.query("setting == 'learning_rate=0.05' and seeds == 3").score) == [5, 5000]
    assert list(pd.read_csv(tmp_path / "out/overall.csv").iqm)[1] == pytest.approx(1)
    with pytest.raises(ValueError, match="env: Small, Large there, Other here"):
        study(tmp_path, {"Other": Guess}, **options)


class Shifted(DoubleDQN):
    def __init__(self, *args, shift=0.0, **kwargs):
        self.shift = shift
        super().__init__(*args, **kwargs)

    def compute_target(self, batch, networks):
        return super().compute_target(batch, networks) + self.shift


def test_a_subclass_and_labelled_agents_run_on_their_own_settings(tmp_path):
    tables = dict(ALGOS), dict(VARIANTS)
    algos = ["vanilla_dqn", "ddqn", Shifted, Agent(Shifted, "Up <1000>", shift=1000), Agent("ddqn", gamma=0.25)]
    options = {"hyperparams": LEARNS, "n_timesteps": 32}
    result = study(tmp_path, algos=algos, **options)
    labels = ["Vanilla DQN", "Double DQN", "Shifted", "Up <1000>", "Double DQN, gamma=0.25"]
    assert list(result.summary.name[:5]) == labels and (dict(ALGOS), dict(VARIANTS)) == tables
    assert list(result.runs.mean_target_q > 500) == [False, False, False, True, False]
    assert [settings(result, row)["gamma"] for row in range(5)] == [0.5] * 4 + [0.25]
    questions = set(result.verdicts.question)
    assert {f"{label} instead of Double DQN" for label in labels[2:]} <= questions

    with pytest.raises(ValueError, match="the settings of up_1000"):
        study(tmp_path, algos=[Agent(Shifted, "Up <1000>", shift=5)], **options)
    edited = type("Shifted", (DoubleDQN,), {"__module__": "__main__"})
    with pytest.raises(ValueError, match="the code of shifted"):
        study(tmp_path, algos=[edited], seeds=2, **options)


def test_rainbow_shares_the_settings_and_keeps_its_other_defaults(tmp_path):
    result = study(tmp_path, algos=["dueling_ddqn", "rainbow"], hyperparams=LEARNS)
    model = RainbowDQN.load(tmp_path / "out/rainbow/Guess-v0_1/Guess-v0.zip")
    assert (model.gamma, model.prioritized_replay) == (0.5, True) and result.runs.overestimation.notna().all()
    assert result.verdicts.question[0] == "Rainbow instead of Dueling Double DQN"


class MyPPO(PPO):
    pass


def test_every_algorithm_that_takes_discrete_actions_plays_the_same_steps(tmp_path):
    own = [Agent(MyPPO, **SHORT_PPO), Agent("ppo_lstm", "LSTM", **SHORT_PPO), Agent("ars", "ARS", n_delta=2)]
    algos = ["ddqn", "dqn", "ppo", "a2c", Agent("trpo", "TRPO", n_steps=16, batch_size=16), *own]
    result = study(tmp_path, algos=algos, n_timesteps=None, hyperparams={"n_timesteps": 48}, n_evaluations=3)
    assert result.is_complete and result.runs.timesteps.between(48, 49).all()
    assert list(result.runs.n_updates[3:] > 0) == [True] * 5
    assert list(result.runs.overestimation.notna()) == [True, True] + [False] * 6
    assert list(result.summary.name[1:3]) == ["SB3 DQN (defaults)", "PPO (defaults)"]
    assert any("Made no update" in note and "PPO (defaults)" in note for note in result.notes)
    # One rollout of PPO outlasts the run, yet its curve has every point.
    assert list(pd.read_csv(tmp_path / "out/ppo/Guess-v0_1/evaluations.csv").timesteps) == [17, 33, 49]


def test_a_baseline_is_labelled_by_where_its_settings_came_from(tmp_path, capsys):
    result = study(tmp_path, ["CartPole-v1", Guess], algos=["ddqn", "a2c"])
    assert list(result.summary.query("algo == 'a2c'").name) == ["A2C (zoo settings)", "A2C (defaults)"]
    assert settings(result, 1)["n_envs"] == 8
    assert "A2C uses the zoo's settings on CartPole-v1, and its constructor's defaults else" in capsys.readouterr().out


def test_ppo_is_scored_by_its_own_actions(tmp_path):
    agent = Agent("ppo", "PPO", n_steps=64, batch_size=64, learning_rate=0.02, gamma=0)
    assert list(study(tmp_path, algos=[agent], n_timesteps=128, hyperparams=None).runs.score) == [5]


def test_baselines_alone_may_have_continuous_actions(tmp_path):
    result = study(tmp_path, "Pendulum-v1", algos=["sac"], eval_episodes=1, hyperparams=None)
    assert result.is_complete and result.summary.score.between(-2000, -100).all()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
        spaces.Dict({"board": spaces.Box(0, 255, (7, 7, 3), np.uint8), "turn": spaces.Discrete(2)}),
    ],
)
def test_baselines_take_the_observations_that_the_variants_do(tmp_path, space):
    assert study(tmp_path, partial(Observing, space=space), algos=["ddqn", Agent("ppo", **SHORT_PPO)]).is_complete


@pytest.mark.parametrize(
    ("masks", "space"),
    [
        ("method", spaces.Discrete(4)),
        ("observation", spaces.Discrete(4)),
        ("info", spaces.Discrete(4)),
        ("method", spaces.MultiDiscrete([3, 4])),
        ("method", spaces.MultiDiscrete([20, 20])),
        ("method", spaces.MultiBinary(3)),
    ],
)
def test_masks_are_obeyed_everywhere(tmp_path, masks, space):
    options = {"hyperparams": LEARNS | ({"use_masking": True} if masks == "info" else {}), "n_timesteps": 32}
    options |= {"algos": ["dueling_ddqn", Agent("maskable_ppo", **SHORT_PPO)], "eval_epsilon": 0.5, "n_evaluations": 2}
    result = study(tmp_path, partial(Strict, masks=masks, action_space=space), **options)
    assert result.is_complete and not result.notes and (result.runs.n_updates > 0).all()
    (fingerprint,) = json.loads((tmp_path / "out/task.json").read_text())["tasks"].values()
    assert len(fingerprint["rewards"]) == 6  # Its play went on to step 32.


def test_baselines_alone_take_masks_from_the_info(tmp_path):
    options = {"seeds": 1, "n_timesteps": 8, "eval_episodes": 2, "n_evaluations": 1, "jobs": 1, "out": tmp_path}
    algos = [Agent("maskable_ppo", **SHORT_PPO)]
    assert compare(partial(Strict, "info"), algos=algos, hyperparams={"use_masking": True}, **options).is_complete


@pytest.mark.parametrize("space", [spaces.Discrete(2, start=-9), spaces.MultiDiscrete([2, 2], start=[-4, -5])])
def test_baselines_play_actions_that_do_not_start_at_zero(tmp_path, space):
    algos = ["ddqn", Agent("ppo", **SHORT_PPO)] + [Agent("dqn", **LEARNS)] * (not space.shape)
    result = study(tmp_path, partial(Strict, None, space), algos=algos)
    assert result.is_complete and result.summary.score.between(-36, -28).all()


def test_a_label_stands_for_one_agent(tmp_path):
    with pytest.raises(ValueError, match="'Up!' and 'up' need labels that differ"):
        study(tmp_path, algos=[Agent("ddqn", "Up!", gamma=0.1), Agent("ddqn", "up", gamma=0.2)])
    study(tmp_path, algos=[Agent("ddqn", "Mine")])
    with pytest.raises(ValueError, match="another agent with the label 'Mine'"):
        study(tmp_path, algos=[Agent("dueling_ddqn", "Mine")])


class Lenient(Strict):
    def step(self, action):
        self.banned = np.array([-1])
        return super().step(action)


def test_an_agent_with_masks_joins_a_study_that_had_none(tmp_path):
    env, masked = partial(Lenient, "info"), Agent("ddqn", use_masking=True)
    study(tmp_path, env)
    assert study(tmp_path, env, algos=["ddqn", masked]).is_complete


def test_the_report_names_the_agents_that_cannot_use_masks(tmp_path):
    result = study(tmp_path, Lenient, algos=["ddqn", "dqn"])
    assert "SB3 DQN (defaults) trained and played without the action masks of Lenient." in result.notes


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(12)])
def test_actions_of_several_parts_and_the_success_rate(tmp_path, space, capsys):
    env, algos = partial(Strict, masks=None, action_space=space), ["ddqn", Agent("ppo", **SHORT_PPO)]
    result = study(tmp_path, env, algos=algos, measure="success_rate", eval_episodes=12, eval_epsilon=0.5)
    assert list(result.runs.success_rate) == [(episodes(result, row).score >= 6).mean() for row in (0, 1)]
    assert result.verdicts.estimate[0] == pytest.approx(result.runs.success_rate[0] - result.runs.success_rate[1])
    assert 0.8 < result.summary.success_rate[2] <= 1  # the random policy's
    assert "The verdicts will be on the success rate." in capsys.readouterr().err
    with pytest.raises(ValueError, match="measure: success_rate there, auc here"):
        study(tmp_path, env, algos=algos, measure="auc", eval_episodes=12, eval_epsilon=0.5)


def test_auc_is_the_curves_mean_and_cpu_time_leaves_out_waiting(tmp_path):
    result = study(tmp_path, env_kwargs={"delay": 0.002}, n_timesteps=128, n_evaluations=4, measure="auc")
    curve = pd.read_csv(tmp_path / "out/ddqn/Guess-v0_1/evaluations.csv").score
    run = result.runs.iloc[0]
    assert run.auc == pytest.approx(curve.mean()) and 0 < run.cpu_seconds < run.training_seconds - 0.2


class CutsItself(Guess):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, self.t == self.length, {}


def test_overestimation_in_an_env_that_truncates_itself_and_the_way_to_the_rest(tmp_path):
    result = study(tmp_path / "seen", CutsItself)
    assert list(result.verdicts.measure) == ["seen_overestimation"] and result.verdicts.estimate.notna().all()
    assert any("shows at 77% of its size" in note and "max_episode_steps:N" in note for note in result.notes)
    result = study(tmp_path / "whole", CutsItself, env_kwargs={"length": -1, "max_episode_steps": 5})
    assert list(result.verdicts.measure) == ["overestimation"] and result.runs.n_left_out[0] == 0


def test_the_estimate_counts_a_slow_envs_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "LONGEST_TRIAL", 2)
    # A clock that only the env moves: a tenth of a second for each step.
    clock = iter(np.arange(0, 10**4, 0.1))
    monkeypatch.setattr(time, "sleep", lambda _: monkeypatch.setattr(time, "perf_counter", partial(float, next(clock))))
    time.sleep(0)
    compare(partial(Guess, delay=1), n_timesteps=36_000, jobs=1, eval_episodes=1, dry_run=True, out=tmp_path)
    hours = re.search(r"Estimated time: about (\d+) h", capsys.readouterr().out)[1]
    assert hours == "20"  # runs of an hour each


def run_module(monkeypatch, command):
    _, _, module, *words = shlex.split(command)
    monkeypatch.setattr(sys, "argv", [module, *words])
    monkeypatch.delitem(sys.modules, module, raising=False)
    runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("n_evaluations", [1, 3])
def test_the_zoos_all_plots_gives_the_reports_scores(tmp_path, monkeypatch, capsys, n_evaluations):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    result = study(tmp_path, "CartPole-v1", seeds=2, eval_episodes=7, n_timesteps=48, n_evaluations=n_evaluations)
    options = f"-a ddqn -e CartPole-v1 -f {shlex.quote(str(tmp_path / 'out'))} -l study --no-display"
    run_module(monkeypatch, f"python -m rl_zoo3.plots.all_plots {options}")
    assert f"{result.runs.score.mean():.0f} +/- " in capsys.readouterr().out.rpartition("results_table")[2]


def test_a_command_is_printed_only_where_it_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Path(__file__).parent)
    for number, options in enumerate([{"env": Guess}, {"algos": [Shifted]}, {"env_kwargs": {"trouble": lambda: 0}}]):
        study(tmp_path / str(number), **options)
        assert "enjoy" not in capsys.readouterr().out + (tmp_path / f"{number}/out/report.html").read_text()
    study(tmp_path / "my runs", algos=[Shifted, "a2c"])
    (command,) = re.findall("To watch an agent: (.*)", capsys.readouterr().out)
    assert command.endswith("--no-render --gym-packages study_envs")
    run_module(monkeypatch, command)
    assert "Mean episode length: 5.00" in capsys.readouterr().out


def test_the_command_line_takes_classes_several_envs_and_labelled_agents(tmp_path):
    words = f"""compare --env study_envs:Guess study_envs:Strict --algos ddqn {__name__}:Shifted
        --agent "Far sight" ddqn gamma:0.999 --seeds 1 -n 16 --eval-episodes 1 --n-evaluations 1 --jobs 1 --out"""
    assert main([*shlex.split(words), str(tmp_path)]) == 0
    result = report(tmp_path, verbose=False)
    assert list(result.overall.name) == ["Double DQN", "Shifted", "Far sight"]
    assert settings(result, 5)["gamma"] == 0.999 and result.runs.folder[5] == "far_sight/Strict_1"


SCRIPT = """
import gymnasium as gym
from sb3_double_dueling import DoubleDQN
from sb3_double_dueling.study import compare, report
from sb3_double_dueling.study.reporting import output

output.draw_figures = lambda results: []

class Pole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=9))

class Mine(DoubleDQN):
    def compute_target(self, batch, networks):
        return super().compute_target(batch, networks) * 0 + 7

small = dict(n_timesteps=3000, eval_episodes=2, n_evaluations=2, jobs=1, checkpoint_seconds=0, verbose=False)
result = compare(Pole, algos=[Mine], seeds=1, **small)
assert list(result.runs.mean_target_q) == [7], result.runs.error.tolist()
compare(Pole, algos=[Mine], seeds=2, dry_run=True, **small)  # finds no change in either class
"""


def test_a_scripts_own_env_and_subclass_reach_real_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert "not written" not in (tmp_path / "studies/Pole/mine/Pole_1/run.log").read_text()
