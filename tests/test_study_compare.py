"""The command, with real worker processes."""

import json
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
import study_envs  # noqa: F401  (registers Guess-v0)

from sb3_double_dueling import DoubleDQN, DuelingDQN
from sb3_double_dueling.cli import main
from sb3_double_dueling.study import compare
from sb3_double_dueling.study.reporting import output
from sb3_double_dueling.study.running import estimate, scoring
from sb3_double_dueling.study.running.envs import find_envs, human_scale
from sb3_double_dueling.study.running.experiments import build_experiments
from sb3_double_dueling.study.running.options import Options
from sb3_double_dueling.study.running.run import run_job
from sb3_double_dueling.study.running.worker import Worker

TESTS = Path(__file__).parent
SETTINGS = """
Guess-v0:
  n_timesteps: 1024
  policy_kwargs: dict(net_arch=[8])
  learning_starts: 50
  learning_rate: 2e-2
  gamma: 0.5
  train_freq: 256
  gradient_steps: 64
  normalize: true
  env_kwargs: {prize: 10}
"""


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(output, "draw_figures", lambda results: [])
    monkeypatch.setattr(estimate, "TRIAL_SECONDS", 0)


def arguments(folder, extra=""):
    (folder / "settings.yml").write_text(SETTINGS)
    fixed = "compare --env Guess-v0 --gym-packages study_envs --eval-episodes 12 --n-evaluations 2 --jobs 1"
    return [
        *fixed.split(),
        "--conf-file",
        str(folder / "settings.yml"),
        "--out",
        str(folder / "out"),
        *shlex.split(extra),
    ]


def record(run):
    return json.loads((run / "run.json").read_text())


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


