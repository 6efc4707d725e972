"""The report, on study folders written by hand in the format of version 0.1.0, whose right answers are known."""

import html
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sb3_double_dueling.algorithms.variants import BASELINES, FACTORIAL, VARIANTS
from sb3_double_dueling.cli import main
from sb3_double_dueling.study import report
from sb3_double_dueling.study.reporting import output, tables
from sb3_double_dueling.study.reporting.figures import across_seeds, draw_figures
from sb3_double_dueling.study.reporting.results import read_results

STEPS = 5_000_000
FIGURES = {
    "cumulative_reward",
    "evaluation_score",
    "final_scores",
    "loss",
    "overestimation",
    "predicted_q",
    "target_q",
    "training_reward",
}


def write_run(folder, algo, score, *, timesteps=STEPS, status="finished", left_out=0, **record):
    folder.mkdir(parents=True)
    steps = np.linspace(timesteps / 50, timesteps, 50).astype(int)
    rising = score * steps / timesteps
    logs = {
        "final_scores.csv": {"score": [score - 1, score + 1], "capped": 0},
        "evaluations.csv": {
            "timesteps": steps,
            "score": rising,
            "predicted_q": 1.1 * rising,
            "true_return": rising,
            "overestimation": 0.1 * rising,
            "n_states": 100,
            "n_left_out": left_out,
        },
        "training.csv": {
            "timesteps": steps,
            "n_episodes": 2,
            "score_sum": 2 * rising,
            "cumulative_reward": rising.cumsum(),
            "loss": 1.0,
        },
    }
    if algo in VARIANTS:
        logs["target_q.csv"] = {"timesteps": steps, "mean_target_q": rising, "loss": 1e6 / steps}
    for name, columns in logs.items():
        pd.DataFrame(columns).to_csv(folder / name, index=False)
    defaults = {
        "format_version": 1,
        "status": status,
        "planned_timesteps": STEPS,
        "timesteps": timesteps,
        "n_updates": 9,
        "started_from": [0],
        "n_parameters": 1234,
        "training_seconds": 30,
        "weights_sha256": str(folder),
        "versions": {"torch": "2"},
        "file_sizes": {name: (folder / name).stat().st_size for name in logs},
    }
    (folder / "run.json").write_text(json.dumps(defaults | record))


def write_study(folder, scores, changes=None, **study):
    """`scores` is by setting and algorithm; `changes` maps (algo, seed) to write_run's options."""
    runs = []
    for number, (setting, by_algo) in enumerate(scores.items()):
        for algo, values in by_algo.items():
            for seed, score in enumerate(values, 1):
                name = f"{number}/{algo}/Env-v0_{seed}"
                runs.append(
                    {
                        "setting": "" if algo in BASELINES else setting,
                        "algo": algo,
                        "seed": seed,
                        "folder": name,
                    }
                )
                if score is not None:
                    write_run(folder / name, algo, score, **(changes or {}).get((algo, seed), {}))
    (folder / "random").mkdir()
    reference = {"format_version": 1, "status": "finished", "scores": {"Random policy": [1, 2, 6]}}
    (folder / "random/run.json").write_text(json.dumps(reference))
    experiment = {
        "env": "Env-v0",
        "env_kwargs": {},
        "eval_episodes": 2,
        "eval_epsilon": 0.05,
        "test_seeds": [],
        "n_evaluations": 50,
    }
    defaults = {
        "format_version": 1,
        "experiment": experiment,
        "settings": {setting: {} for setting in scores},
        "baselines": {run["algo"]: {"gamma": 0.9} for run in runs if run["algo"] in BASELINES},
        "conf_file": "plain",
        "is_shipped": True,
        "overrides": {},
        "gym_packages": [],
        "is_atari": False,
        "human_scale": None,
        "curve_episodes": 5,
        "step_cap": 10_000,
        "runs": runs,
        "references": dict.fromkeys(scores, "random"),
    }
    (folder / "study.json").write_text(json.dumps(defaults | study))
    return folder


def around(mean, n=5):
    return [mean + offset for offset in (-3, 1, 0, 4, -2)[:n]]


FOUR = dict(zip(FACTORIAL, [around(100), around(130)[::-1], around(80), around(110)[::-1]], strict=True))


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(output, "draw_figures", lambda results: [])


def score_verdicts(result):
    return dict(result.verdicts.query("measure == 'score'")[["question", "verdict"]].to_numpy())


