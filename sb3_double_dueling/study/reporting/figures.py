"""The report's figures. A colour is an agent, or in a sweep a value, with a panel for each variant."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.study.folder import EVALUATIONS, MEASURES, TARGET_Q, TRAINING
from sb3_double_dueling.study.reporting.results import Cell, Results, summarize_overall
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS, mean_interval, t_quantile

STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
MAX_COLUMNS = 4
MAX_POINTS = 200
# Beyond this a figure is too large to read, and takes minutes and gigabytes to draw.
MAX_DRAWN_CELLS = 256
# Okabe and Ito's palette, then darker colours of Paul Tol's. The variants have the first four.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#999933", "#882255")
_MARKERS = "os^DvPX*h"
_SOLID_AND_DASHED: tuple[Any, ...] = ({}, {"ls": "--", "mfc": "white"})

# An env and a run's logs, by file name -> one value for each step.
_Curve = Callable[[str, dict[str, pd.DataFrame]], pd.Series]


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure | None  # None where the study has nothing to show


def draw_figures(results: Results) -> Iterator[Plot]:
    """Draw each figure in turn. Consume this, and save the figures, with ``STYLE`` in force."""
    measure, n_episodes = MEASURES[results.measure], results.study["curve_episodes"]
    caption = "The interquartile mean over the normalized runs of all envs."
    yield Plot("overall", f"The {measure} over all envs", caption, _overall(results))
    if len(list(results.cells())) > MAX_DRAWN_CELLS:
        return
    caption = "Each mark is one seed, and the black line is their mean."
    figure = None if results.measure == "score" else _by_seed(results, results.measure)
    yield Plot("measure", f"The {measure} of each seed", caption, figure)
    yield Plot("final_scores", "Final score of each seed", caption, _by_seed(results, "score"))

    caption = f"{n_episodes} episodes a point. The last point is that of the final episodes."
    figure = _curves(results, "Score", _column(EVALUATIONS, "score"), references=True)
    yield Plot("evaluation_score", "Evaluation score", caption, figure)
    figure = _curves(results, "Success rate", _column(EVALUATIONS, "success_rate"))
    for ax in figure.axes if figure else ():
        ax.set_ylim(-0.03, 1.03)  # A t interval can reach past what a rate can be.
    yield Plot("success_rate", "Success rate", caption, figure)

    units = " Rewards are clipped as in training." * any(env["is_atari"] for env in results.study["envs"].values())
    kinds = {env: results.overestimation_column(env) for env in results.envs}
    caption = "Above 0, Q is too high." + units
    if seen := [env for env, kind in kinds.items() if kind != "overestimation"]:
        caption += f" On {', '.join(seen)} it covers only the steps before the env's own time limit."
    label = "Q − return, as far as seen" if seen else "Predicted Q − true return"
    figure = _curves(results, label, lambda env, logs: _column(EVALUATIONS, kinds[env])(env, logs), zero=True)
    yield Plot("overestimation", "Overestimation", caption, figure)
    label = "Q (solid), return (dashed)"
    figure = _curves(results, label, _column(EVALUATIONS, "predicted_q"), _column(EVALUATIONS, "true_return"))
    yield Plot("predicted_q", "Predicted Q against true return", "On greedy episodes." + units, figure)

    caption = "The mean TD target of the variants' training batches. A lower one is not by itself a more accurate one."
    figure = _curves(results, "Mean target Q", _column(TARGET_Q, "mean_target_q"))
    yield Plot("target_q", "Mean target Q", caption, figure)
    caption = "The score of the training episodes, exploration included, over the last tenth of the steps."
    figure = _curves(results, "Episode score", _smoothed_reward, references=True)
    yield Plot("training_reward", "Smoothed training reward", caption, figure)
    caption = "The sum of all the rewards collected in training so far." + units
    figure = _curves(results, "Cumulative reward", _column(TRAINING, "cumulative_reward"))
    yield Plot("cumulative_reward", "Cumulative reward", caption, figure)
    figure = _curves(results, "Loss", _column(TARGET_Q, "loss"), logarithmic=True)
    yield Plot("loss", "Loss", "The variants' training loss, on a logarithmic axis.", figure)


def _column(file: str, name: str) -> _Curve:
    return lambda _, logs: logs[file].groupby("timesteps")[name].mean() if file in logs else pd.Series(dtype=float)


def _smoothed_reward(_: str, logs: dict[str, pd.DataFrame]) -> pd.Series:
    log = logs[TRAINING].set_index("timesteps")
    sums = log[["score_sum", "n_episodes"]].rolling(max(len(log) // 10, 1), min_periods=1).sum()
    return (sums.score_sum / sums.n_episodes.where(sums.n_episodes > 0.5)).ffill()


def across_seeds(curves: list[pd.Series]) -> pd.DataFrame:
    """Put the seeds' curves on common steps, up to the end of the longest: a column for each seed."""
    curves = [curve.dropna() for curve in curves if curve.notna().any()]
    if not curves:
        return pd.DataFrame()
    steps = np.unique(np.concatenate([curve.index for curve in curves]))
    steps = steps[steps >= max(curve.index[0] for curve in curves)]
    if len(steps) > MAX_POINTS:
        steps = np.linspace(steps[0], steps[-1], MAX_POINTS)
    columns = []
    for curve in curves:
        # Average what lies between two points, so that no spike falls between them unseen.
        averaged = curve.rolling(math.ceil(len(curve) / (MAX_POINTS + 20)), min_periods=1, center=True).mean()
        columns.append(np.interp(steps, curve.index, averaged, right=math.nan))
    return pd.DataFrame(np.transpose(columns), index=steps)