SWEEP = "--sweep target_update_interval=10,100,1e3 --train-seeds 7"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One whole study, figures included. Gives the folder around it."""
    folder = tmp_path_factory.mktemp("study")
    assert main(arguments(folder, f"{SWEEP} --algos ddqn,dueling_dqn dqn qrdqn -n 1024")) == 0
    return folder


def test_scores_are_in_the_envs_own_units_and_q_in_the_trained_ones(study):
    runs = pd.read_csv(study / "out/runs.csv")
    assert (len(runs), set(runs.status), set(runs.n_episodes)) == (3 * 2 + 2, {"finished"}, {12})
    learned = runs[runs.setting == "target_update_interval=10"]
    assert list(learned.score) == [50] * 2
    # Rewards of 10 are normalized to about 1.3.
    assert learned.true_return.between(1, 3).all() and learned.overestimation.abs().max() < 1
    for run in learned.itertuples():
        model = DoubleDQN if run.algo == "ddqn" else DuelingDQN
        assert run.cumulative_reward == model.load(study / "out" / run.folder / "Guess-v0.zip").cumulative_reward
    assert learned.mean_target_q.between(0, 3).all()
    summary = pd.read_csv(study / "out/summary.csv").set_index("name")
    assert summary.score["Random policy"].iloc[0] == pytest.approx(25, abs=10)
    assert summary.n_parameters["Double DQN"].iloc[0] == 2 * 8 + 8 + 8 * 2 + 2
    assert len(list((study / "out/figures").iterdir())) == 16


def test_it_says_which_sweep_settings_are_the_same_experiment(study):
    page = (study / "out/report.html").read_text(encoding="utf-8")
    assert "<li>target_update_interval=10 and target_update_interval=100 gave identical weights" in page
    assert page.count("are the same experiment") == 1


def test_baselines_keep_the_zoos_settings_but_play_the_same_env(study):
    settings = record(study / "out/qrdqn/Guess-v0_1")["settings"]
    assert settings == {"policy": "MlpPolicy", "n_timesteps": 1024, "env_kwargs": {"prize": 10}}


def run_zoo(monkeypatch, module, *options):
    common = ["--algo", "ddqn", "--env", "Guess-v0", "--gym-packages", "study_envs"]
    monkeypatch.setattr(sys, "argv", [module, *common, *map(str, options)])
    monkeypatch.delitem(sys.modules, module, raising=False)
    runpy.run_module(module, run_name="__main__")


def test_a_run_is_the_zoos_own_and_enjoy_replays_it(study, tmp_path, monkeypatch, capsys):
    folder = study / "out/target_update_interval=10"
    run_zoo(monkeypatch, "rl_zoo3.enjoy", "-f", folder, "--exp-id", 1, "--no-render", "-n", 10)
    assert "Mean reward: 50.00" in capsys.readouterr().out

    options = "--seed 7 --eval-freq -1 --hyperparams target_update_interval:10"
    run_zoo(monkeypatch, "rl_zoo3.train", "-f", tmp_path, "--conf-file", study / "settings.yml", *options.split())
    ours, zoos = (DoubleDQN.load(root / "ddqn/Guess-v0_1/Guess-v0.zip") for root in (folder, tmp_path))
    assert np.array_equal(ours.q_net.parameters_to_vector(), zoos.q_net.parameters_to_vector())
    run = record(folder / "ddqn/Guess-v0_1")
    assert (run["seed"], run["settings"]["gamma"], run["versions"]["gymnasium"]) == (7, 0.5, gym.__version__)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"{SWEEP} --hyperparams gamma:0.9", "gamma: 0.5 there, 0.9 here"),
        (f"{SWEEP} -n 2000", "n_timesteps: 1024 there, 2000 here"),
        (f"{SWEEP} --eval-epsilon 0.1", "eval_epsilon"),
        (f"{SWEEP} --env-kwargs prize:1", "env_kwargs"),
        (f"{SWEEP} --test-seeds 1", "test_seeds"),
        ("--sweep target_update_interval=10", "sweep:"),
    ],
)
def test_other_settings_are_refused(study, capsys, change, message):
    before = snapshot(study / "out")
    assert main(arguments(study, f"{change} --algos ddqn")) == 2
    assert message in capsys.readouterr().err
    assert snapshot(study / "out") == before


@pytest.mark.posix
def test_failures_stop_nothing_and_the_same_command_goes_on(tmp_path, capsys):
    trouble = tmp_path / "trouble"
    trouble.touch()
    command = arguments(tmp_path, f"--test-seeds 5 6 --env-kwargs {shlex.quote(f'trouble:{str(trouble)!r}')}")
    assert main([*command, "--algos", "ddqn", "--seeds", "4"]) == 1
    runs = pd.read_csv(tmp_path / "out/runs.csv")
    assert list(runs.status) == ["finished", "failed", "failed", "finished"]
    assert "the <simulator> broke" in runs.error[1] and "SIGKILL" in runs.error[2]
    assert "Double DQN, seed 2. RuntimeError" in capsys.readouterr().out
    assert "Traceback" in (tmp_path / "out/ddqn/Guess-v0_2/run.log").read_text()
    first = tmp_path / "out/ddqn/Guess-v0_1"
    assert pd.read_csv(first / "final_scores.csv").test_seed.value_counts().to_dict() == {5: 12, 6: 12}

    trouble.unlink()
    before = snapshot(first)
    assert main([*command, "--algos", "ddqn", "vanilla_dqn", "--seeds", "5"]) == 0
    runs = pd.read_csv(tmp_path / "out/runs.csv")
    assert (len(runs), set(runs.status), runs.n_failures.sum()) == (10, {"finished"}, 2)
    assert snapshot(first) == before


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.posix
@pytest.mark.parametrize(
    "name", ["SIGKILL", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SIGTERM", "SIGINT"))]
)
def test_a_killed_run_continues_from_its_checkpoint(tmp_path, capsys, name):
    how = signal.Signals[name]
    options = "--algos dueling_ddqn --seeds 1 --env-kwargs delay:0.002 --hyperparams train_freq:8 gradient_steps:8"
    # Only a kill needs the regular checkpoints.
    command = arguments(tmp_path, options + " --checkpoint-seconds 0.1" * (how == signal.SIGKILL))
    run = tmp_path / "out/dueling_ddqn/Guess-v0_1"
    # The env's module is found in the current folder.
    with subprocess.Popen([sys.executable, "-m", "sb3_double_dueling", *command], cwd=TESTS) as process:
        try:
            wait_for(lambda: (tmp_path / "out/study.json").exists(), process)
            assert main(command) == 2
            assert "Another process is running the study" in capsys.readouterr().err
            if how == signal.SIGKILL:
                wait_for(lambda: any(run.glob("rl_model_*_steps.zip")), process)
            else:
                monitor = run / "0.monitor.csv"
                wait_for(lambda: monitor.exists() and monitor.read_text().count("\n") > 30, process)
            workers = psutil.Process(process.pid).children()
            process.send_signal(how)
            assert process.wait(60) == (-how if how == signal.SIGKILL else 130)
        finally:
            process.kill()
    for worker in psutil.wait_procs(workers, timeout=1)[1]:
        assert worker.status() == psutil.STATUS_ZOMBIE

    assert main(command) == 0
    result = record(run)
    assert result["timesteps"] == 1024 and 0 == result["started_from"][0] < result["started_from"][1] < 1024
    assert list(pd.read_csv(run / "evaluations.csv").timesteps) == [512, 1024]
    training = pd.read_csv(run / "training.csv")
    assert len(training) == 200 and training.timesteps.diff().max() == 6
    assert training.score_sum.sum() == pd.read_csv(run / "0.monitor.csv", skiprows=1).r.sum()
    assert pd.read_csv(run / "target_q.csv").updates.diff().dropna().between(1, 100).all()
    assert not list(run.glob("rl_model*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env LunarLander-v2", "Use 'LunarLander-v3'"),
        ("--env SpaceInvaders-v5", "Use 'ALE/SpaceInvaders-v5'"),
        ("--env cartpole", "Use 'CartPole-v1'"),
        ("--env LunarLandr-v3", "Did you mean 'LunarLander-v3'"),
        ("--env Pendulum-v1", "For continuous actions use"),
        ("--gym-packages no_such_envs", "'no_such_envs' cannot be imported"),
        ("--gym-packages ./my_envs.py", "'./my_envs.py' cannot be imported"),
        ("--env-kwargs gravty:1", "gravty"),
        ("--algos PPO", "there is no 'PPO'. Did you mean 'ppo'?"),
        ("--algos sac", "only supports"),
        ("--algos maskable_ppo", "the env has no action masks"),
        ("--algos ddqn ddqn", "lists ddqn twice"),
        ("--algos ddqn sb3_double_dueling:DoubleDQN", "lists Double DQN twice"),
        ("--algos study_envs:Guess", "is not an algorithm"),
        ("--algos study_envs:Nothing", "cannot be imported"),
        ("--agent ppo", "takes a label, an algorithm"),
        ("--agent Long ppo n_timesteps:5", "same task for the same steps"),
        ("--agent Long ppo n_stepz:5", "n_stepz"),
        ("--agent Near ddqn gamma:0.5 --sweep gamma=0.8,0.9", "'gamma' is set twice"),
        ("--algos ddqn ppo --sweep n_timesteps=100,200", "cannot join a sweep of n_timesteps"),
        ("--measure success_rate", "needs 'is_success'"),
        ("--env study_envs:Gues", "'study_envs:Gues' cannot be imported"),
        ("--env study_envs.py:Guess", "not a file's"),
        ("--env study_envs:Path", "must inherit from the gymnasium.Env"),
        ("--env CartPole-v1 CartPole-v1", "each with its own name"),
        ("--algos dqn --hyperparams gamma:0.9", "vanilla_dqn is the DQN that takes them"),
        ("--hyperparams gama:0.9", "Did you mean 'gamma'"),
        ("--hyperparams gamma:0.9 gamma:0.8", "'gamma' twice"),
        ("--sweep gamma=0.9,1.5", "with gamma=1.5"),
        ("--sweep loss=huber,l3", "'l3'"),
        ("--sweep batch_size=10,1e1", "lists 10 twice"),
        ("--sweep gamma=0.9,0.99 --hyperparams gamma:0.5", "'gamma' is set twice"),
        ("--conf-file plian", "Shipped settings"),
        ("--seeds 0", "`seeds` must be"),
        ("--seeds 9999", "39,996 runs"),
        ("--train-seeds 1 1", "lists 1 twice"),
        ("--train-seeds 4294967296", "from 0 to"),
        ("-n 0.5", "`n_timesteps` must be"),
        ("--eval-epsilon nan", "eval_epsilon must be"),
        ("--jobs 0", "`jobs` must be"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, capsys, options, message):
    env = [] if "--env " in options else ["--env", "CartPole-v1"]
    assert main(["compare", *env, "--out", str(tmp_path / "out"), *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_ray_address_where_nothing_listens(tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match="Cannot connect to a Ray cluster"):
            compare("CartPole-v1", algos=["ddqn"], out=tmp_path, ray_address=f"127.0.0.1:{own.getsockname()[1]}")
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "ddqn/CartPole-v1_1").mkdir(parents=True)
    with pytest.raises(ValueError, match="is not a study"):
        compare("CartPole-v1", out=tmp_path)


def test_a_dry_run_shows_the_defaults_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep = "policy_kwargs=dict(net_arch=[4,4]),dict(activation_fn=nn.Tanh)"
    assert main(["compare", "--env", "CartPole-v1", "--dry-run", "--sweep", sweep]) == 0
    out = capsys.readouterr().out
    assert "40 of 40 runs to do" in out and "eval_episodes: 100" in out and "[4, 4]" in out
    assert not list(tmp_path.iterdir())


def test_help_and_bad_arguments_load_no_torch():
    script = """
