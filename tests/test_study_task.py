"""Every run of a study plays one task. Jobs run in this process here, so that a whole study takes a second."""

import importlib
import json
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import study_envs

from sb3_double_dueling.study import compare, comparison, report
from sb3_double_dueling.study.reporting import output
from sb3_double_dueling.study.running import estimate, fingerprint
from sb3_double_dueling.study.running.events import Event
from sb3_double_dueling.study.running.run import run_job

FIVE_STEPS = {"env_wrapper": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 5}}]}
MAZE = '''
import random

import gymnasium as gym
import numpy as np
from maze_rules import pay

JACKPOT = 7


class Maze(gym.Env):
    """A corridor."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, size=3):
        self.size = size

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = pay() + (JACKPOT if self.t == 10**6 else 0)
        return np.zeros(1, np.float32), reward, False, False, {}


class Other(gym.Env):
    width = 1


gym.register("Maze-v0", "maze:Maze", max_episode_steps=4, kwargs={"size": 3})
'''
RULES = """
import pathlib


def pay():
    return float(pathlib.Path(__file__).with_name("prize.txt").read_text())
"""


class InProcess:
    def start(self, job, folder):
        folder.mkdir(parents=True, exist_ok=True)
        run_job(cloudpickle.loads(job), folder, lambda event: True)
        return Event(1, is_last=True)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(output, "draw_figures", lambda results: [])
    monkeypatch.setattr(comparison, "Worker", InProcess)
    monkeypatch.setattr(fingerprint, "ROLLOUT_STEPS", 32)
    monkeypatch.setattr(fingerprint, "RETRIES", 8)
    monkeypatch.setattr(estimate, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(estimate, "LONGEST_TRIAL", 0.02)


def study(folder, env="Guess-v0", **options):
    small = {"algos": ["ddqn"], "seeds": 1, "n_timesteps": 16, "eval_episodes": 2, "n_evaluations": 1, "jobs": 1}
    if (hyperparams := options.get("hyperparams", {})) is not None:
        options["hyperparams"] = {"gamma": 0.5} | hyperparams
    return compare(env, out=folder / "out", **small | options)


@pytest.fixture
def write_maze(tmp_path, monkeypatch):
    """Gives a function that writes the user's files, with edits, and loads them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        gym.registry.pop("Maze-v0", None)
        for name in ("maze", "maze_rules"):
            sys.modules.pop(name, None)

    def write(*edits, load=True):
        for name, text in {"maze.py": MAZE, "maze_rules.py": RULES, "prize.txt": "1.0"}.items():
            for old, new in edits:
                text = text.replace(old, new)
            (tmp_path / name).write_text(text)
        if load:
            forget()
            importlib.invalidate_caches()
            importlib.import_module("maze")

    yield write
    forget()


def test_an_edited_task_is_refused_and_an_unchanged_one_reused(tmp_path, write_maze, capsys):
    write_maze()
    study(tmp_path, "Maze-v0")
    before = (tmp_path / "out/study.json").read_bytes()
    for edit, part in [
        (("1.0", "100.0"), "its rewards"),  # in a data file, which only playing shows
        (("max_episode_steps=4", "max_episode_steps=5000"), "time limit"),
        (('"size": 3', '"size": 4'), "registered arguments"),
        (("Box(0, 1,", "Box(0, 2,"), "spaces"),
        (("JACKPOT = 7", "JACKPOT = 8"), "its code"),  # which no short rollout reaches
        (("return float", "return 0 if pay is None else float"), "its code"),
    ]:
        write_maze(edit)
        with pytest.raises(ValueError, match=f"no longer the task.*{part}"):
            study(tmp_path, "Maze-v0", seeds=2)
    write_maze()
    write_maze(("JACKPOT = 7", "JACKPOT = 8"), load=False)  # A notebook keeps the old module; its workers do not.
    with pytest.raises(ValueError, match="its code"):
        study(tmp_path, "Maze-v0", seeds=2)
    assert (tmp_path / "out/study.json").read_bytes() == before

    write_maze(("A corridor.", "A hall."), ("self.t += 1", "self.t += 1  # a step"), ("width = 1", "width = 2"))
    assert list(study(tmp_path, "Maze-v0", seeds=2).runs.score) == [4, 4]
    assert "out: 1 finished, 0 unfinished. No change" in capsys.readouterr().err


def test_an_env_that_ignores_its_seed_continues_but_not_after_an_edit(tmp_path, write_maze, capsys):
    noisy = ("pay() + ", "pay() + random.SystemRandom().random() + ")
    write_maze(noisy)
    study(tmp_path, "Maze-v0")
    assert study(tmp_path, "Maze-v0", seeds=2).is_complete
    assert "Its rewards could not be compared" in capsys.readouterr().err
    write_maze(noisy, ("reward = ", "reward = 100 * "))
    with pytest.raises(ValueError, match="its code"):
        study(tmp_path, "Maze-v0", seeds=3)


def test_an_env_that_repeated_itself_by_chance_continues(tmp_path, write_maze):
    write_maze(("self.size = size", "self.luck = next(LUCK)"), ("pay() + ", "self.luck + "))
    sys.modules["maze"].LUCK = iter([1] * 100)
    study(tmp_path, "Maze-v0")
    sys.modules["maze"].LUCK = iter([2] * 7 + [1] * 100)
    study(tmp_path, "Maze-v0", dry_run=True)


class Priced(study_envs.Guess):
    def __init__(self, price=None, table=None):
        super().__init__()


gym.register("Priced-v0", Priced)


def test_an_edited_lambda_is_another_task(tmp_path):
    study(tmp_path, "Priced-v0", env_kwargs={"price": lambda t: 1})
    study(tmp_path, "Priced-v0", env_kwargs={"price": lambda t: 1}, dry_run=True)
    with pytest.raises(ValueError, match="its code"):
        study(tmp_path, "Priced-v0", env_kwargs={"price": lambda t: 100})


CELL = """
import dataclasses, gymnasium as gym, numpy as np, pandas as pd, study_envs
from stable_baselines3.common.torch_layers import FlattenExtractor

@dataclasses.dataclass
class Rules:
    fine: float

prize, TABLE, rules, walls, gain = 10, np.array([20]), Rules(40), {"a", "z"}, 60
prices = pd.DataFrame([[30, "a", pd.Timestamp(0), [1]]])
rules.itself = [rules]
n_steps, visits = 0, []

class Rare(study_envs.Guess):
    bonus = 50

    def step(self, action):
        global n_steps
        n_steps += 1
        visits.append(action)
        if self.t == 10**6:
            print([prize for _ in TABLE], prices, rules, walls, self.bonus)
        return super().step(action)

class Net(FlattenExtractor):
    def forward(self, observations):
        return observations * gain + 70
"""


def test_what_is_edited_in_a_notebook_is_refused_and_its_counters_are_not(tmp_path):
    def run(old="", new="", **options):
        exec(CELL.replace(old, new), cell := {"__name__": "__main__"})
        network = {"policy_kwargs": {"features_extractor_class": cell["Net"]}}
        study(tmp_path, cell["Rare"], hyperparams=network, **options)
        study(tmp_path, cell["Rare"], hyperparams=network, dry_run=True)

    run()
    for old, new, part in [
        ("= 10,", "= 11,", "variable `prize`"),
        ("20", "21", "variable `TABLE`"),
        ("30", "31", "variable `prices`"),
        ("40", "41", "variable `rules`"),
        ('"z"', '"y"', "variable `walls`"),
        ("50", "51", "variable `bonus`"),
        ("60", "61", "a network's class"),
        ("70", "71", "a network's class"),
    ]:
        with pytest.raises(ValueError, match=part):
            run(old, new, algos=["dueling_dqn"])


def test_data_is_described_briefly_and_one_changed_cell_is_another_task(tmp_path, capsys):
    def table(middle):
        values = np.random.default_rng(0).random((2000, 2))
        values[1000, 1] = middle
        return {"table": pd.DataFrame(values), "price": {(3, 4): 1}}

    study(tmp_path, "Priced-v0", env_kwargs=table(0))
    study(tmp_path, "Priced-v0", env_kwargs=table(0), dry_run=True)
    shown = capsys.readouterr().out
    assert (
        "table=<DataFrame " in shown and "'table': '<DataFrame " in shown and max(map(len, shown.splitlines())) < 2000
    )
    assert (tmp_path / "out/report.html").stat().st_size < 15_000
    with pytest.raises(ValueError, match="other settings") as refusal:
        study(tmp_path, "Priced-v0", env_kwargs=table(1))
    assert len(str(refusal.value)) < 600


def test_runs_from_before_any_fingerprint_continue_and_the_report_says_so(tmp_path):
    study(tmp_path)
    (tmp_path / "out/task.json").unlink()
    result = study(tmp_path, seeds=2)
    assert result.is_complete
    assert any(note.endswith("would go unseen: Double DQN, seed 1.") for note in result.notes)


def test_a_baseline_plays_inside_the_variants_wrappers(tmp_path):
    long = {"env_kwargs": {"length": 50}, "algos": ["ddqn", "dqn"]}
    result = study(tmp_path, hyperparams=FIVE_STEPS, **long)
    for name in result.runs.folder:
        assert set(pd.read_csv(tmp_path / "out" / name / "final_scores.csv").steps) == {5}
    assert "score" in set(result.verdicts.measure)

    # As version 0.1.0 wrote it.
    path = tmp_path / "out/study.json"
    content = json.loads(path.read_text())
    del content["envs"]["Guess-v0"]["baselines"]["dqn"]["env_wrapper"]
    path.write_text(json.dumps(content))
    result = report(tmp_path / "out", verbose=False)
    assert "score" not in set(result.verdicts.measure) and "another task" in result.notes[-1]


def test_no_wrapper_can_come_between_a_baseline_and_the_variants(tmp_path):
    with pytest.raises(ValueError, match="cannot join a sweep of env_wrapper"):
        study(tmp_path, algos=["ddqn", "dqn"], sweep={"env_wrapper": [None, FIVE_STEPS["env_wrapper"]]})
    compare("Guess-v0", algos=["dqn"], seeds=1, n_timesteps=8, eval_episodes=1, out=tmp_path / "out", n_evaluations=1)
    with pytest.raises(ValueError, match="env_wrapper: not set there"):
        study(tmp_path, hyperparams=FIVE_STEPS, n_timesteps=8, eval_episodes=1)
