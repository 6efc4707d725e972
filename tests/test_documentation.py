"""The examples and the manual's Python samples run, and the manual's links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

from sb3_double_dueling import DuelingDoubleDQN
from sb3_double_dueling.atari import make_native_atari_env

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    f"{page.stem}-{number}": sample
    for page in PAGES
    for number, sample in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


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
        ("onnx_export.py", 500, "Its Q-values match"),
    ],
)
def test_example(run_example, name, steps, expected):
    assert expected in run_example(name, str(steps))


def test_saliency_example(run_example):
    env = make_native_atari_env("SpaceInvadersNoFrameskip-v4", 1)
    DuelingDoubleDQN("CnnPolicy", env, buffer_size=10).save("agent")
    env.close()
    run_example("saliency.py", "agent.zip", "--step", "5")
    assert Path("saliency.png").stat().st_size > 5000


def test_lunar_lander_study(run_example):
    run_example(
        "lunar_lander_study.py", *["--seeds", "1", "--intervals", "10", "--n-timesteps", "200", "--eval-episodes", "1"]
    )
    runs = pd.read_csv("studies/lunar_lander_study/runs.csv")
    assert list(runs.algo) == ["vanilla_dqn", "ddqn"]
    assert (set(runs.status), set(runs.n_episodes), set(runs.n_updates)) == ({"finished"}, {5}, {200 - 64})
    assert set(runs.n_parameters) == {9 * 400 + 401 * 300 + 301 * 4}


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


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_runs_without_an_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(SAMPLES[name], {"__name__": "sample"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
