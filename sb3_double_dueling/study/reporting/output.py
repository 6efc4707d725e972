"""Writing a study's report: to the terminal, as one HTML file, and as tables and figures."""

import base64
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sb3_double_dueling.algorithms.variants import ALGOS, VARIANTS
from sb3_double_dueling.storage.files import atomic_write
from sb3_double_dueling.study.folder import brief, write_text
from sb3_double_dueling.study.reporting import notes, tables
from sb3_double_dueling.study.reporting.figures import STYLE, draw_figures
from sb3_double_dueling.study.reporting.results import Results, read_results, summarize
from sb3_double_dueling.study.reporting.verdicts import overestimation_verdicts, score_verdicts

_TERMINAL_STYLES = {"helps": "bold green", "hurts": "bold red", "overestimates": "bold", "underestimates": "bold"}


@dataclass(frozen=True, repr=False)
class Report:
    """
    What a study found.

    :param path: Its report.html
    :param runs: A row for each planned run, as in runs.csv
    :param summary: A row for each setting and variant, as in summary.csv
    :param verdicts: A row for each question, as in verdicts.csv
    :param notes: What is missing from the tables, or could mislead
    :param is_complete: Whether every planned run finished
    """

    path: Path
    runs: pd.DataFrame
    summary: pd.DataFrame
    verdicts: pd.DataFrame
    notes: list[str]
    is_complete: bool

    def __repr__(self) -> str:
        return f"<Report of {len(self.runs)} runs: {self.path}>"


def report(folder: str | os.PathLike[str], *, verbose: bool = True) -> Report:
    """
    Write the report of a study, finished or not, into its folder.

    :param folder: The ``out`` folder of :func:`compare`
    :param verbose: Whether to print the table and the verdict
    :raises ValueError: If the folder holds no study that this version can read
    """
    results = read_results(Path(folder).expanduser())
    summary, scores, biases = summarize(results), score_verdicts(results), overestimation_verdicts(results)
    verdicts = pd.concat([frame for frame in (scores, biases) if len(frame)] or [scores], ignore_index=True)
    cautions = notes.cautions(results)
    cells = tables.summary_cells(summary)
    content: dict[str, Any] = {
        "env": results.study["experiment"]["env"],
        "setup": notes.describe_setup(results),
        "cautions": cautions,
        # Each has a title, its cells, and a line on how to read them.
        "sections": [
            ("Final agents", cells, notes.explain_summary(summary)),
            (
                "Do the changes help?",
                tables.verdict_cells(scores, "Change", "Effect on score"),
                notes.explain_verdicts(scores, "it takes finished runs of two or more variants"),
            ),
            (
                "Is Q above the true return?",
                tables.verdict_cells(biases, "Variant", "Q less true return"),
                notes.explain_verdicts(biases, "no finished run has measured it"),
            ),
        ],
    }
    path = results.folder / "report.html"
    for name, text in {
        "runs.csv": results.runs.to_csv(index=False, lineterminator="\n"),
        "summary.csv": summary.to_csv(index=False, lineterminator="\n"),
        "verdicts.csv": verdicts.to_csv(index=False, lineterminator="\n"),
        "summary.md": tables.to_markdown(cells),
        "summary.tex": tables.to_latex(cells),
    }.items():
        write_text(results.folder / name, text)
    write_text(path, _render_html(results, content))
    if verbose:
        _print(path, **content)
    is_complete = bool((results.runs.status == "finished").all()) and not results.problems
    return Report(path, results.runs, summary, verdicts, cautions, is_complete)


def _save_figures(results: Results) -> list[dict[str, str]]:
    if not results.curves:
        return []
    saved = []
    with matplotlib.style.context(["default", STYLE]):
        for name, title, caption, figure in draw_figures(results):
            png = io.BytesIO()
            figure.savefig(png, format="png", dpi=150)
            with atomic_write(results.folder / "figures" / f"{name}.png") as file:
                file.write(png.getvalue())
            figure.set_layout_engine("none")  # Laying out again would take as long as drawing.
            with atomic_write(results.folder / "figures" / f"{name}.pdf") as file:
                figure.savefig(file, format="pdf")
            saved.append({"title": title, "caption": caption, "png": base64.b64encode(png.getvalue()).decode()})
    return saved


def _render_html(results: Results, content: dict[str, Any]) -> str:
    blocks = {ALGOS[algo].label: block for algo, block in results.study["baselines"].items()}
    if set(results.algos) & VARIANTS.keys():
        blocks = {name or "The variants": block for name, block in results.study["settings"].items()} | blocks
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("report.html.j2").render(
        **content,
        figures=_save_figures(results),
        method=notes.describe_method(results),
        blocks=blocks,
        seeds=sorted(set(results.runs.seed)),
        versions={library: ", ".join(sorted(found)) for library, found in results.versions.items()},
        replay_command=notes.replay_command(results),
        colours={algo.label: algo.colour for algo in ALGOS.values()},
        is_text=tables.is_text,
        brief=brief,
    )


def _print(
    path: Path, env: str, setup: list[str], cautions: list[str], sections: list[tuple[str, pd.DataFrame, str]]
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(f"\n{env}", style="bold")
    console.print("\n".join(setup), soft_wrap=not console.is_terminal)
    for title, cells, explanation in sections:
        console.print(f"\n{title}", style="bold")
        if "Setting" in cells:
            for setting, rows in cells.groupby("Setting", sort=False):
                console.print(setting or "Outside the sweep", style="italic")
                _print_table(console, rows.drop(columns="Setting"))
        elif not cells.empty:
            _print_table(console, cells)
        console.print(explanation, style="dim", soft_wrap=not console.is_terminal)
    console.print()
    for caution in cautions:
        console.print(f"Note: {caution}", style="yellow", soft_wrap=not console.is_terminal)
    console.print(f"Figures and method: {path}", soft_wrap=True)


def _print_table(console: Console, cells: pd.DataFrame) -> None:
    """Columns that do not fit go into a second table, since wrapped intervals are hard to read."""
    widths = pd.Series({name: max(map(len, [name, *cells[name]])) + 2 for name in cells})
    names = cells.columns[: max((widths.cumsum() - 2 <= console.width).sum(), 2)]
    columns = [Column(name, justify="left" if tables.is_text(name) else "right", overflow="fold") for name in names]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in cells[names].to_numpy():
        table.add_row(*(Text(cell, _TERMINAL_STYLES.get(cell, "")) for cell in row))
    console.print(table)
    rest = cells.drop(columns=names[1:])
    rest = rest[(rest.iloc[:, 1:] != tables.MISSING).any(axis=1)]
    if not rest.empty:
        console.print()
        _print_table(console, rest)
