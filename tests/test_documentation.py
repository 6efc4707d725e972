"""The examples and the manual's Python samples run, and the manual's links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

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