import sys
from sb3_double_dueling.cli import main
for words in ["--help", "compare --env LunarLander-v2", "compare --env A --seeds 0", "report .", "resume x"]:
    try:
        print(main(words.split()))
    except SystemExit as exit:
        print(exit.code)
assert not {"torch", "ray", "matplotlib", "pandas"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split()[-5:] == ["0", "2", "2", "2", "2"]


def test_resume_points_a_study_to_compare(study, capsys):
    assert main(["resume", str(study / "out")]) == 2
    assert "`compare` command continues" in capsys.readouterr().err


def job_for(env, algo="ddqn", eval_episodes=3, hyperparams=None, env_kwargs=None):
    given = {"hyperparams": hyperparams or {}, "env_kwargs": env_kwargs or {}, "eval_episodes": eval_episodes}
    options = Options(
        n_envs=1, algos=[algo], seeds=1, n_timesteps=1000, sweep={}, conf_file="plain", gym_packages=[],
        measure="score", eval_epsilon=None, test_seeds=None, n_evaluations=1, device="cpu", checkpoint_seconds=60,
        **given,
    )  # fmt: skip
    return build_experiments(find_envs(env, [], {}), options, {})[0].jobs[0]


@pytest.mark.slow
def test_atari_references_are_whole_unclipped_games():
    job = job_for("SpaceInvadersNoFrameskip-v4")
    with job.scratch_experiment() as (manager, model, _):
        scores = scoring.Scorer(job, manager, model).references()
    assert list(scores) == ["Random policy", "Always FIRE"]
    assert [row["score"] for row in scores["Always FIRE"]] == [285] * 3
    assert job.eval_epsilon == 0.01
    assert human_scale(job.spec) == {"random": 148.0, "human": 1668.7}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:An evaluation episode")
def test_constant_actions_are_chosen_on_the_start_of_a_game_and_scored_on_all_of_it(monkeypatch):
    monkeypatch.setattr(scoring, "TRIAL_STEPS", 100)
    job, steps = job_for("SpaceInvadersNoFrameskip-v4", eval_episodes=1), []
    with job.scratch_experiment() as (manager, model, _):
        scorer = scoring.Scorer(job, manager, model)
        scorer.on_step = lambda: steps.append(1)
        (random_game,), (constant_game,) = scorer.references().values()
    assert constant_game["steps"] > 100
    assert not constant_game["capped"]
    assert len(steps) == random_game["steps"] + constant_game["steps"] + 6 * 2 * 100


def test_a_baseline_plays_atari_at_four_frames_a_step():
    with job_for("ALE/Pong-v5", "dqn").scratch_experiment() as (_, model, _):
        model.env.reset()
        first, second = (model.env.step([0])[3][0]["frame_number"] for _ in range(2))
    assert second - first == 4


def test_the_score_is_unclipped_when_a_wrapper_ends_the_episode():
    wrappers = [
        "stable_baselines3.common.atari_wrappers.ClipRewardEnv",
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}},
    ]
    job = job_for("Guess-v0", hyperparams={"env_wrapper": wrappers}, env_kwargs={"prize": 10})
    with job.scratch_experiment() as (manager, model, _):
        model.predict_q = lambda observations: observations
        assert [row["score"] for row in scoring.Scorer(job, manager, model).final_episodes()] == [30] * 3


