"""The examples and the manual's samples run, and the manual's links lead somewhere."""

import re
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import yaml
from test_zoo_helpers import EARLY, SHORT, train, zoo

from sb3_double_dueling import DoubleDQN, DuelingDoubleDQN
from sb3_double_dueling.atari import make_native_atari_env
from sb3_double_dueling.cli import main

ROOT = Path(__file__).parent.parent
OWN_ENV = ROOT / "docs" / "own-env.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: Each takes half a minute on an older CPU.
SLOW = {"atari.md", "results.md", "compare-0"}


def case(value, name):
    return pytest.param(value, id=name, marks=[pytest.mark.slow] * (name in SLOW))


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return ["".join(found)] if found and page == OWN_ENV else found  # its samples go on from each other


def samples(language):
    return {f"{page.stem}-{number}": block for page in PAGES for number, block in enumerate(blocks(page, language))}


def commands(page):
    """Those of this package and of the zoo, without installs and benchmarks."""
    lines = re.split(r"\n|&&", "".join(blocks(page, "sh")).replace("\\\n", ""))
    return [shlex.split(line) for line in lines if line.strip().startswith(("sb3-double", "python -m rl_zoo3"))]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    return run


@pytest.mark.parametrize(
    ("name", "steps", "expected"),
    [
        ("quick_start.py", 500, "Score: "),
        ("target_q.py", 1000, "Wrote target_q.png"),
        ("custom_env.py", 6000, "[7. 6. 5. 4. 3. 2. 1.]"),
        ("custom_target.py", 2000, "mean_target_q"),
        ("onnx_export.py", 500, "Wrote cartpole_dict.onnx. Its Q-values match"),
        ("connect_four.py", 1100, "% of 200 games"),
        ("learn_from_logs.py", 1000, "The agent scores"),
    ],
)
def test_example(run_example, name, steps, expected):
    assert expected in run_example(name, str(steps))


def test_the_casino_is_worth_what_its_text_says():
    env = runpy.run_path(str(ROOT / "examples/casino.py"))["Casino"]()
    env.reset(seed=0)
    assert env.step(0)[1:3] == (1, True)
    total = 0
    for _ in range(1000):
        env.reset()
        while not (result := env.step(1))[2]:
            total += result[1]
        total += result[1]
    assert total / 1000 == pytest.approx(-5, abs=0.8)


def test_deep_chain_example(run_example):
    assert run_example("deep_chain.py", "--steps", "1000", "--seeds", "1", "--depths", "2").count("1 of 1") == 2


def test_saliency_example(run_example):
    env = make_native_atari_env("SpaceInvadersNoFrameskip-v4", 1)
    DuelingDoubleDQN("CnnPolicy", env, buffer_size=10).save("agent")
    env.close()
    run_example("saliency.py", "agent.zip", "--step", "5")
    assert Path("saliency.png").stat().st_size > 5000


@pytest.mark.slow
def test_lunar_lander_study(run_example):
    run_example(
        "lunar_lander_study.py", *["--seeds", "1", "--intervals", "10", "--n-timesteps", "2000", "--eval-episodes", "1"]
    )
    runs = pd.read_csv("studies/lunar_lander_study/runs.csv")
    assert list(runs.algo) == ["vanilla_dqn", "ddqn"]
    assert (set(runs.status), set(runs.n_episodes), set(runs.n_updates)) == ({"finished"}, {5}, {2000 - 1900})
    assert set(runs.n_parameters) == {9 * 400 + 401 * 300 + 301 * 4}


@pytest.mark.slow
def test_space_invaders_study_on_colour_frames(run_example):
    small = "--algos dueling_ddqn --seeds 1 --n-timesteps 100 --eval-episodes 1 --n-evaluations 1"
    run_example("space_invaders_study.py", "--settings", "rgb", *small.split())
    (agent,) = Path("studies").rglob("SpaceInvadersNoFrameskip-v4.zip")
    model = DuelingDoubleDQN.load(agent)
    assert model.observation_space.shape == (12, 84, 84)
    assert model.exploration_rate == pytest.approx(1 - 0.9 * 100 / 1_000_000)
    assert (type(model.policy.optimizer).__name__, model.max_grad_norm, model.loss) == ("RMSprop", 1, "mse")
    assert model.q_net.value_net[0].weight.shape == (1, 512) and abs(model.q_net.parameters_to_vector()).max() <= 0.02
    assert set(pd.read_csv("studies/space_invaders_rgb/runs.csv").status) == {"finished"}


@pytest.mark.parametrize("name", [case(name, name) for name in samples("python")])
def test_sample_runs_without_an_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(samples("python")[name], {"__name__": "sample"})


@pytest.mark.parametrize("name", samples("yaml"))
def test_settings_sample_trains(name, tmp_path):
    content = yaml.safe_load(samples("yaml")[name])
    content = {"CartPole-v1": content | {"n_timesteps": 1}} if "callback" in content else content
    (env,) = content
    (tmp_path / "mine.yml").write_text(yaml.safe_dump(content))
    env = env.replace("atari", "PongNoFrameskip-v4")
    run = train(tmp_path, *SHORT, "--conf-file", tmp_path / "mine.yml", "--hyperparams", *EARLY, env=env)
    assert DoubleDQN.load(run / f"{env}.zip")._n_updates > 0


MY_ENVS = """
import gymnasium as gym
gym.register("Maze-v0", lambda size: gym.make("FrozenLake-v1", desc=["S" + "F" * (size - 2) + "G"]))
"""


@pytest.mark.parametrize("page", [case(page, page.name) for page in PAGES if commands(page)])
def test_commands_run_in_their_order_at_a_small_size(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr("sb3_double_dueling.study.running.estimate.LONGEST_TRIAL", 0.02)
    monkeypatch.syspath_prepend(ROOT)  # as in a clone
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_envs.py").write_text(MY_ENVS)
    Path("market.py").write_text(blocks(OWN_ENV, "python")[0].partition("import torch")[0])
    # Only a study that a later command replays has to train.
    small_study = ["--algos", "ddqn", "--seeds", "3", "-n", "96", "--eval-episodes", "1", "--n-evaluations", "1"]
    is_replayed = any("studies/LunarLander-v3" in command for command in commands(page))
    for program, *words in commands(page):
        if "--ray-address" in words and not find_spec("ray"):
            continue
        if program == "python":
            name = words[1].removeprefix("rl_zoo3.")
            zoo(name, *words[2:], *{"train": SHORT, "plots.all_plots": []}.get(name, ["--no-render", "-n", "12"]))
        elif words[0] == "compare":
            trains = is_replayed and words[1:] == ["--env", "LunarLander-v3"]
            assert main([*words, *(small_study if trains else ["--dry-run"])]) == 0
        else:
            assert main(words) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
