"""Reading a study folder into tables. Every planned run gets a row, whatever became of it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.text import Text

from sb3_double_dueling.algorithms.variants import VARIANTS
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.reporting.statistics import Sample, contrast_of_iqms, mean_interval

ALL_ENVS = "All envs"
# An env, a setting of the sweep, and an agent.
Cell = tuple[str, str, str]

_RECORDED = (
    *("planned_timesteps", "timesteps", "n_updates", "n_parameters"),
    *("cpu_seconds", "training_seconds", "evaluation_seconds", "weights_sha256", "device", "engine"),
)
_MEASURED = (
    *("success_rate", "predicted_q", "true_return", "overestimation", "n_states", "n_left_out"),
    *("seen_overestimation", "seen_share"),
)
_OVER_TRAINING = ("mean_target_q", "cumulative_reward")
_RUN_COLUMNS = (
    *("env", "setting", "algo", "seed", "status", "score", "score_sd", "auc", "human_normalized"),
    *("n_episodes", "n_capped", *_MEASURED, *_OVER_TRAINING, *_RECORDED),
    *("continued_from", "n_failures", "error", "folder"),
)
_CURVE_COLUMNS = {
    files.EVALUATIONS: ["timesteps", "score", *_MEASURED],
    files.TRAINING: ["timesteps", "n_episodes", "score_sum", "cumulative_reward"],
    files.TARGET_Q: ["timesteps", "mean_target_q", "loss"],
}


@dataclass
class Results:
    """
    All that a study folder holds.

    :param study: The content of study.json
    :param runs: A row for each run. A baseline's setting is empty, since it is outside any sweep
    :param curves: For each finished run's folder, its logs by file name
    :param records: For each finished run's folder, its run.json
    :param references: A row for each env, setting and policy that does not learn
    :param problems: What could not be read or measured, apart from runs
    :param step_caps: The limits at which evaluation stopped episodes
    :param n_other_capped: How many it stopped, apart from the final agents'
    :param unchecked_runs: The folders of the runs that were started before the task was recorded
    """

    folder: Path
    study: dict[str, Any]
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)
    curves: dict[str, dict[str, pd.DataFrame]] = field(default_factory=dict)
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    references: pd.DataFrame = field(default_factory=pd.DataFrame)
    problems: list[str] = field(default_factory=list)
    step_caps: set[int] = field(default_factory=set)
    n_other_capped: int = 0
    unchecked_runs: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.measure: str = self.study["experiment"]["measure"]
        self.envs: list[str] = list(self.study["envs"])
        #: The sweep's values, or one empty name without a sweep
        self.settings: list[str] = list(self.study["sweep"])
        agents = self.study["agents"]
        self.algos: list[str] = [algo for algo in VARIANTS if algo in agents]
        self.algos += sorted((algo for algo in agents if algo not in VARIANTS), key=self.is_variant, reverse=True)
        self._samples: dict[str, dict[Cell, Sample]] = {}

    def is_variant(self, algo: str) -> bool:
        return self.study["agents"][algo]["is_variant"]

    def envs_in(self, env: str) -> list[str]:
        return self.envs if env == ALL_ENVS else [env]

    def cells(self) -> Iterator[Cell]:
        return (cell for cell in product(self.envs, self.settings, self.algos) if self.n_planned[cell])

    @cached_property
    def sources(self) -> dict[str, dict[str, str]]:
        """Where each baseline's settings come from, by env. The zoo has none for most envs."""
        sources: dict[str, dict[str, str]] = {}
        for name, env in self.study["envs"].items():
            for algo, block in env["baselines"].items():
                is_tuned = block.keys() - {"policy", *files.TASK_KEYS, *self.study["agents"][algo]["settings"]}
                sources.setdefault(algo, {})[name] = "zoo settings" if is_tuned else "defaults"
        return sources

    def label(self, algo: str, env: str = ALL_ENVS) -> str:
        agent, sources = self.study["agents"][algo], self.sources.get(algo, {})
        source = " or ".join(sorted({sources[name] for name in self.envs_in(env) if name in sources}))
        return agent["label"] + f" ({source})" * bool(source and not agent["is_labelled"])

    @cached_property
    def on_other_tasks(self) -> set[str]:
        """The baselines that played without the variants' wrappers, as those of version 0.1.0 did."""
        return {
            algo
            for env in self.study["envs"].values()
            for shared, (algo, block) in product(env["settings"].values(), env["baselines"].items())
            for key, wrappers in files.wrappers_to_share(shared, env["is_atari"]).items()
            if files.task_of(block)[key] != wrappers
        }

    @cached_property
    def has_unequal_steps(self) -> bool:
        steps = self.runs.groupby("env").timesteps
        return bool((steps.max() > 1.01 * steps.min()).any())

    def count_capped(self, record: dict[str, Any], n_final: int = 0) -> None:
        self.n_other_capped += record.get("n_other_capped", 0)
        if n_final or record.get("n_other_capped"):
            self.step_caps.add(record.get("step_cap", self.study["step_cap"]))

    @cached_property
    def _rows(self) -> dict[Cell, list[int]]:
        """Each cell's rows of ``runs``. Every setting shows the same runs of a baseline."""
        rows: dict[Cell, list[int]] = {cell: [] for cell in product(self.envs, self.settings, self.algos)}
        for row, (env, own, algo) in enumerate(zip(self.runs.env, self.runs.setting, self.runs.algo, strict=True)):
            for setting in [own] if self.is_variant(algo) else self.settings:
                rows[env, setting, algo].append(row)
        return rows

    @cached_property
    def n_planned(self) -> Counter[Cell]:
        return Counter({cell: len(rows) for cell, rows in self._rows.items()})

    def planned(self, *cell: Any) -> pd.DataFrame:
        return self.runs.iloc[self._rows[cell]]

    def finished(self, *cell: Any) -> pd.DataFrame:
        planned = self.planned(*cell)
        return planned[planned.status == "finished"]

    def samples(self, column: str) -> dict[Cell, Sample]:
        """Each cell's values of a column of ``runs``, by seed, from the finished runs that have one."""
        if column not in self._samples:
            values = self.runs[column].where(self.runs.status == "finished").astype(float).tolist()
            seeds = self.runs.seed.tolist()
            self._samples[column] = {
                cell: {seeds[row]: values[row] for row in rows if not math.isnan(values[row])}
                for cell, rows in self._rows.items()
            }
        return self._samples[column]

    def overestimation_column(self, env: str) -> str:
        """One kind for all the runs on an env, so that none is left out for how its episodes ended."""
        runs = self.runs[(self.runs.env == env) & (self.runs.n_states == 0)]
        return "seen_overestimation" if runs.seen_overestimation.notna().any() else "overestimation"

    @cached_property
    def is_human_normalized(self) -> bool:
        return self.measure in ("score", "auc") and all(env["human_scale"] for env in self.study["envs"].values())

    def scale(self, env: str) -> tuple[float, float]:
        """The zero and the unit of the study's measure on an env. Neither depends on which agent did what."""
        if self.measure == "success_rate":
            return 0, 1
        if self.is_human_normalized:
            published = self.study["envs"][env]["human_scale"]
            return published["random"], published["human"] - published["random"]
        values = self.runs[self.measure][(self.runs.env == env) & (self.runs.status == "finished")].astype(float)
        random = self.references.score[(self.references.env == env) & (self.references.name == "Random policy")]
        zero = 0 if self.measure == "cpu_seconds" else random.mean() if len(random) else values.min()
        return zero, (values - zero).abs().max() or 1

    @cached_property
    def normalized(self) -> dict[Cell, Sample]:
        scales = {env: self.scale(env) for env in self.envs}
        return {
            (env, *cell): {seed: (value - scales[env][0]) / scales[env][1] for seed, value in sample.items()}  # type: ignore[misc]
            for (env, *cell), sample in self.samples(self.measure).items()
        }