def test_every_output_and_the_users_text_in_each(tmp_path, capsys):
    odd = r"name=<b>$\x_1$ & 5% |[red]`a`"
    scores = {odd: FOUR | {"dqn": around(50), "qrdqn": around(60)}, "name=b": FOUR}
    assert main(["report", str(write_study(tmp_path, scores))]) == 0

    terminal = capsys.readouterr().out
    assert odd in terminal
    assert re.search(r"Double +helps +\+30\.0 ", terminal)
    assert re.search(r"Dueling +hurts +-20\.0 ", terminal)
    assert re.search(r"Interaction +inconclusive", terminal)
    assert "shipped settings 'plain'" in terminal and "epsilon 0.05" in terminal

    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and odd in html.unescape(page)
    assert page.count('src="data:image/png') == len(FIGURES)
    assert not re.search(r'(src|href)="(?!data:|#)|<script|url\(', page)
    assert "Holm" in page
    for name in FIGURES:
        assert (tmp_path / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")

    assert len(pd.read_csv(tmp_path / "runs.csv")) == 50
    row = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    low, high = stats.ttest_1samp(around(100), 0).confidence_interval()
    assert (row.setting, row.seeds, row["median"], row.n_parameters) == (odd, 5, 100, 1234)
    assert [row.score, row.score_low, row.score_high] == pytest.approx([100, low, high])
    assert [row.overestimation, row.overestimation_low] == pytest.approx([10, low / 10])

    markdown = (tmp_path / "summary.md").read_text().splitlines()
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown}) == 1
    assert r"\<b\>" in markdown[2] and "100 [97, 103]" in markdown[2]
    latex = (tmp_path / "summary.tex").read_text()
    assert r"\$\textbackslash x\_1\$ \& 5\%" in latex and "SB3 DQN (zoo settings)" in latex


def test_a_variant_that_never_ran_has_no_score(tmp_path, no_figures):
    result = report(write_study(tmp_path, {"": FOUR | {"dueling_ddqn": [None] * 5}}), verbose=False)
    row = result.summary.set_index("algo").loc["dueling_ddqn"]
    assert (row.seeds, row.unfinished, result.is_complete) == (0, 5, False)
    assert np.isnan(row.score)
    assert score_verdicts(result) == {
        "Double DQN instead of Vanilla DQN": "helps",
        "Dueling DQN instead of Vanilla DQN": "hurts",
        "Dueling DQN instead of Double DQN": "hurts",
    }


def test_failed_short_and_damaged_runs_all_show(tmp_path, no_figures):
    changes = {
        ("ddqn", 1): {"status": "failed", "errors": ["DivergenceError: Q is inf"]},
        ("ddqn", 2): {"timesteps": 1000},
        ("ddqn", 3): {"errors": ["OSError: disk"], "versions": {"torch": "3"}, "left_out": 7},
    }
    write_study(tmp_path, {"": FOUR}, changes)
    cut = tmp_path / "0/dueling_dqn/Env-v0_4/final_scores.csv"
    cut.write_text("".join(cut.read_text().splitlines(keepends=True)[:-1]))
    (tmp_path / "0/vanilla_dqn/Env-v0_5/run.json").write_text("{")

    result = report(tmp_path, verbose=False)
    assert list(result.summary.failed[:4]) == [1, 1, 1, 0]
    assert result.summary.score[1] == np.mean(FOUR["ddqn"][1:])
    assert list(result.verdicts.runs_left_out[:3]) == [3, 3, 3]
    for expected in [
        r"Failed.*Double DQN, seed 1\. DivergenceError: Q is inf",
        r"Stopped early.*Double DQN, seed 2",
        r"later try.*Double DQN, seed 3",
        r"Dueling DQN, seed 4.*final_scores\.csv has changed",
        r"Vanilla DQN, seed 5.*damaged",
        r"leaves out 7 of 1,707 states",
        r"different versions of torch: 2, 3",
    ]:
        assert any(re.search(expected, note) for note in result.notes), expected


def test_few_seeds_one_variant_and_nothing_finished(tmp_path, no_figures, capsys):
    few = report(write_study(tmp_path / "few", {"": {algo: FOUR[algo][:2] for algo in FOUR}}))
    assert set(few.verdicts.verdict) == {"too few seeds"}
    assert score_verdicts(report(write_study(tmp_path / "one", {"": {"ddqn": around(1)}}))) == {}
    (tmp_path / "none").mkdir()
    assert report(write_study(tmp_path / "none", {"": {"ddqn": [None]}})).verdicts.empty
    assert "nan" not in capsys.readouterr().out.lower()


def test_holm_covers_the_whole_sweep_and_settings_are_never_pooled(tmp_path, no_figures):
    scores = {f"a={a}": {"vanilla_dqn": around(0), "ddqn": around(gain)} for a, gain in enumerate([5, 0, -0.1])}
    result = report(write_study(tmp_path, scores), verbose=False)
    assert list(result.summary.query("algo == 'ddqn'").score) == pytest.approx([5, 0, -0.1])
    alone = 2 * stats.t.sf(stats.ttest_ind(around(5), around(0)).statistic, df=7)
    assert alone < 0.05 < 3 * alone
    first = result.verdicts.query("setting == 'a=0'").iloc[0]
    # Three verdicts on Double, and two on the option.
    assert (first.p_holm, first.verdict) == (pytest.approx(5 * alone), "inconclusive")


