"""Files that hold the bytecode of another version of Python."""

import json
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import sb3_double_dueling as dd


@pytest.fixture(params=["3.10", "3.11"])
def script_run(request, tmp_path, monkeypatch):
    """The checkpoint that own_code.py wrote with release 0.1.0, on an older Python."""
    script = Path(__file__).parent / "released/own_code.py"
    shutil.unpack_archive(script.with_suffix(".zip"), tmp_path)
    shutil.copy(script, tmp_path)
    monkeypatch.chdir(tmp_path)
    return Path(request.param)


def assert_same_q(model, folder):
    np.testing.assert_allclose(model.predict_q(np.eye(4)), json.loads((folder / "q.json").read_text()), atol=1e-5)


def test_a_scripts_own_code_opens_on_a_later_python(script_run):
    model = dd.load_checkpoint(script_run, make_vec_env("CartPole-v1"))
    assert_same_q(model, script_run)
    assert (type(model).__name__, model.lr_schedule(0.25)) == ("HalvedDQN", 0.0075)

    model.learn(40, reset_num_timesteps=False).save("again")
    assert model.update_statistics[:, 0].max() < 1  # the mean target, which is halved
    Path("own_code.py").unlink()
    np.testing.assert_array_equal(type(model).load("again").predict_q(np.ones(4)), model.predict_q(np.ones(4)))


@pytest.mark.filterwarnings("ignore:HalvedDQN saved this file")
def test_code_whose_source_has_changed_is_asked_for(script_run):
    script, path = Path("own_code.py"), script_run / "rl_model_32_steps.zip"
    script.write_text(script.read_text().replace("def falling", "other = lambda left: 1\ndef falling"))
    with pytest.raises(ValueError, match=r"<lambda>.* another version of Python.*own_code.py.*'learning_rate'"):
        dd.DoubleDQN.load(path)
    assert_same_q(dd.DoubleDQN.load(path, custom_objects={"learning_rate": 0.01}), script_run)


@pytest.mark.parametrize("edit", [("th.tanh", "th.relu"), ("/ 2", "/ 3"), ("def main()", "def main(")])
def test_an_edited_function_is_not_taken_for_the_saved_one(script_run, edit):
    script = Path("own_code.py")
    script.write_text(script.read_text().replace(*edit))
    with pytest.raises(ValueError, match=r"own_code\.py no longer has it"):
        dd.load_checkpoint(script_run, make_vec_env("CartPole-v1"))


SCRIPT = """
from dataclasses import dataclass
from stable_baselines3 import DQN
from sb3_double_dueling import DoubleDQN, ResumeCheckpointCallback

@dataclass(frozen=True)
class Config:
    rate: float = 0.25

config = Config()

model = ALGORITHM("MlpPolicy", "CartPole-v1", lambda left: left * config.rate, 100)
model.exploration_schedule = lambda left: left * 0.5
model.learn(8, ResumeCheckpointCallback(8, "run"))
"""


@pytest.mark.parametrize("algorithm", ["DQN", "DoubleDQN"])
def test_schedules_that_read_a_dataclass_are_compiled_again(algorithm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT.replace("ALGORITHM", algorithm))
    runpy.run_path("train.py", run_name="__main__")
    with zipfile.ZipFile(path := "run/rl_model_8_steps.zip") as archive:
        members, comment = {name: archive.read(name) for name in archive.namelist()}, archive.comment
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, content in (members | {"system_info.txt": "- Python: 3.11.7"}).items():
            archive.writestr(name, content)

    model = dd.load_checkpoint("run", make_vec_env("CartPole-v1"))
    assert model.learning_rate.__code__.co_filename == "train.py"
    assert model.lr_schedule(0.5) == 0.125
    assert algorithm == "DQN" or model.exploration_schedule(0.5) == 0.25
    model.learn(8).save("again")
