"""What users stored with release 0.1.0 opens whole, and goes on. Only public names are used."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch as th
from released import runs
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import sb3_double_dueling as dd
from sb3_double_dueling.cli import main
from sb3_double_dueling.study import compare, report


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """What the release recorded of its files, which now lie in the current folder."""
    shutil.unpack_archive(Path(runs.__file__).with_name("files.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same(found, recorded, where=""):
    if isinstance(recorded, dict):
        assert found.keys() == recorded.keys(), where
        for key in recorded:
            assert_same(found[key], recorded[key], f"{where}/{key}")
    elif recorded is None or isinstance(recorded, str | bool):
        assert found == recorded, where
    else:
        np.testing.assert_allclose(found, recorded, rtol=1e-4, atol=1e-5, err_msg=where)


def assert_continues(log, before, last_step):
    """The log still has its rows, and goes on from them with no row twice."""
    after = pd.read_csv(log)
    pd.testing.assert_frame_equal(after[before.columns][: len(before)], before, check_dtype=False)
    assert after.timesteps.is_monotonic_increasing and not after.filter(["timesteps", "updates"]).duplicated().any()
    assert after.timesteps.iloc[-1] == last_step


def rows_up_to(log, step):
    return pd.read_csv(log).query(f"timesteps <= {step}")


def monitored_scores(log):
    return pd.read_csv(log, skiprows=1).r.tolist()


@pytest.mark.parametrize("name", runs.MODELS)
def test_a_model_and_its_replay_open_and_go_on(name, expected):
    variant, _, make_env, *_ = runs.MODELS[name]
    model = getattr(dd, variant).load(f"models/{name}.zip", make_env())
    model.load_replay_buffer(f"models/{name}.pkl")
    assert isinstance(model.replay_buffer, dd.CompactReplayBuffer)
    found = runs.run_contents(model) | {"sample": runs.sample_contents(model.replay_buffer)}

    model.learn(runs.MORE_STEPS, reset_num_timesteps=False)
    assert_same(found | {"continued": runs.counters(model)}, expected[name])
    q = model.predict_q(runs.probe(model.observation_space))
    assert not np.array_equal(q, found["model"]["q"])

    model.save("again.zip")
    model.save_replay_buffer("again.pkl")
    again = type(model).load("again.zip", make_env())
    again.load_replay_buffer("again.pkl")
    assert_same(runs.run_contents(again), runs.run_contents(model))


@pytest.mark.parametrize("name", runs.MODELS)
def test_stock_dqn_opens_a_model_and_its_policy(name, expected):
    policies = [DQN.load(f"models/{name}.zip", n_steps=1).policy]  # SB3 has no n-step returns for a Dict
    if runs.MODELS[name][1] != "CnnPolicy":  # left out for their size
        policies.append(type(policies[0]).load(f"models/{name}.pth"))
    for policy in policies:
        with th.no_grad():
            q = policy.q_net(policy.obs_to_tensor(runs.probe(policy.observation_space))[0])
        assert_same(q.tolist(), expected[name]["model"]["q"])


def test_a_checkpoint_opens_and_goes_on(expected):
    folder, step, total = Path("checkpoint"), runs.CHECKPOINT_STEP, runs.CHECKPOINT_TOTAL
    logs = {log: pd.read_csv(log) for log in (folder / "target_q.csv", folder / "overestimation.csv")}
    scores, progress = monitored_scores(folder / "1.monitor.csv"), pd.read_csv(folder / "progress.csv")
    assert dd.latest_checkpoint(folder) == step

    model = dd.load_checkpoint(folder, runs.normalized_env(folder))
    assert_same(runs.run_contents(model), expected["checkpoint"])

    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(total - step, runs.callbacks(folder), reset_num_timesteps=False)
    for log, before in logs.items():
        assert_continues(log, before, total)
    assert monitored_scores(folder / "1.monitor.csv")[: len(scores)] == scores
    pd.testing.assert_frame_equal(
        pd.read_csv(folder / "progress.csv")[progress.columns][: len(progress)], progress, check_dtype=False
    )
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [50, 100, 150, 200]
    assert dd.load_checkpoint(folder, runs.normalized_env(folder)).num_timesteps == total
    # The release's checkpoints count as this run's, so they make way for the new ones.
    assert {path.name for path in folder.glob("*_steps.zip")} == {"rl_model_184_steps.zip", "rl_model_240_steps.zip"}


def test_a_killed_zoo_run_opens_and_is_resumed(expected):
    run = Path(runs.ZOO_RUN)
    assert_same(runs.run_contents(dd.load_checkpoint(run, make_vec_env("CartPole-v1"))), expected["zoo"])
    before = rows_up_to(run / "target_q.csv", expected["zoo"]["model"]["num_timesteps"])

    assert main(["resume", str(run)]) == 0
    model = dd.DoubleDQN.load(run / "CartPole-v1.zip")
    # Half an update for each step, from the rollout in which learning starts.
    assert (model.num_timesteps, model._n_updates) == (runs.ZOO_TOTAL, (runs.ZOO_TOTAL - 992) // 2)
    assert_continues(run / "target_q.csv", before, runs.ZOO_TOTAL)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == list(range(700, runs.ZOO_TOTAL, 700))
    # CartPole pays 1 a step. Only the episodes in progress at the checkpoint and at the end are missing.
    assert runs.ZOO_TOTAL - 1000 < sum(monitored_scores(run / "0.monitor.csv")) <= runs.ZOO_TOTAL


def test_a_study_keeps_the_shipped_settings_that_it_began_with(expected, capsys):
    path = Path("study/study.json")
    content = json.loads(path.read_text())
    content["settings"][""]["exploration_fraction"] = 0.625  # as if that had been shipped then
    del content["settings"][""]["n_steps"]  # and this had not
    path.write_text(json.dumps(content))
    compare(**runs.STUDY | {"n_timesteps": None}, dry_run=True)
    plan = capsys.readouterr().out
    assert "exploration_fraction: 0.625" in plan and "pixel_norm: False" in plan and "n_steps" not in plan
    for change in ({"conf_file": "plain"}, {"hyperparams": {}}):
        with pytest.raises(ValueError, match="other settings"):
            compare(**runs.STUDY | change, dry_run=True)


def test_a_half_finished_study_is_reported_and_finished(expected):
    finished, interrupted, recorded = Path(runs.FINISHED), Path(runs.INTERRUPTED), expected["study"]
    agent = dd.DuelingDoubleDQN.load(finished / "CartPole-v1.zip")
    assert_same(runs.model_contents(agent), recorded["finished"])
    checkpoint = dd.load_checkpoint(interrupted, make_vec_env("CartPole-v1"))
    assert_same(runs.run_contents(checkpoint), recorded["interrupted"])
    before = rows_up_to(interrupted / "target_q.csv", checkpoint.num_timesteps)
    kept = {path: path.read_bytes() for path in [*finished.glob("*.csv"), finished / "CartPole-v1.zip"]}
    score = pd.read_csv(finished / "final_scores.csv").score.mean()

    half = report("study", verbose=False)
    assert not half.is_complete
    assert half.runs.score[0] == score and half.runs.score[1:].isna().all()

    whole = compare(**runs.STUDY, verbose=False)
    assert whole.is_complete and whole.runs.seed.tolist() == [1, 2, 3]
    assert whole.runs.score[0] == score and whole.runs.score.notna().all()
    assert whole.runs.continued_from.tolist() == [0, checkpoint.num_timesteps, 0]
    assert {path: path.read_bytes() for path in kept} == kept
    assert_continues(interrupted / "target_q.csv", before, runs.STUDY["n_timesteps"])
    assert pd.read_csv(interrupted / "evaluations.csv").timesteps.tolist() == [5008, 10_000, 15_008, 20_000]
    assert Path(runs.PENDING, "CartPole-v1.zip").exists()