def test_identical_weights_are_reported_even_if_one_run_was_continued(tmp_path, no_figures):
    changes = {(algo, seed): {"weights_sha256": f"{seed}"} for algo in ("vanilla_dqn", "ddqn") for seed in (1, 2)}
    changes["ddqn", 3] = {"started_from": [0, 500]}
    scores = {setting: {"vanilla_dqn": [1, 2], "ddqn": [1, 2, 3]} for setting in ("a=1", "a=2")}
    notes = report(write_study(tmp_path, scores, changes), verbose=False).notes
    assert notes[0].startswith("a=1 and a=2 gave identical weights")
    assert notes[1].startswith("Vanilla DQN and Double DQN gave identical weights") and len(notes) == 2


def test_human_normalized_scores(tmp_path, no_figures):
    study = write_study(tmp_path, {"": {"ddqn": around(100)}}, human_scale={"random": 20, "human": 180})
    assert report(study, verbose=False).summary.human_normalized[0] == 0.5
    assert "| 50% |" in (tmp_path / "summary.md").read_text()


def drawn(folder):
    return {plot.name: plot.figure for plot in draw_figures(read_results(folder)) if plot.figure}


def test_sweep_values_share_a_panel_in_their_own_colours_with_95_percent_bands(tmp_path):
    scores = {"a=1": {"ddqn": [10, 20, 30]}, "a=2": {"ddqn": [50, 60, 70]}}
    plots = drawn(write_study(tmp_path, scores))
    margin = stats.ttest_1samp([-10, 0, 10], 0).confidence_interval().high
    for name in ("evaluation_score", "target_q"):
        (axes,) = plots[name].axes
        assert axes.lines[0].get_color() != axes.lines[1].get_color()
        assert [text.get_text() for text in plots[name].legends[0].texts][:2] == ["a=1", "a=2"]
        for line, band, mean in zip(axes.lines, axes.collections, [20, 60], strict=False):
            assert tuple(line.get_xydata()[-1]) == (STEPS, mean)
            assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(mean + margin)
    (axes,) = plots["final_scores"].axes
    assert list(axes.lines[2].get_xdata()) == [50, 60, 70] and axes.patches[1].get_width() == pytest.approx(2 * margin)
    for figure in plots.values():
        assert re.search("3 seeds.*95% confidence", figure.legends[0].get_title().get_text())


def test_no_figure_is_empty(tmp_path):
    plots = drawn(write_study(tmp_path, {"": {"dqn": [1, 2]}}))
    assert set(plots) == FIGURES - {"target_q", "loss"}
    assert all(axes.lines for figure in plots.values() for axes in figure.axes)


def test_a_short_seed_neither_cuts_the_others_nor_is_extended():
    table = across_seeds([pd.Series([1.0, 2.0], [10, 20]), pd.Series([5.0, 6.0, 7.0], [10, 20, 30])])
    np.testing.assert_array_equal(table.to_numpy(), [[1, 5], [2, 6], [np.nan, 7]])


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is not a study"), ("[1", "damaged"), ("{}", "damaged"), ('{"format_version": 3}', "Upgrade")],
)
def test_a_folder_that_is_no_study(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "study.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_latex_prints_the_signs_that_its_default_font_lacks():
    latex = tables.to_latex(pd.DataFrame({"Setting": ["rule=a<b|c>d"]}))
    assert r"rule=a\textless{}b\textbar{}c\textgreater{}d" in latex
    assert "\n{}[new] \\\\\n{}*old" in tables.to_latex(pd.DataFrame({"Agent": ["[new]", "*old"]}))


def test_a_narrow_interval_does_not_read_as_no_spread(tmp_path, no_figures):
    report(write_study(tmp_path, {"": {"ddqn": [499.7, 499.8, 499.9], "dqn": [500] * 3}}), verbose=False)
    markdown = (tmp_path / "summary.md").read_text()
    assert "499.8 [499.6, 500.0]" in markdown and "500 [500, 500]" in markdown


def test_terminal_codes_in_an_error_reach_neither_terminal_nor_page(tmp_path, no_figures, capsys):
    changes = {("ddqn", 1): {"status": "failed", "errors": ["Error: \x1b[31mno licence\x1b[0m\x1b[2J"]}}
    report(write_study(tmp_path, {"": {"ddqn": [1]}}, changes))
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "Error: no licence" in text and "\x1b" not in text


@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_report_warns_of_extras_only_where_there_are_some(tmp_path, no_figures, capsys, n_steps):
    report(write_study(tmp_path, {"": {"ddqn": [1]}}, settings={"": {"n_steps": n_steps}}))
    assert ("can hide what Double and Dueling do" in capsys.readouterr().out) == (n_steps > 1)


def test_running_and_reporting_do_not_import_each_other():
    root = Path(output.__file__).parent.parent
    for half, other in itertools.permutations(["running", "reporting"]):
        sources = [path.read_text(encoding="utf-8") for path in (root / half).glob("*.py")]
        assert sources and not any(re.search(rf"import.*\b{other}\b|study\.{other}", text) for text in sources)


@pytest.mark.parametrize("munchausen", [False, True])
def test_the_report_says_when_munchausen_shifts_q(tmp_path, no_figures, munchausen):
    study = write_study(tmp_path, {"": {"ddqn": [1, 2]}}, settings={"": {"munchausen": munchausen}})
    assert any("Munchausen" in note for note in report(study, verbose=False).notes) == munchausen
