"""The report's figures: a column for each sweep value, and a colour for each variant."""

import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from sb3_double_dueling.algorithms.variants import ALGOS, BASELINES
from sb3_double_dueling.study.folder import EVALUATIONS, TARGET_Q, TRAINING
from sb3_double_dueling.study.reporting.results import Results
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS, mean_interval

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
    "text.parse_math": False,  # A user's "$" stays a dollar sign.
}
MAX_COLUMNS = 4
MAX_POINTS = 200
# Beyond this a figure is too large to read, and takes minutes and gigabytes to draw.
MAX_DRAWN_SETTINGS = 32

# A run's logs, by file name -> one value for each step.
_Curve = Callable[[dict[str, pd.DataFrame]], pd.Series]


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def draw_figures(results: Results) -> Iterator[Plot]:
    """Draw each figure in turn. Consume this, and save the figures, with ``STYLE`` in force."""
    if len(results.settings) > MAX_DRAWN_SETTINGS:
        return
    n_seeds = int(results.runs[results.runs.status == "finished"].groupby(["setting", "algo"]).size().max())
    bands = " Lines are means over the seeds, and bands one standard error." if n_seeds > 1 else " One seed each."
    has_baselines = bool(set(results.algos) & BASELINES.keys())
    units = " Rewards are clipped as in training." if results.study["is_atari"] else ""
    epsilon, n_episodes = results.study["experiment"]["eval_epsilon"], results.study["curve_episodes"]

    caption = "Each mark is one seed's final agent."
    caption += " The black bar is their mean." * (n_seeds > 1)
    caption += " The box is its 95% interval." * (n_seeds >= MIN_SEEDS)
    yield Plot("final_scores", "Final score of each seed", caption, _final_scores(results))

    caption = f"{n_episodes} episodes a point, with epsilon {epsilon:g}. The last point is the final score."
    figure = _curves(results, _column(EVALUATIONS, "score"), "Score", references=True)
    yield Plot("evaluation_score", "Evaluation score", caption + bands, figure)

    caption = "Above: max Q (solid) and the return obtained (dashed). Below: the gap; over 0, Q is too high."
    yield Plot("overestimation", "Predicted Q against true return", caption + units + bands, _bias(results))

    caption = "The mean TD target of the training batches. A lower one is not by itself a more accurate one."
    caption += " The baselines do not record it." * has_baselines
    figure = _curves(results, _column(TARGET_Q, "mean_target_q"), "Mean target Q")
    yield Plot("target_q", "Mean target Q", caption + bands, figure)

    caption = "The score of the training episodes, exploration included, over the last tenth of the steps."
    figure = _curves(results, _smoothed_reward, "Episode score", references=True)
    yield Plot("training_reward", "Smoothed training reward", caption + bands, figure)

    caption = "The sum of all the rewards collected in training so far."
    last_rows = [logs[TRAINING].iloc[-1] for logs in results.curves.values()]
    if len(last_rows) > 1 and len({row.cumulative_reward / row.timesteps for row in last_rows}) == 1:
        caption += " Every run earned the same for a step, so the lines coincide."
    figure = _curves(results, _column(TRAINING, "cumulative_reward"), "Cumulative reward")
    yield Plot("cumulative_reward", "Cumulative reward", caption + units + bands, figure)

    caption = "The training loss, on a logarithmic axis."
    caption += " QR-DQN's is summed over its quantiles, so it is on another scale." * ("qrdqn" in results.algos)
    yield Plot("loss", "Loss", caption + bands, _curves(results, _loss, "Loss", logarithmic=True))


def _column(file: str, name: str) -> _Curve:
    def curve(logs: dict[str, pd.DataFrame]) -> pd.Series:
        return logs[file].groupby("timesteps")[name].mean() if file in logs else pd.Series(dtype=float)

    return curve


def _loss(logs: dict[str, pd.DataFrame]) -> pd.Series:
    return _column(TARGET_Q if TARGET_Q in logs else TRAINING, "loss")(logs)


def _smoothed_reward(logs: dict[str, pd.DataFrame]) -> pd.Series:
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


def _grid(results: Results, y_labels: list[str], height: float = 3.3) -> tuple[Figure, dict[str, list[Axes]]]:
    """A figure with a column of panels for each setting, wrapped, and one y axis for each kind of panel."""
    n_blocks = math.ceil(len(results.settings) / MAX_COLUMNS)
    n_columns = math.ceil(len(results.settings) / n_blocks)
    n_rows = n_blocks * len(y_labels)
    figure = Figure(figsize=(max(8.0, 3.3 * n_columns + 1), height * n_rows + 0.9), layout="constrained")
    layout = figure.add_gridspec(n_rows, n_columns)
    panels: dict[str, list[Axes]] = {}
    for index, setting in enumerate(results.settings):
        block, column = divmod(index, n_columns)
        first = panels.get(results.settings[0])
        axes = []
        for row, label in enumerate(y_labels):
            ax = figure.add_subplot(layout[block * len(y_labels) + row, column], sharey=first[row] if first else None)
            ax.set_ylabel(label if column == 0 else "")
            ax.tick_params(labelleft=column == 0)
            ax.yaxis.set_major_formatter(FuncFormatter(_tick))
            axes.append(ax)
        title = setting or results.study["experiment"]["env"]
        axes[0].set_title(textwrap.fill(title, 38 if n_columns > 1 else 90))
        panels[setting] = axes
    return figure, panels


def _tick(value: float, _position: int) -> str:
    return f"{round(value, 12) + 0.0:,.7g}".replace("e-", "e–").replace("-", "−")