def _series(results: Results) -> dict[tuple[str, str], tuple[str, Any, str]]:
    """For each setting and agent, its name in a legend, its colour and its marker. A baseline stands once."""
    n_values = len(results.settings)
    colours = _COLOURS if n_values <= len(_COLOURS) else matplotlib.colormaps["turbo"](np.linspace(0, 1, n_values))
    own = {algo: (variant.colour, variant.marker) for algo, variant in VARIANTS.items()}
    spare = itertools.cycle(look for look in zip(_COLOURS, _MARKERS, strict=True) if look[0] not in dict(own.values()))
    series = {}
    for algo in results.algos:
        if n_values > 1 and results.is_variant(algo):
            for number, setting in enumerate(results.settings):
                series[setting, algo] = setting, colours[number], _MARKERS[number % len(_MARKERS)]
        else:  # In a sweep the colours are the values'.
            colour, marker = own.get(algo) or next(spare)
            series[results.settings[0], algo] = results.label(algo), colour if n_values == 1 else "#222222", marker
    return series


def _text(text: str, width: int) -> str:
    """A user's words for a figure, where a dollar sign would start a formula."""
    return textwrap.fill(text, width).replace("$", r"\$")


def _grid(titles: list[str], n_columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    n_rows = math.ceil(len(titles) / n_columns)
    figure = Figure(figsize=(max(7.0, width * n_columns + 1), height * n_rows + 0.9), layout="constrained")
    axes = [figure.add_subplot(n_rows, n_columns, number) for number in range(1, len(titles) + 1)]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(_text(title, 36 if n_columns > 1 else 80))
    return figure, axes


def _columns(n_panels: int, most: int = MAX_COLUMNS) -> int:
    return math.ceil(n_panels / math.ceil(n_panels / most))


def _finish(figure: Figure, handles: dict[str, Any], counts: list[int], middle: str, spread: str) -> Figure:
    """Add the legend, under a line that says what the intervals are and how many seeds they are over."""
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)}))) + " seed" + "s" * (max(counts) > 1)
    interval = f"{spread}: 95% confidence intervals" if max(counts) >= MIN_SEEDS else "Too few for an interval"
    labels = [_text(label, 60) for label in handles]
    fitting = int(figure.get_figwidth() / (0.7 + 0.07 * max((min(len(label), 60) for label in labels), default=0)))
    legend = figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=_columns(len(labels) or 1, max(fitting, 1)),
        fontsize=9, title=f"{middle} {seeds}. {interval}.", title_fontsize=9,
    )  # fmt: skip
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi - 0.5)
    return figure


