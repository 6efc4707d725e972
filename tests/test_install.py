"""The package works outside the checkout. The dependencies come from the environment that runs the tests."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(source, tmp_path):
    # By way of the sdist, as a release is built.
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path / "dist", cwd=source)
    shutil.unpack_archive(next(tmp_path.glob("dist/*.tar.gz")), tmp_path / "sdist")
    unpacked = next(tmp_path.glob("sdist/*"))
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=unpacked)
    return [next(tmp_path.glob("dist/*.whl"))]


def git_url(source, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Add everything"]):
        run(*git, *command, cwd=source)
    return [f"git+{source.as_uri()}"]


def editable(source, tmp_path):
    return ["--editable", source]


def install(tmp_path, how):
    """Install a copy of the checkout into a new venv. Gives the venv's Python and the copy."""
    source, target = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    for name in ("sb3_double_dueling", "hyperparams"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, source)
    venv.create(target, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(vars={"base": target, "platbase": target})
    # Folders named in a .pth file come last, and their own .pth files do not run.
    Path(paths["purelib"], "zz_dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = Path(paths["scripts"], Path(sys.executable).name)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *options, *how(source, tmp_path), cwd=tmp_path)
    return python, source


@pytest.mark.parametrize("how", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_zoo_command_trains_after_an_install(tmp_path, how):
    python, source = install(tmp_path, how)
    shutil.rmtree(source, ignore_errors=True)
    # The log is printed as episodes end, and one must end in the 1,000 steps after learning starts.
    options = ["--algo", "dueling_ddqn", "--env", "LunarLander-v3", "-n", 2100, "--log-interval", 1]
    output = run(python, "-m", "rl_zoo3.train", *options, cwd=tmp_path)
    assert f"Loading hyperparameters from: {tmp_path / 'venv'}" in output
    assert "mean_target_q" in output
    assert (tmp_path / "logs/dueling_ddqn/LunarLander-v3_1/LunarLander-v3.zip").exists()


def test_an_editable_install_reads_the_checkouts_settings(tmp_path):
    python, source = install(tmp_path, editable)
    (source / "hyperparams/added_later.yml").write_text("default: {}")
    code = "from sb3_double_dueling.zoo.hyperparams import *; print(resolve_conf_file('added_later'))"
    assert run(python, "-c", code, cwd=tmp_path).strip() == str(source / "hyperparams/added_later.yml")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The Python of a plain install, and its site-packages."""
    folder = tmp_path_factory.mktemp("installed")
    python, _ = install(folder, wheel)
    return python, next((folder / "venv").rglob("sb3_double_dueling.pth")).parent


def requirements(package, extras=()):
    """Those that pip would follow on this machine."""
    return [
        requirement
        for requirement in map(Requirement, package.requires or [])
        if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ["", *extras])
    ]


def metadata(installed):
    return PathDistribution(next(installed[1].glob("sb3_double_dueling-*.dist-info")))


def test_no_dependency_brings_an_opencv_or_box2d(installed):
    waiting, seen = requirements(metadata(installed)), set()
    while waiting:
        if (requirement := waiting.pop()) not in seen:
            seen.add(requirement)
            assert "opencv" not in requirement.name.lower() and "box2d" not in requirement.name.lower()
            waiting += requirements(distribution(requirement.name), requirement.extras)
    assert "imageio" in {requirement.name for requirement in seen}  # only by way of moviepy


def test_lunar_lander_says_how_to_get_a_missing_box2d(installed, tmp_path):
    code = """
import sys, gymnasium as gym
sys.modules["Box2D"] = None
try:
    gym.make("LunarLander-v3")
except gym.error.DependencyNotInstalled as error:
    print(error)
"""
    assert "`pip install --no-build-isolation box2d-py`" in run(installed[0], "-c", code, cwd=tmp_path)