class KeepsItsOwnRewards(gym.Wrapper):
    rewards = (-1.0,)


def test_the_score_ignores_a_wrappers_own_list_of_rewards():
    job = job_for("Guess-v0", hyperparams={"env_wrapper": f"{__name__}.KeepsItsOwnRewards"})
    with job.scratch_experiment() as (manager, model, _):
        model.predict_q = lambda observations: observations
        assert [row["score"] for row in scoring.Scorer(job, manager, model).final_episodes()] == [5] * 3


def test_the_training_curve_counts_episodes_that_a_wrapper_ends(tmp_path):
    wrapper = [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 20}}]
    job = job_for("CartPole-v1", hyperparams={"env_wrapper": wrapper, "learning_starts": 1000})
    run_job(job, tmp_path, lambda event: True)
    # CartPole pays 1 a step, so the scores add up to all the steps but those of the last episode.
    assert 980 < pd.read_csv(tmp_path / "training.csv").score_sum.sum() <= 1000


def test_the_training_curve_has_whole_atari_games(tmp_path):
    job = job_for("ALE/Breakout-v5", eval_episodes=1, env_kwargs={"max_num_frames_per_episode": 1000})
    run_job(job, tmp_path, lambda event: True)
    games = pd.concat(pd.read_csv(path, skiprows=1) for path in tmp_path.glob("*.monitor.csv"))
    totals = pd.read_csv(tmp_path / "training.csv").sum()
    assert (totals.n_episodes, totals.score_sum) == (len(games), games.r.sum()) and len(games) > 0


