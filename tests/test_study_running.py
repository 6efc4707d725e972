"""What a study does with files, devices, endless episodes and requests to stop."""

import errno
import importlib.util
import itertools
import subprocess
import sys
import threading
import time
from dataclasses import replace

import cloudpickle
import pandas as pd
import pytest
import torch as th
from test_study_compare import job_for, record
from test_study_task import InProcess, quick, study  # noqa: F401

from sb3_double_dueling import latest_checkpoint
from sb3_double_dueling.cli import main
from sb3_double_dueling.common import shell
from sb3_double_dueling.study import compare, comparison
from sb3_double_dueling.study.reporting import output
from sb3_double_dueling.study.running import experiments, recorder, scheduler, scoring
from sb3_double_dueling.study.running.events import Event, Stopped
from sb3_double_dueling.study.running.run import run_job


def test_a_run_that_starts_again_leaves_the_users_files(tmp_path):
    job = job_for("Guess-v0", hyperparams={"learning_starts": 1000})
    with pytest.raises(Stopped):
        run_job(job_for("Guess-v0", "dqn"), tmp_path, lambda _: False)
    (tmp_path / "videos").mkdir()
    mine = [tmp_path / "notes.txt", tmp_path / "videos/first.mp4", tmp_path / "Guess-v0/notes.txt"]
    for path in mine:
        path.write_text("mine")
    run_job(job, tmp_path, lambda event: True)
    assert record(tmp_path)["status"] == "finished" and all(path.read_text() == "mine" for path in mine)


def test_a_zoo_run_in_the_place_of_a_new_seed_is_left_alone(tmp_path):
    runs = study(tmp_path).runs
    assert (runs.device[0], runs.engine[0]) == ("cpu", "dense")
    theirs = tmp_path / "out/ddqn/Guess-v0_2/Guess-v0.zip"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(ValueError, match="did not write"):
        study(tmp_path, seeds=2)
    assert theirs.read_text() == "mine"


