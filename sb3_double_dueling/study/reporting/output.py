"""Writing a study's report: to the terminal, as one HTML file, and as tables and figures."""

import base64
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sb3_double_dueling.storage.files import atomic_write
from sb3_double_dueling.study.folder import EVALUATIONS, MEASURES, settings_blocks, write_text
from sb3_double_dueling.study.reporting import notes, tables
from sb3_double_dueling.study.reporting.figures import STYLE, draw_figures
from sb3_double_dueling.study.reporting.results import Results, read_results, summarize, summarize_overall
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS
from sb3_double_dueling.study.reporting.verdicts import main_verdicts, overestimation_verdicts

_TERMINAL_STYLES = {"helps": "bold green", "hurts": "bold red", "overestimates": "bold", "underestimates": "bold"}


@dataclass(frozen=True, repr=False)
class Report:
    """
    What a study found.

    :param path: Its report.html
    :param runs: A row for each planned run, as in runs.csv
    :param summary: A row for each env, setting and agent, as in summary.csv
    :param overall: With several envs, a row for each setting and agent, as in overall.csv
    :param verdicts: A row for each question, as in verdicts.csv
    :param notes: What is missing from the tables, or could mislead
    :param is_complete: Whether every planned run finished
    """

    path: Path
    runs: pd.DataFrame
    summary: pd.DataFrame
    overall: pd.DataFrame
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
    summary, overall = summarize(results), summarize_overall(results)
    changes, biases = main_verdicts(results), overestimation_verdicts(results)
    verdicts = pd.concat([frame for frame in (changes, biases) if len(frame)] or [changes], ignore_index=True)
    cautions, measure = notes.cautions(results), MEASURES[results.measure]
    # Each has a title, its cells, and a line on how to read them.
    sections = [
        ("Final agents", tables.summary_cells(summary, results), notes.explain_summary(summary)),
        ("Over all envs", tables.overall_cells(overall).iloc[:, 1:], notes.explain_overall(results)),
        (
            "Do the changes help?",
            tables.verdict_cells(changes, "Change", f"Effect on {measure}"),
            notes.explain_verdicts(changes, "it takes finished runs of two agents, or of two sweep values"),
        ),
        (
            "Is Q above the true return?",
            tables.verdict_cells(biases, "Agent", "Q less true return"),
            notes.explain_verdicts(biases, "no finished run has measured it"),
        ),
    ]
    frames = {"runs": results.runs, "summary": summary, "verdicts": verdicts, "overall": overall}
    if len(results.envs) == 1:
        del sections[1], frames["overall"]
        sections = [(title, cells.drop(columns="Env", errors="ignore"), text) for title, cells, text in sections]
    for name, frame in frames.items():
        write_text(results.folder / f"{name}.csv", frame.to_csv(index=False, lineterminator="\n"))
    write_text(results.folder / "summary.md", tables.to_markdown(sections[0][1]))
    write_text(results.folder / "summary.tex", tables.to_latex(sections[0][1]))
    _write_for_the_zoo(results)
    content: dict[str, Any] = {
        "title": ", ".join(results.envs),
        "setup": notes.describe_setup(results),
        "cautions": cautions,
        "sections": [(title, tables.by_heading(cells), text) for title, cells, text in sections],
        "watch_command": notes.watch_command(results),
    }
    path = results.folder / "report.html"
    write_text(path, _render_html(results, content))
    if verbose:
        _print(path, **content)
    is_complete = bool((results.runs.status == "finished").all()) and not results.problems
    return Report(path, results.runs, summary, overall, verdicts, cautions, is_complete)


def _write_for_the_zoo(results: Results) -> None:
    """
    Give each finished run the evaluations.npz that the zoo's ``all_plots`` reads.

    It wants two or more points, all with the same two or more episodes, and takes their mean. Our last point has more
    episodes than the others, so each point's mean stands in the file twice.
    """
    for name, logs in results.curves.items():
        if not (path := results.folder / name / "evaluations.npz").exists():
            log = pd.concat([logs[EVALUATIONS]] * (1 + (len(logs[EVALUATIONS]) == 1)))
            scores, successes = (log[[column] * 2].to_numpy() for column in ("score", "success_rate"))
            with atomic_write(path) as file:
                np.savez(file, timesteps=log.timesteps.to_numpy(int), results=scores, successes=successes)


def _save_figures(results: Results) -> list[dict[str, str]]:
    saved = []
    with matplotlib.style.context(["default", STYLE]):
        for name, title, caption, figure in draw_figures(results) if results.curves else ():
            if figure is None:
                continue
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
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("report.html.j2").render(
        **content,
        figures=_save_figures(results),
        envs=results.study["envs"],
        blocks=settings_blocks(results.study),
        seeds=sorted(set(results.runs.seed)),
        versions=notes.versions(results),
        is_text=tables.is_text,
        min_seeds=MIN_SEEDS,
    )


def _print(
    path: Path, title: str, setup: list[str], cautions: list[str], sections: list[Any], watch_command: str | None
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(f"\n{title}", style="bold")
    console.print("\n".join(setup), soft_wrap=not console.is_terminal)
    for heading, groups, explanation in sections:
        console.print(f"\n{heading}", style="bold")
        for place, cells in groups:
            if place:
                console.print(place, style="italic")
            _print_table(console, cells)
        if explanation:
            console.print(explanation, style="dim", soft_wrap=not console.is_terminal)
    console.print()
    for caution in cautions:
        console.print(f"Note: {caution}", style="yellow", soft_wrap=not console.is_terminal)
    if watch_command:
        console.print(f"To watch an agent: {watch_command}", soft_wrap=True)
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
