"""Reading a study folder into tables. Every planned run gets a row, whatever became of it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from rich.text import Text

from sb3_double_dueling.algorithms.variants import ALGOS, BASELINES
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.reporting.statistics import mean_interval

_RECORDED = (
    "planned_timesteps",
    "timesteps",
    "n_updates",
    "n_parameters",
    "training_seconds",
    "evaluation_seconds",
    "weights_sha256",
    "device",
    "engine",
)
_MEASURED = ("predicted_q", "true_return", "overestimation", "n_states", "n_left_out")
_OVER_TRAINING = ("mean_target_q", "cumulative_reward")
_RUN_COLUMNS = (
    *("setting", "algo", "seed", "status", "score", "score_sd", "human_normalized", "n_episodes", "n_capped"),
    *_MEASURED,
    *_OVER_TRAINING,
    *_RECORDED,
    *("continued_from", "n_failures", "error", "folder"),
)
_CURVE_COLUMNS = {
    files.EVALUATIONS: ["timesteps", "score", *_MEASURED],
    files.TRAINING: ["timesteps", "n_episodes", "score_sum", "cumulative_reward", "loss"],
    files.TARGET_Q: ["timesteps", "mean_target_q", "loss"],
}


@dataclass
class Results:
    """
    All that a study folder holds.

    :param study: The content of study.json
    :param runs: A row for each run. A baseline's setting is empty, since it is outside any sweep
    :param curves: For each finished run's folder, its logs by file name
    :param references: A row for each setting and policy that does not learn
    :param versions: The distinct library versions that runs used, by library
    :param problems: What could not be read or measured, apart from runs
    :param step_caps: The limits at which evaluation stopped episodes
    :param n_other_capped: How many it stopped, apart from the final agents'
    :param unchecked_runs: The folders of the runs that were started before the task was recorded
    """

    folder: Path
    study: dict[str, Any]
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)
    curves: dict[str, dict[str, pd.DataFrame]] = field(default_factory=dict)
    references: pd.DataFrame = field(default_factory=pd.DataFrame)
    versions: dict[str, set[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    step_caps: set[int] = field(default_factory=set)
    n_other_capped: int = 0
    unchecked_runs: list[str] = field(default_factory=list)

    @property
    def settings(self) -> list[str]:
        """The sweep's values, or one empty name without a sweep."""
        return list(self.study["settings"])

    @property
    def algos(self) -> list[str]:
        return [algo for algo in ALGOS if algo in set(self.runs.algo)]

    @property
    def on_other_tasks(self) -> list[str]:
        """The baselines that played without the variants' wrappers, as those of version 0.1.0 did."""
        shared = [files.wrappers_to_share(block, self.study["is_atari"]) for block in self.study["settings"].values()]
        blocks = self.study["baselines"]
        return [algo for algo in blocks if not all(files.has_wrappers(blocks[algo], wrappers) for wrappers in shared)]

    def count_capped(self, record: dict[str, Any], n_final: int = 0) -> None:
        self.n_other_capped += record.get("n_other_capped", 0)
        if n_final or record.get("n_other_capped"):
            self.step_caps.add(record.get("step_cap", self.study["step_cap"]))

    def planned(self, setting: str, algo: str) -> pd.DataFrame:
        own_setting = "" if algo in BASELINES else setting
        return self.runs[(self.runs.algo == algo) & (self.runs.setting == own_setting)]

    def finished(self, setting: str, algo: str) -> pd.DataFrame:
        planned = self.planned(setting, algo)
        return planned[planned.status == "finished"]

    def human_normalized(self, score: Any) -> Any:
        """0 is the published score of random play and 1 that of a human; NaN for other envs."""
        scale = self.study["human_scale"] or {"random": math.nan, "human": math.nan}
        return (score - scale["random"]) / (scale["human"] - scale["random"])


def read_results(folder: Path) -> Results:
    results = Results(folder, files.read_study(folder))
    if (folder / files.TASK).exists():
        results.unchecked_runs = files.read_json(folder / files.TASK)["unchecked_runs"]
    rows = [run | _read_run(results, run["folder"], run["algo"]) for run in results.study["runs"]]
    results.runs = pd.DataFrame(rows, columns=_RUN_COLUMNS)
    results.runs["human_normalized"] = results.human_normalized(results.runs.score)
    counts = [name for name in _RUN_COLUMNS if name.startswith("n_") or name.endswith(("timesteps", "_from"))]
    results.runs[counts] = results.runs[counts].astype("Int64")
    columns = ["setting", "name", "n_episodes", "score", "score_low", "score_high", "median"]
    results.references = pd.DataFrame(_read_references(results), columns=columns)
    return results


