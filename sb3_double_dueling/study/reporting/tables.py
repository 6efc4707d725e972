"""The report's tables as text cells, and in Markdown and LaTeX."""

import math
import re

import pandas as pd

from sb3_double_dueling.study.reporting.statistics import MAX_SEEDS

MISSING = "-"
# pandas leaves these alone, and LaTeX's default font has other signs in their places.
_LATEX_SIGNS = str.maketrans({"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"})


def summary_cells(summary: pd.DataFrame) -> pd.DataFrame:
    """The summary for reading. A column that says nothing in this study is left out."""
    rows = [
        {
            "Setting": row.setting,
            "Variant": row.name,
            "Seeds": _count(row.seeds),
            "Failed": _count(row.failed),
            "Unfinished": _count(row.unfinished),
            "Steps": _count(row.timesteps),
            "Mean score": _interval(row.score, row.score_low, row.score_high),
            "Median": _interval(row.median),
            "Human": MISSING if math.isnan(row.human_normalized) else f"{row.human_normalized:.0%}",
            "Overestimation": _interval(row.overestimation, row.overestimation_low, row.overestimation_high),
            "Params": _count(row.n_parameters),
            "Time": _duration(row.training_seconds),
        }
        for row in summary.itertuples()
    ]
    is_needed = {
        "Setting": (summary.setting != "").any(),
        "Unfinished": summary.unfinished.sum() > 0,
        "Steps": any(steps > 1.01 * summary.timesteps.min() for steps in summary.timesteps.dropna()),
        "Human": summary.human_normalized.notna().any(),
    }
    return pd.DataFrame(rows).drop(columns=[name for name, needed in is_needed.items() if not needed])


def verdict_cells(verdicts: pd.DataFrame, question: str, estimate: str) -> pd.DataFrame:
    rows = [
        {
            "Setting": row.setting,
            question: row.question,
            "Verdict": row.verdict,
            estimate: _interval(row.estimate, row.low, row.high, signed=True),
            "p (Holm)": _p_value(row.p_holm),
            "Seeds to settle": _seeds(row.seeds_needed),
            "Runs left out": _count(row.runs_left_out),
        }
        for row in verdicts.itertuples()
    ]
    is_needed = {"Setting": (verdicts.setting != "").any(), "Runs left out": verdicts.runs_left_out.any()}
    unneeded = [name for name, needed in is_needed.items() if not needed]
    return pd.DataFrame(rows).drop(columns=unneeded, errors="ignore")


def is_text(column: str) -> bool:
    return column in ("Setting", "Variant", "Change", "Verdict")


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
    latex = latex.translate(_LATEX_SIGNS)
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


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return MISSING
    value, unit = (
        (seconds, "s") if seconds < 120 else (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    )
    return f"{value:.{1 if value < 10 else 0}f} {unit}"


def _p_value(p: float) -> str:
    return MISSING if math.isnan(p) else "below 0.001" if p < 0.001 else f"{p:.3f}"


def _seeds(needed: float) -> str:
    if math.isnan(needed):
        return MISSING
    return f"over {MAX_SEEDS:,}" if math.isinf(needed) else f"about {float(f'{needed:.2g}'):,.0f}"