def test_a_sweep_of_envs_cannot_join_baselines_that_played_another(tmp_path, capsys):
    common = ["compare", "--env", "Guess-v0", "--seeds", "1", "-n", "8", "--out", str(tmp_path), "--jobs", "1"]
    common += ["--gym-packages", "study_envs"]
    assert main([*common, "--algos", "dqn"]) == 0
    for algo in ("ddqn", "dqn"):
        assert main([*common, "--algos", algo, "--sweep", "env_kwargs=dict(prize=10),dict(prize=20)"]) == 2
        assert "env_kwargs: {} there, {'prize': 10} here" in capsys.readouterr().err


def test_env_kwargs_add_to_the_files_and_wrappers_in_a_bad_order_are_refused_first(tmp_path, capsys):
    assert main(arguments(tmp_path, "--algos ddqn --env-kwargs max_episode_steps:4 --dry-run")) == 0
    assert "env_kwargs: {'prize': 10, 'max_episode_steps': 4}" in capsys.readouterr().out
    assert main(arguments(tmp_path, "--algos ddqn --hyperparams frame_stack:2")) == 2
    assert "VecNormalize must be outside" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_python_that_prints_as_it_starts_can_be_a_worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome\\nto the cluster', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Worker()) as worker:
        assert worker.start(b"not a job", tmp_path / "run").is_last