def test_a_full_disk_after_training_is_not_called_bad_input(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(output, "write_text", full)
    words = "compare --env Guess-v0 --algos ddqn --seeds 1 -n 16 --eval-episodes 1 --n-evaluations 1 --jobs 1 --out"
    assert main([*words.split(), str(tmp_path)]) == main(["report", str(tmp_path)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert record(tmp_path / "ddqn/Guess-v0_1")["status"] == "finished"


@pytest.mark.parametrize(("limit", "cap"), [(-1, 30), (None, 30), (10**9, 60), (45, None), (60, None)])
def test_every_evaluation_is_capped_and_says_so(tmp_path, monkeypatch, limit, cap):
    monkeypatch.setattr(scoring, "STEP_CAP", 30)
    monkeypatch.setattr(scoring, "LONGEST_EPISODE", 60)
    result = study(tmp_path, env_kwargs={"length": -1, "max_episode_steps": limit}, n_evaluations=2, n_timesteps=32)
    assert set(pd.read_csv(tmp_path / "out/ddqn/Guess-v0_1/final_scores.csv").steps) == {cap or limit}
    said = [note for note in result.notes if "stopped episodes" in note]
    assert len(said) == bool(cap)
    assert all(f"after {cap} steps: 2 of 2 final episodes, and 4 in the curves" in note for note in said)


def test_a_run_told_to_stop_during_an_evaluation_checkpoints_at_once_and_repeats_it(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "PROGRESS_SECONDS", 0)
    job = replace(job_for("Guess-v0", hyperparams={"learning_starts": 1000}), n_evaluations=2)
    is_evaluating = threading.Event()
    curve_point = scoring.Scorer.curve_point

    def watched(scorer):
        is_evaluating.set()
        return curve_point(scorer)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(scoring.Scorer, "curve_point", watched)
        patch.setattr(scoring, "measure_overestimation", lambda *_, **__: pytest.fail("The evaluation went on"))
        run_job(job, tmp_path, lambda event: not is_evaluating.is_set())
    assert 500 <= latest_checkpoint(tmp_path) < 520
    run_job(job, tmp_path, lambda event: True)
    assert list(pd.read_csv(tmp_path / "evaluations.csv").timesteps // 100) == [5, 10]


@pytest.mark.parametrize(
    "options",
    [
        {"eval_episodes": 10**9},
        {"eval_episodes": 50_000, "test_seeds": [1, 2, 3]},
        {"n_evaluations": 10**9},
        {"n_timesteps": 1e30},
        {"jobs": 10**6},
        {"seeds": range(10**12)},
        {"test_seeds": itertools.count()},
        {"sweep": {"batch_size": range(1, 10**12)}},
    ],
)
def test_input_past_a_limit_is_refused_with_the_limit(tmp_path, options):
    with pytest.raises(ValueError, match=rf"{next(iter(options))}.*,000"):
        compare("Guess-v0", out=tmp_path, dry_run=True, **options)


def test_only_two_workers_open_the_gpu_and_the_others_keep_the_cores_busy(tmp_path, monkeypatch):
    checked, used = experiments._checked, []

    def with_a_gpu_for_the_baseline(job, *config):
        job = checked(job, *config)
        return replace(job, device="cuda") if job.agent.name == "dqn" else job

    class Idle(InProcess):
        def start(self, job, folder):
            used.append((self, cloudpickle.loads(job).device))
            time.sleep(0.05)
            return Event(1, is_last=True)

    monkeypatch.setattr(experiments, "_checked", with_a_gpu_for_the_baseline)
    monkeypatch.setattr(comparison, "Worker", Idle)
    monkeypatch.setattr(comparison, "_capacity", lambda plan: 6)
    study(tmp_path, algos=["ddqn", "dqn"], seeds=8, jobs=None, verbose=False)
    assert sorted(device for _, device in used) == ["cpu"] * 9 + ["cuda"] * 8
    assert len({worker for worker, device in used if device == "cuda"}) <= 2 < len({worker for worker, _ in used})


def test_planning_and_scoring_seed_no_other_device(tmp_path, monkeypatch):
    job = job_for("Guess-v0")
    with job.scratch_experiment() as (manager, model, _):
        seeds = []
        monkeypatch.setattr(th.cuda, "manual_seed_all", seeds.append)
        state = th.get_rng_state()
        scoring.Scorer(job, manager, model).curve_point()
    study(tmp_path, dry_run=True)
    assert not seeds and th.equal(state, th.get_rng_state())


def test_waiting_for_workers_never_blocks_ctrl_c_on_windows(tmp_path, monkeypatch):
    timeouts, wait = [], scheduler.wait
    monkeypatch.setattr(scheduler, "wait", lambda *args, **kw: timeouts.append(kw.get("timeout")) or wait(*args, **kw))
    study(tmp_path)
    assert timeouts and all(timeout and timeout < 1 for timeout in timeouts)


def test_commands_are_quoted_for_the_platform(monkeypatch):
    for platform, line in {"win32": r'run "C:\my runs"', "linux": r"run 'C:\my runs'"}.items():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            assert shell.join(["run", r"C:\my runs"]) == line


def test_a_traceback_reaches_the_log_when_the_consoles_streams_break(tmp_path):
    script = """
import sys, types
from sb3_double_dueling.study.running import worker
sys.stdout = sys.stderr = types.SimpleNamespace(reconfigure=lambda **_: None, write=lambda text: 1 / 0)
sys.modules[worker.__package__ + ".run"] = types.SimpleNamespace(run_job=lambda *_: int("\\u03b3"))
worker.serve()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdin.write(cloudpickle.dumps((cloudpickle.dumps(None), tmp_path)))
        process.stdin.flush()
        process.stdout.readline()
        assert cloudpickle.load(process.stdout).is_last
    log = (tmp_path / "run.log").read_text(encoding="utf-8")
    assert "Traceback" in log and "γ" in log


def test_atari_baselines_say_what_to_install(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "cv2" else find_spec(name, *rest)
    )
    with pytest.raises(ValueError, match="pip install opencv-python-headless"):
        compare("ALE/Pong-v5", algos=["dqn"], n_timesteps=100, out=tmp_path, dry_run=True)
