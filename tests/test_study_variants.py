"""One table names the variants, and a new entry is all that another one takes."""

import runpy
import sys

import pandas as pd
import pytest
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from test_study_report import FOUR, around, write_study
from test_study_task import quick, study  # noqa: F401

from sb3_double_dueling import DuelingDoubleDQN, register
from sb3_double_dueling.algorithms.variants import VARIANTS, Variant
from sb3_double_dueling.cli import main
from sb3_double_dueling.study import report
from sb3_double_dueling.study.reporting.figures import draw_figures
from sb3_double_dueling.study.reporting.results import read_results


class Fifth(DuelingDoubleDQN):
    pass


@pytest.fixture
def fifth():
    """Put first, and with the order of the others reversed, so that nothing can go by position."""
    original = dict(VARIANTS)
    VARIANTS.clear()
    VARIANTS["fifth"] = Variant(f"{__name__}:Fifth", "Fifth DQN", "#000000", "X", double=True, dueling=True)
    VARIANTS.update(reversed(original.items()))
    register()
    yield
    VARIANTS.clear()
    VARIANTS.update(original)
    for table in (ALGOS, HYPERPARAMS_SAMPLER, HYPERPARAMS_CONVERTER):
        del table["fifth"]


def test_the_table_agrees_with_the_classes():
    for variant in VARIANTS.values():
        assert variant.algorithm.dueling == variant.dueling


def test_a_fifth_variant_trains_in_the_zoo_and_in_a_study(fifth, tmp_path, monkeypatch, capsys):
    words = "train --algo fifth --env CartPole-v1 -n 16 -f"
    monkeypatch.setattr(sys, "argv", [*words.split(), str(tmp_path)])
    monkeypatch.delitem(sys.modules, "rl_zoo3.train", raising=False)
    runpy.run_module("rl_zoo3.train", run_name="__main__")
    assert Fifth.load(tmp_path / "fifth/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 16

    result = study(tmp_path, algos=["fifth", "ddqn"])
    assert result.is_complete and result.verdicts.question[0] == "Fifth DQN instead of Double DQN"

    capsys.readouterr()
    assert main(["compare", "--env", "CartPole-v1", "--dry-run", "--out", str(tmp_path / "default")]) == 0
    assert "20 of 20 runs" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["compare", "--help"])
    assert "fifth" in capsys.readouterr().out


def test_a_fifth_variant_changes_no_effect_of_double_or_dueling(fifth, tmp_path):
    write_study(tmp_path, {"": FOUR | {"fifth": around(500), "dqn": around(50)}})
    report(tmp_path, verbose=False)
    verdicts = pd.read_csv(tmp_path / "verdicts.csv").query("measure == 'score'")
    assert dict(zip(verdicts.question, verdicts.estimate, strict=True)) == {
        "Double": 30,
        "Dueling": -20,
        "Interaction": 0,
        "Fifth DQN instead of Dueling Double DQN": 390,
        "Dueling Double DQN instead of SB3 DQN (zoo settings)": 60,
    }
    legends = [plot.figure.legends[0] for plot in draw_figures(read_results(tmp_path)) if plot.name == "target_q"]
    assert legends and all("Fifth DQN" in [text.get_text() for text in legend.texts] for legend in legends)
