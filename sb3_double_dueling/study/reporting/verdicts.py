"""The questions that a study answers, and the answers."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from sb3_double_dueling.algorithms.variants import FACTORIAL, VARIANTS
from sb3_double_dueling.study.reporting.results import ALL_ENVS, Cell, Results
from sb3_double_dueling.study.reporting.statistics import (
    MIN_SEEDS,
    Sample,
    contrast_of_iqms,
    contrast_of_means,
    effects,
)

NO_VERDICT = "too few seeds"

_DOUBLE = {name: VARIANTS[name].double - 0.5 for name in FACTORIAL}
_DUELING = {name: VARIANTS[name].dueling - 0.5 for name in FACTORIAL}
# Each effect's weights on the variants, by name.
EFFECTS = {
    "Double": _DOUBLE,
    "Dueling": _DUELING,
    "Interaction": {name: 4 * _DOUBLE[name] * _DUELING[name] for name in FACTORIAL},
}


class _Question(NamedTuple):
    """:param terms: Each has a weight, and the settings and agents whose runs are averaged, seed by seed"""

    env: str
    setting: str
    name: str
    terms: list[tuple[float, list[tuple[str, str]]]]


def main_verdicts(results: Results) -> pd.DataFrame:
    """What each change does to the study's measure, as one family of tests over the whole study."""
    samples, questions = results.samples(results.measure), []
    for env in [ALL_ENVS] * (len(results.envs) > 1) + results.envs:
        sizes = {
            (setting, algo): min(len(samples[each, setting, algo]) for each in results.envs_in(env))
            for setting in results.settings
            for algo in results.algos
            if algo not in results.on_other_tasks
        }
        questions += [*_on_options(results, env, sizes), *_on_agents(results, env, sizes)]
    better = -1 if results.measure == "cpu_seconds" else 1
    return _answer(
        results, questions, dict.fromkeys(results.envs, results.measure), {better: "helps", -better: "hurts"}
    )


def overestimation_verdicts(results: Results) -> pd.DataFrame:
    """Whether each agent's final Q lies above its true return, as a family of its own."""
    measures = {env: results.overestimation_column(env) for env in results.envs}
    questions = [
        _Question(env, setting * results.is_variant(algo), results.label(algo, env), [(1, [(setting, algo)])])
        for env, setting, algo in results.cells()
        if results.samples(measures[env])[env, setting, algo]
        and (results.is_variant(algo) or setting == results.settings[0])
    ]
    questions.sort(key=lambda question: (results.envs.index(question.env), bool(question.setting)))
    return _answer(results, questions, measures, {1: "overestimates", -1: "underestimates"})


def _on_options(results: Results, env: str, sizes: dict[tuple[str, str], int]) -> Iterator[_Question]:
    """Each value of a swept option against its first, as a mean over the variants and the other options' values."""
    sweep = results.study["sweep"]
    names = {tuple(point.values()): setting for setting, point in sweep.items()}
    for key in sweep[results.settings[0]]:
        first, *others = dict.fromkeys(point[key] for point in sweep.values())
        for value in others:
            pairs = [
                ((setting, algo), (names[tuple((point | {key: first}).values())], algo))
                for setting, point in sweep.items()
                for algo in filter(results.is_variant, results.algos)
                if point[key] == value
            ]
            # Runs that are short of seeds should not silence the others.
            size = {pair: min(sizes[cell] for cell in pair) for pair in pairs}
            needed = max(min(max(size.values(), default=0), MIN_SEEDS), 1)
            if pairs := [pair for pair in pairs if size[pair] >= needed]:
                new, old = map(list, zip(*pairs, strict=True))
                yield _Question(env, "", f"{key}={value} instead of {first}", [(1, new), (-1, old)])


def _on_agents(results: Results, env: str, sizes: dict[tuple[str, str], int]) -> Iterator[_Question]:
    for setting in results.settings:
        n_finished = {algo: size for algo in results.algos if (size := sizes.get((setting, algo)))}
        for name, weights in _comparisons(results, env, n_finished).items():
            # Two baselines are the same runs under every setting.
            if (is_swept := any(map(results.is_variant, weights))) or setting == results.settings[0]:
                terms = [(weight, [(setting, algo)]) for algo, weight in weights.items()]
                yield _Question(env, setting * is_swept, name, terms)


def _comparisons(results: Results, env: str, n_finished: dict[str, int]) -> dict[str, dict[str, float]]:
    """Choose the contrasts by which runs exist, never by their scores."""
    cells = sorted(n_finished.keys() & FACTORIAL, key=lambda algo: (VARIANTS[algo].dueling, VARIANTS[algo].double))
    others = [algo for algo in n_finished if algo not in cells]
    n_testable = sum(n_finished[algo] >= MIN_SEEDS for algo in cells)
    # One variant that is short of seeds should not silence the others.
    factorial = EFFECTS if len(cells) == len(FACTORIAL) and n_testable not in (2, 3) else {}
    pairs = [] if factorial else list(combinations(cells, 2))
    # Any other agent meets the one that it was made from, or else the variant with the most changes.
    parents = {algo: results.study["agents"][algo]["parent"] for algo in n_finished}
    rivals = {algo: parents[algo] for algo in others if parents[algo] != algo and parents[algo] in n_finished}
    for pair in [(algo, rivals.get(algo, cells[-1])) for algo in others] if cells else combinations(others, 2):
        old, new = sorted(pair, key=lambda algo: (results.is_variant(algo), algo not in FACTORIAL, algo in rivals))
        pairs.append((old, new))
    labels = {algo: results.label(algo, env) for algo in n_finished}
    return factorial | {f"{labels[new]} instead of {labels[old]}": {new: 1, old: -1} for old, new in pairs}


def _by_seed(samples: dict[Cell, Sample], env: str, cells: list[tuple[str, str]]) -> Sample:
    """Averaging before the test keeps runs that are alike from counting as separate evidence."""
    parts = [samples[env, setting, algo] for setting, algo in cells]
    seeds = sorted(set.intersection(*map(set, parts)))
    return {seed: math.fsum(part[seed] for part in parts) / len(parts) for seed in seeds}


def _answer(
    results: Results, questions: list[_Question], measures: dict[str, str], words: dict[int, str]
) -> pd.DataFrame:
    rows, estimates = [], []
    for question in questions:
        envs, is_overall = results.envs_in(question.env), question.env == ALL_ENVS
        samples = results.normalized if is_overall else results.samples(measures[envs[0]])
        terms = [(weight, [_by_seed(samples, env, cells) for env in envs]) for weight, cells in question.terms]
        if not all(sample for _, by_env in terms for sample in by_env):
            continue
        estimates.append(
            contrast_of_iqms(terms) if is_overall else contrast_of_means([(w, by_env[0]) for w, by_env in terms])
        )
        n_missing = sum(
            results.n_planned[(env, *cell)] - len(sample)
            for (_, cells), (_, by_env) in zip(question.terms, terms, strict=True)
            for env, sample in zip(envs, by_env, strict=True)
            for cell in cells
        )
        rows.append((measures[envs[0]], *question[:3], n_missing))
    answers = [
        (*row[:4], NO_VERDICT if e.sign is None else words.get(e.sign, "inconclusive"), *e[:4], e.seeds_needed, row[4])
        for row, e in zip(rows, effects(estimates), strict=True)
    ]
    columns = ["measure", "env", "setting", "question", "verdict", "estimate", "low", "high", "p_holm"]
    return pd.DataFrame(answers, columns=[*columns, "seeds_needed", "runs_left_out"])