def _curves(
    results: Results, curve: _Curve, y_label: str, *, references: bool = False, logarithmic: bool = False
) -> Figure:
    figure, panels = _grid(results, [y_label])
    handles: dict[str, Line2D] = {}
    for setting, (ax,) in panels.items():
        handles |= _draw_algos(ax, results, setting, curve)
        if references:
            handles |= _draw_references(ax, results, setting)
    if logarithmic and handles and ax.get_ylim()[1] > 0:
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        ticks = LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5))
        ax.yaxis.set_major_locator(ticks if high > 5 * low else MaxNLocator(5))
        ax.yaxis.set_major_formatter(FuncFormatter(_tick))
        ax.yaxis.set_minor_formatter(NullFormatter())
    _add_legend(figure, handles)
    return figure


def _bias(results: Results) -> Figure:
    figure, panels = _grid(results, ["Value", "Predicted Q − true return"], height=2.8)
    handles: dict[str, Line2D] = {}
    for setting, (upper, lower) in panels.items():
        handles |= _draw_algos(upper, results, setting, _column(EVALUATIONS, "predicted_q"))
        _draw_algos(upper, results, setting, _column(EVALUATIONS, "true_return"), linestyle="--", mfc="white")
        _draw_algos(lower, results, setting, _column(EVALUATIONS, "overestimation"))
        lower.axhline(0, color="black", linewidth=0.8)
        upper.set_xlabel("")
    for label, style, fill in [("Predicted Q", "-", "black"), ("True return", "--", "white")]:
        handles[label] = Line2D([], [], color="black", marker="o", ms=4, ls=style, mfc=fill)
    _add_legend(figure, handles)
    return figure


def _draw_algos(ax: Axes, results: Results, setting: str, curve: _Curve, **style: Any) -> dict[str, Line2D]:
    handles: dict[str, Line2D] = {}
    for algo in results.algos:
        seeds = across_seeds([curve(results.curves[name]) for name in results.finished(setting, algo).folder])
        if seeds.empty:
            continue
        label, colour, marker = ALGOS[algo].label, ALGOS[algo].colour, ALGOS[algo].marker
        mean, error = seeds.mean(axis=1), seeds.sem(axis=1)
        # Markers tell the lines apart in grey print. On dense curves they are spread out and staggered.
        every = 1 if len(seeds) <= 20 else (len(seeds) * (len(handles) + 1) // 42, len(seeds) // 6)
        (handles[label],) = ax.plot(mean, color=colour, lw=1.5, marker=marker, ms=4, markevery=every, **style)
        ax.fill_between(seeds.index, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    if not handles:
        ax.text(0.5, 0.6, "Nothing was recorded", ha="center", color="#555", transform=ax.transAxes)
    longest = results.runs.timesteps[results.runs.status == "finished"].max()
    ax.set(xlabel="Env steps", xlim=(0, 1.02 * longest))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    return handles


def _draw_references(ax: Axes, results: Results, setting: str, vertical: bool = False) -> dict[str, Line2D]:
    rows = results.references[results.references.setting == setting]
    draw = ax.axvline if vertical else ax.axhline
    return {
        row.name: draw(row.score, color="#444", linestyle=style, linewidth=1, zorder=1)
        for row, style in zip(rows.itertuples(), ("--", ":"), strict=False)
    }


def _final_scores(results: Results) -> Figure:
    algos = results.algos
    figure, panels = _grid(results, [""], height=0.9 + 0.42 * len(algos))
    handles: dict[str, Line2D] = {}
    first = next(iter(panels.values()))[0]
    for setting, (ax,) in panels.items():
        for row, algo in enumerate(algos):
            scores = results.finished(setting, algo).score.tolist()
            n_missing = len(results.planned(setting, algo)) - len(scores)
            colour, marker = ALGOS[algo].colour, ALGOS[algo].marker
            # Spread out, so that seeds with one score can be counted.
            heights = row + np.linspace(-0.3, 0.3, len(scores) + 2)[1:-1]
            ax.plot(scores, heights, marker, color=colour, ms=7 if len(scores) <= 12 else 4.5, mec="white", mew=0.4)
            mean, low, high = mean_interval(scores)
            if len(scores) > 1:
                ax.plot([mean, mean], [row - 0.3, row + 0.3], color="black", linewidth=1.5)
            if len(scores) >= MIN_SEEDS:
                ax.barh(row, high - low, 0.6, left=low, color=colour, alpha=0.2)
            if n_missing:
                place: Any = {"xycoords": ax.get_yaxis_transform(), "ha": "right", "va": "center"}
                ax.annotate(f"{n_missing} missing", (1, row), color="#a00", fontsize=8, **place)
        handles |= _draw_references(ax, results, setting, vertical=True)
        ax.set(xlabel="Final score", ylim=(len(algos) - 0.4, -0.6))
        ax.use_sticky_edges = False
        ax.set_yticks(range(len(algos)), [ALGOS[algo].label for algo in algos])
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        ax.xaxis.set_major_formatter(FuncFormatter(_tick))
        ax.grid(axis="y", visible=False)
        if ax is not first:
            ax.sharex(first)
    first.autoscale(axis="x")
    if (results.runs.status != "finished").any():  # Room to say so.
        left, right = first.get_xlim()
        first.set_xlim(left, right + 0.25 * (right - left))
    _add_legend(figure, handles)
    return figure


def _add_legend(figure: Figure, handles: dict[str, Line2D]) -> None:
    if handles:
        n_rows = math.ceil(len(handles) / 4)
        n_columns = math.ceil(len(handles) / n_rows)
        figure.legend(
            handles.values(), handles.keys(), loc="outside lower center", ncols=n_columns, fontsize=9, handlelength=3
        )