def read_results(folder: Path) -> Results:
    results = Results(folder, files.read_study(folder))
    if (folder / files.TASK).exists():
        results.unchecked_runs = files.read_json(folder / files.TASK)["unchecked_runs"]
    rows = [run | _read_run(results, run["folder"], run["algo"]) for run in results.study["runs"]]
    runs = results.runs = pd.DataFrame(rows, columns=_RUN_COLUMNS)
    runs["human_normalized"] = _human_normalized(results, runs)
    counts = [name for name in _RUN_COLUMNS if name.startswith("n_") or name.endswith(("timesteps", "_from"))]
    runs[counts] = runs[counts].astype("Int64")
    columns = ["env", "setting", "name", "n_episodes", "score", "score_low", "score_high", "median", "success_rate"]
    results.references = pd.DataFrame(_read_references(results), columns=columns)
    return results


def _human_normalized(results: Results, rows: pd.DataFrame) -> pd.Series:
    """0 is the published score of random play and 1 that of a human; NaN for other envs."""
    scales = [results.study["envs"][env]["human_scale"] or {} for env in rows.env]
    published = pd.DataFrame(scales, columns=["random", "human"], dtype=float)
    return (rows.score - published.random) / (published.human - published.random)


def _read_run(results: Results, name: str, algo: str) -> dict[str, Any]:
    folder = results.folder / name
    try:
        record = files.read_record(folder)
        row = {key: record.get(key) for key in _RECORDED}
        row |= {"n_failures": len(record.get("errors", [])), "error": _last_error(record)}
        if record["status"] != "finished":
            return row | {"status": "failed" if record["status"] == "failed" else "unfinished"}
        scores = _read_csv(folder / files.FINAL_SCORES, ["score", "capped"], record)
        curves = {
            file: _read_csv(folder / file, columns, record)
            for file, columns in _CURVE_COLUMNS.items()
            if file != files.TARGET_Q or results.is_variant(algo)
        }
    except (OSError, ValueError, KeyError) as error:
        message = f"Its files cannot be read ({error}). Delete its folder to run it again."
        return {"status": "failed", "n_failures": 1, "error": message}
    results.curves[name], results.records[name] = curves, record
    results.count_capped(record, scores.capped.sum())
    evaluations, n_points = curves[files.EVALUATIONS], results.study["experiment"]["n_evaluations"]
    # At the same steps for every run, wherever its rollouts happened to end.
    steps = np.linspace(0, record["planned_timesteps"], n_points + 1)[1:]
    return row | {
        "status": "finished",
        "score": scores.score.mean(),
        "score_sd": scores.score.std(),
        "auc": np.interp(steps, evaluations.timesteps, evaluations.score).mean(),
        "n_episodes": len(scores),
        "n_capped": scores.capped.sum(),
        "continued_from": record["started_from"][-1],
        "mean_target_q": curves[files.TARGET_Q].mean_target_q.mean() if files.TARGET_Q in curves else math.nan,
        "cumulative_reward": curves[files.TRAINING].cumulative_reward.iloc[-1],
        **evaluations.iloc[-1][list(_MEASURED)],
    }