def _read_run(results: Results, name: str, algo: str) -> dict[str, Any]:
    folder = results.folder / name
    try:
        record = files.read_record(folder)
        row = {key: record.get(key) for key in _RECORDED} | {
            "n_failures": len(record.get("errors", [])),
            "error": _last_error(record),
        }
        if record["status"] != "finished":
            return row | {"status": "failed" if record["status"] == "failed" else "unfinished"}
        scores = _read_csv(folder / files.FINAL_SCORES, ["score", "capped"], record)
        curves = {
            file: _read_csv(folder / file, columns, record)
            for file, columns in _CURVE_COLUMNS.items()
            if file != files.TARGET_Q or algo not in BASELINES
        }
    except (OSError, ValueError, KeyError) as error:
        message = f"Its files cannot be read ({error}). Delete its folder to run it again."
        return {"status": "failed", "n_failures": 1, "error": message}
    results.curves[name] = curves
    results.count_capped(record, scores.capped.sum())
    for library, version in record["versions"].items():
        results.versions.setdefault(library, set()).add(version)
    return row | {
        "status": "finished",
        "score": scores.score.mean(),
        "score_sd": scores.score.std(),
        "n_episodes": len(scores),
        "n_capped": scores.capped.sum(),
        "continued_from": record["started_from"][-1],
        "mean_target_q": curves[files.TARGET_Q].mean_target_q.mean() if files.TARGET_Q in curves else math.nan,
        "cumulative_reward": curves[files.TRAINING].cumulative_reward.iloc[-1],
        **curves[files.EVALUATIONS].iloc[-1][list(_MEASURED)],
    }


def _last_error(record: dict[str, Any]) -> str:
    """Without the terminal codes that some libraries put in their messages."""
    return Text.from_ansi("".join(record.get("errors", [])[-1:])).plain


def _read_csv(path: Path, columns: list[str], record: dict[str, Any]) -> pd.DataFrame:
    # A file cut short, as by an interrupted copy, would still parse.
    if path.stat().st_size != record["file_sizes"][path.name]:
        raise ValueError(f"{path.name} has changed since the run ended")
    return pd.read_csv(path, usecols=columns, dtype=float)


def _read_references(results: Results) -> list[tuple[Any, ...]]:
    rows = []
    for setting, name in results.study["references"].items():
        try:
            record = files.read_record(results.folder / name)
            if record["status"] != "finished":
                raise ValueError(_last_error(record) or "it has not run yet")
        except ValueError as error:
            results.problems.append(f"The random policy's score is missing: {error}")
            continue
        results.count_capped(record)
        for policy, scores in record["scores"].items():
            rows.append((setting, policy, len(scores), *mean_interval(scores), pd.Series(scores).median()))
    return rows


def summarize(results: Results) -> pd.DataFrame:
    """A row for each setting and algorithm, then for each policy that does not learn."""
    rows = []
    for setting in results.settings:
        for algo in results.algos:
            planned, finished = results.planned(setting, algo), results.finished(setting, algo)
            row = {
                "setting": setting,
                "algo": algo,
                "name": ALGOS[algo].label,
                "seeds": len(finished),
                "failed": (planned.status == "failed").sum(),
                "unfinished": (planned.status == "unfinished").sum(),
                "median": finished.score.median(),
            }
            for name in ("score", "overestimation"):
                interval = mean_interval(finished[name].dropna().tolist())
                row |= zip((name, f"{name}_low", f"{name}_high"), interval, strict=True)
            means = (
                "n_episodes",
                "predicted_q",
                "true_return",
                *_OVER_TRAINING,
                "timesteps",
                "n_parameters",
                "training_seconds",
            )
            rows.append(row | {name: finished[name].astype(float).mean() for name in means})
        rows += results.references[results.references.setting == setting].to_dict("records")
    summary = pd.DataFrame(rows)
    summary["human_normalized"] = results.human_normalized(summary.score)
    counts = ["seeds", "failed", "unfinished", "n_episodes", "timesteps", "n_parameters"]
    summary[counts] = summary[counts].astype(float).round().astype("Int64")
    first = ["setting", "algo", "name", "seeds", "failed", "unfinished", "score", "score_low", "score_high"]
    return summary[first + [name for name in summary.columns if name not in first]]