def _curves(
    results: Results,
    y_label: str,
    *curves: _Curve,
    references: bool = False,
    zero: bool = False,
    logarithmic: bool = False,
) -> Figure | None:
    """:param curves: One to draw solid, and perhaps one to draw dashed"""
    series = _series(results)
    tables: dict[Cell, list[pd.DataFrame]] = {}
    for env, (setting, algo) in itertools.product(results.envs, series):
        runs = [results.curves[name] for name in results.finished(env, setting, algo).folder]
        drawn = [across_seeds([curve(env, logs) for logs in runs]) for curve in curves]
        if len(drawn[0]) > 1:
            tables[env, setting, algo] = drawn
    # In a sweep each variant has a panel, and the baselines are in all of them.
    swept = [algo for algo in results.algos if len(results.settings) > 1 and results.is_variant(algo)]
    panels = {
        (env, own): [cell for cell in tables if cell[0] == env and (cell[2] == own or cell[2] not in swept)]
        for env, own in itertools.product(results.envs, swept or [""])
    }
    if not (panels := {place: cells for place, cells in panels.items() if cells}):
        return None
    titles = [f"{results.label(own)} on {env}" if own else env for env, own in panels]
    n_columns = len(swept) if len(results.envs) > 1 and 1 < len(swept) <= MAX_COLUMNS else _columns(len(panels))
    figure, axes = _grid(titles, n_columns, 3.4, 3.0 if len(panels) > 1 else 3.6)
    handles, fixed, first_of_env = {}, {}, {}  # type: ignore[var-annotated]
    for number, (ax, ((env, _), cells)) in enumerate(zip(axes, panels.items(), strict=True)):
        if first_of_env.setdefault(env, ax) is not ax:
            ax.sharey(first_of_env[env])
        for order, cell in enumerate(cells):
            label, colour, marker = series[cell[1:]]
            for seeds, style in zip(tables[cell], _SOLID_AND_DASHED, strict=False):
                mean, n_seeds = seeds.mean(axis=1), seeds.count(axis=1)
                margin = (t_quantile(n_seeds - 1) * seeds.sem(axis=1)).where(n_seeds >= MIN_SEEDS)
                # Markers tell the lines apart in grey print. On dense curves they are spread out and staggered.
                every = 1 if len(seeds) <= 20 else (len(seeds) * (order % 6 + 1) // 42, len(seeds) // 6)
                (line,) = ax.plot(mean, color=colour, lw=1.5, marker=marker, ms=4, markevery=every, **style)
                handles.setdefault(label, line)
                # On a logarithmic axis, a band that reaches 0 runs off the bottom, and must not stretch the axis.
                kept = ax.dataLim.frozen()
                ax.fill_between(seeds.index, mean - margin, mean + margin, color=colour, alpha=0.13, linewidth=0)
                if logarithmic:
                    ax.dataLim.set(kept)
        if references:
            fixed |= _draw_references(ax.axhline, results, env)
        if zero:
            ax.axhline(0, color="black", linewidth=0.8)
        longest = results.runs.timesteps[(results.runs.env == env) & (results.runs.status == "finished")].max()
        ax.set(xlabel="Env steps", xlim=(0, 1.02 * longest), ylabel=y_label if number % n_columns == 0 else "")
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    for ax in first_of_env.values() if logarithmic else ():
        ax.set_yscale("log" if ax.dataLim.ymax > 0 else "linear")
    counts = [drawn[0].shape[1] for drawn in tables.values()]
    return _finish(figure, handles | fixed, counts, "Lines: means of", "Bands")


def _draw_references(draw: Callable[..., Any], results: Results, env: str) -> dict[str, Any]:
    """A sweep that changes the env has a line for each of its values."""
    rows = results.references[results.references.env == env].drop_duplicates(["name", "score"])
    return {
        "Random policy" if is_random else "Best constant action": draw(
            score, color="#666", linestyle="--" if is_random else ":", linewidth=1, zorder=1
        )
        for score, is_random in zip(rows.score, rows.name == "Random policy", strict=True)
    }


def _rows(results: Results, titles: list[str], x_label: str) -> tuple[Figure, list[Axes]]:
    """Panels with a row for each of the series."""
    names = []
    for (_, algo), (label, *_) in _series(results).items():
        names.append(_text(label if label == results.label(algo) else f"{results.label(algo)}, {label}", 56))
    n_columns, n_lines = _columns(len(titles), 3), 1 + max(name.count("\n") for name in names)
    figure, axes = _grid(titles, n_columns, 3.0, 0.9 + (0.2 + 0.14 * n_lines) * len(names))
    figure.set_figwidth(max(3.0 * n_columns, 5) + 0.4 + 0.075 * min(max(map(len, names)), 56))
    for number, ax in enumerate(axes):
        ax.set(xlabel=x_label, ylim=(len(names) - 0.4, -0.6))
        ax.set_yticks(range(len(names)), names if number % n_columns == 0 else [""] * len(names))
        ax.use_sticky_edges = False
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        ax.grid(axis="y", visible=False)
    return figure, axes


def _draw_interval(ax: Axes, row: int, colour: Any, n_seeds: int, middle: float, low: float, high: float) -> None:
    ax.plot([middle, middle], [row - 0.3, row + 0.3], color="black", linewidth=1.5)
    if n_seeds >= MIN_SEEDS:
        ax.barh(row, high - low, 0.6, left=low, color=colour, alpha=0.3)


def _by_seed(results: Results, measure: str) -> Figure | None:
    samples, name = results.samples(measure), MEASURES[measure]
    if not (envs := list(dict.fromkeys(env for (env, *_), sample in samples.items() if sample))):
        return None
    figure, axes = _rows(results, envs, name[0].upper() + name[1:] + " (s)" * (measure == "cpu_seconds"))
    handles: dict[str, Any] = {}
    for ax, env in zip(axes, envs, strict=True):
        for row, ((setting, algo), (_, colour, marker)) in enumerate(_series(results).items()):
            values = list(samples[env, setting, algo].values())
            # Spread out, so that seeds with one score can be counted.
            heights = row + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            ax.plot(values, heights, marker, color=colour, ms=6 if len(values) <= 12 else 4.5, mec="white", mew=0.4)
            _draw_interval(ax, row, colour, len(values), *mean_interval(values))
            if n_missing := results.n_planned[env, setting, algo] - len(values):
                place: Any = {"xycoords": ax.get_yaxis_transform(), "va": "center"}
                ax.annotate(f" {n_missing} missing", (1, row), color="#a00", fontsize=8, **place)
        if measure in ("score", "auc"):
            handles |= _draw_references(ax.axvline, results, env)
    return _finish(figure, handles, [len(sample) for sample in samples.values() if sample], "Marks:", "Boxes")


def _overall(results: Results) -> Figure | None:
    overall = {(row.setting, row.algo): row for row in summarize_overall(results).itertuples()}
    if not 0 < len(overall) <= MAX_DRAWN_CELLS:
        return None
    figure, (ax,) = _rows(results, [f"{len(results.envs)} envs"], f"Normalized {MEASURES[results.measure]}")
    for number, (cell, (_, colour, _)) in enumerate(_series(results).items()):
        if row := overall.get(cell):
            _draw_interval(ax, number, colour, row.seeds, row.iqm, row.iqm_low, row.iqm_high)
    counts = [row.seeds for row in overall.values()]
    return _finish(figure, {}, counts, "Lines: interquartile means, each env with", "Boxes")
