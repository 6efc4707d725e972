"""The report's tables as text cells, and in Markdown and LaTeX."""

import math
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from sb3_double_dueling.study.folder import duration
from sb3_double_dueling.study.reporting.results import Results
from sb3_double_dueling.study.reporting.statistics import MAX_SEEDS

MISSING = "-"
# pandas leaves these alone, and LaTeX's default font has other signs in their places.
_LATEX_SIGNS = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})


def summary_cells(summary: pd.DataFrame, results: Results) -> pd.DataFrame:
    """The summary for reading."""
    kinds = {env: results.overestimation_column(env) for env in results.envs}
    rows = []
    for row in summary.itertuples():

        def interval(name: str, row: Any = row) -> str:
            return _interval(*(getattr(row, name + end) for end in ("", "_low", "_high")))

        def measure(name: str, brief: str, unit: str = "") -> str:
            return interval(name) + unit if name == results.measure and brief != MISSING else brief

        is_seen = kinds[row.env] == "seen_overestimation"
        rows.append(
            _place(row)
            | {
                "Agent": row.name,
                "Seeds": _count(row.seeds),
                "Failed": _count(row.failed) if summary.failed.any() else MISSING,
                "Unfinished": _count(row.unfinished) if summary.unfinished.any() else MISSING,
                "Steps": _count(row.timesteps) if results.has_unequal_steps else MISSING,
                "Mean score": interval("score"),
                "Median": _interval(row.median),
                "Human": _percent(row.human_normalized),
                "AUC": measure("auc", _interval(row.auc)),
                "Success": measure("success_rate", _percent(row.success_rate)),
                "Overestimation": MISSING if is_seen else interval("overestimation"),
                "Seen overestimation": interval("seen_overestimation") if is_seen else MISSING,
                "Params": _count(row.n_parameters),
                "CPU time": measure("cpu_seconds", duration(row.cpu_seconds), " s"),
                # Runs of version 0.1.0 have no other.
                "Time": duration(row.training_seconds) if math.isnan(row.cpu_seconds) else MISSING,
            }
        )
    return _table(rows)


def overall_cells(overall: pd.DataFrame) -> pd.DataFrame:
    return _table(
        _place(row) | {"Agent": row.name, "Seeds": _count(row.seeds), "IQM": _interval(*row[-3:])}
        for row in overall.itertuples()
    )


def verdict_cells(verdicts: pd.DataFrame, question: str, estimate: str) -> pd.DataFrame:
    return _table(
        _place(row)
        | {
            question: row.question,
            "Verdict": row.verdict,
            estimate: _interval(row.estimate, row.low, row.high, signed=True),
            "p (Holm)": _p_value(row.p_holm),
            "Seeds to settle": _seeds(row.seeds_needed),
            "Runs left out": _count(row.runs_left_out) if verdicts.runs_left_out.any() else MISSING,
        }
        for row in verdicts.itertuples()
    )


def _place(row: Any) -> dict[str, str]:
    return {"Env": row.env, "Setting": row.setting}


def _table(rows: Iterable[dict[str, str]]) -> pd.DataFrame:
    """A column that says nothing in this study is left out."""
    cells = pd.DataFrame(rows)
    return cells.loc[:, ~cells.isin(["", MISSING]).all()]


def by_heading(cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The rows in groups, each under its env and setting."""
    places = [name for name in ("Env", "Setting") if name in cells]
    groups = cells.groupby(places, sort=False) if places else [((), cells)] * (not cells.empty)
    return [(": ".join(filter(None, place)), rows.drop(columns=places)) for place, rows in groups]


def is_text(column: str) -> bool:
    return column in ("Env", "Setting", "Agent", "Change", "Verdict")


def to_markdown(cells: pd.DataFrame) -> str:
    def line(values: list[str]) -> str:
        return "| " + " | ".join(values) + " |\n"

    def escaped(values: list[str]) -> list[str]:
        return [re.sub(r"([\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\()", r"\\\1", value) for value in values]

    rule = [":--" if is_text(name) else "--:" for name in cells.columns]
    return "".join(map(line, [list(cells.columns), rule, *map(escaped, cells.to_numpy().tolist())]))


def to_latex(cells: pd.DataFrame) -> str:
    """A ``tabular`` that needs the booktabs package."""
    alignment = "".join("l" if is_text(name) else "r" for name in cells.columns)
    latex = cells.to_latex(index=False, escape=True, column_format=alignment)
    # The end of the row before, or the rule, would take a first [ or * as its own argument.
    latex = re.sub(r"(?m)^(?=[\[*])", "{}", latex.translate(_LATEX_SIGNS))
    return re.sub(r"(?<=[ \[])-(?=\d)", "$-$", latex)


def _interval(value: float, low: float = math.nan, high: float = math.nan, signed: bool = False) -> str:
    """A number and its interval, to three digits of the largest, or up to six to tell the ends apart."""
    if math.isnan(value):
        return MISSING
    largest = abs(value) if math.isnan(low) else max(abs(low), abs(high))
    exponent = math.floor(math.log10(largest)) if 0 < largest < math.inf else 2
    decimals = max(2 - exponent, 0)
    if 1e-5 * largest < high - low < math.inf:
        decimals = max(decimals, -math.floor(math.log10(high - low)))
    # No thousands separator, which would blur the comma between the two ends.
    style = f".{decimals}f" if -5 < exponent < 7 else ".2e"
    text = f"{value:{'+' if signed else ''}{style}}"
    return text if math.isnan(low) else f"{text} [{low:{style}}, {high:{style}}]"


def _count(value: float) -> str:
    return MISSING if pd.isna(value) else f"{value:,}"


def _percent(share: float) -> str:
    return MISSING if math.isnan(share) else f"{share:.0%}"


def _p_value(p: float) -> str:
    return MISSING if math.isnan(p) else "below 0.001" if p < 0.001 else f"{p:.3f}"


def _seeds(needed: float) -> str:
    if math.isnan(needed):
        return MISSING
    return f"over {MAX_SEEDS:,}" if math.isinf(needed) else f"about {float(f'{needed:.2g}'):,.0f}"