def _last_error(record: dict[str, Any]) -> str:
    """Without the terminal codes that some libraries put in their messages."""
    return Text.from_ansi("".join(record.get("errors", [])[-1:])).plain


def _read_csv(path: Path, columns: list[str], record: dict[str, Any]) -> pd.DataFrame:
    # A file cut short, as by an interrupted copy, would still parse.
    if path.stat().st_size != record["file_sizes"][path.name]:
        raise ValueError(f"{path.name} has changed since the run ended")
    return pd.read_csv(path, dtype=float).reindex(columns=columns)


def _read_references(results: Results) -> Iterator[tuple[Any, ...]]:
    for env, setting in product(results.envs, results.settings):
        try:
            record = files.read_record(results.folder / results.study["envs"][env]["references"][setting])
            if record["status"] != "finished":
                raise ValueError(_last_error(record) or "it has not run yet")
        except ValueError as error:
            results.problems.append(f"The random policy's score on {env} is missing: {error}")
            continue
        results.count_capped(record)
        for policy, scores in record["scores"].items():
            success_rate = record.get("success_rates", {}).get(policy, math.nan)
            yield env, setting, policy, len(scores), *mean_interval(scores), np.median(scores), success_rate


def summarize(results: Results) -> pd.DataFrame:
    """A row for each env, setting and agent, and for each policy that does not learn."""
    rows = []
    means = ("n_episodes", "predicted_q", "true_return", "seen_share", *_OVER_TRAINING)
    for env, setting in product(results.envs, results.settings):
        for algo in (algo for algo in results.algos if results.n_planned[env, setting, algo]):
            statuses, finished = results.planned(env, setting, algo).status, results.finished(env, setting, algo)
            row: dict[str, Any] = {"env": env, "setting": setting, "algo": algo, "name": results.label(algo, env)}
            row["seeds"] = len(finished)
            row |= {status: (statuses == status).sum() for status in ("failed", "unfinished")}
            for name in (*files.MEASURES, "overestimation", "seen_overestimation"):
                interval = mean_interval(list(results.samples(name)[env, setting, algo].values()))
                row |= zip((name, f"{name}_low", f"{name}_high"), interval, strict=True)
            row |= finished[[*means, "timesteps", "n_parameters", "training_seconds"]].astype(float).mean().to_dict()
            rows.append(row | {"median": finished.score.median()})
        references = results.references
        rows += references[(references.env == env) & (references.setting == setting)].to_dict("records")
    summary = pd.DataFrame(rows)
    summary["human_normalized"] = _human_normalized(results, summary)
    counts = ["seeds", "failed", "unfinished", "n_episodes", "timesteps", "n_parameters"]
    summary[counts] = summary[counts].astype(float).round().astype("Int64")
    return summary


def summarize_overall(results: Results) -> pd.DataFrame:
    """With several envs, a row for each setting and agent that has finished on all of them."""
    rows = []
    for setting, algo in product(results.settings, results.algos) if len(results.envs) > 1 else ():
        by_env = [results.normalized[env, setting, algo] for env in results.envs]
        if all(by_env):
            estimate = contrast_of_iqms([(1, by_env)])
            rows.append((ALL_ENVS, setting, algo, results.label(algo), estimate.n_seeds, *estimate.interval()))
    return pd.DataFrame(rows, columns=["env", "setting", "algo", "name", "seeds", "iqm", "iqm_low", "iqm_high"])
