"""The questions that a study answers, and the answers."""

from itertools import combinations

import pandas as pd

from sb3_double_dueling.algorithms.variants import ALGOS, FACTORIAL, VARIANTS
from sb3_double_dueling.study.reporting.results import Results
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS, effects

NO_VERDICT = "too few seeds"

_DOUBLE = {name: VARIANTS[name].double - 0.5 for name in FACTORIAL}
_DUELING = {name: VARIANTS[name].dueling - 0.5 for name in FACTORIAL}
# Each effect's weights on the variants, by name.
EFFECTS = {
    "Double": _DOUBLE,
    "Dueling": _DUELING,
    "Interaction": {name: 4 * _DOUBLE[name] * _DUELING[name] for name in FACTORIAL},
}

# A setting, the question's name, and a weight for each algorithm.
_Question = tuple[str, str, dict[str, float]]


def score_verdicts(results: Results) -> pd.DataFrame:
    """What each change does to the final score, as one family of tests over the whole study."""
    questions = []
    algos = [algo for algo in results.algos if algo not in results.on_other_tasks]
    for setting in results.settings:
        for name, weights in _comparisons({algo: len(results.finished(setting, algo)) for algo in algos}).items():
            # Two baselines are the same runs under every setting.
            if setting == results.settings[0] or weights.keys() & VARIANTS:
                questions.append((setting, name, weights))
    return _answer(results, questions, "score", {1: "helps", -1: "hurts"})


def overestimation_verdicts(results: Results) -> pd.DataFrame:
    """Whether each algorithm's final Q lies above its true return, as a family of its own."""
    questions = [
        (setting, ALGOS[algo].label, {algo: 1.0})
        for setting in results.settings
        for algo in results.algos
        if results.finished(setting, algo).overestimation.notna().any()
        and (algo in VARIANTS or setting == results.settings[0])
    ]
    return _answer(results, questions, "overestimation", {1: "overestimates", -1: "underestimates"})


def _comparisons(n_finished: dict[str, int]) -> dict[str, dict[str, float]]:
    """Choose the contrasts by which runs exist, never by their scores."""
    present = [algo for algo in ALGOS if n_finished.get(algo)]
    cells = sorted(set(present) & set(FACTORIAL), key=lambda algo: (VARIANTS[algo].dueling, VARIANTS[algo].double))
    others = [algo for algo in present if algo not in cells]
    n_testable = sum(n_finished[algo] >= MIN_SEEDS for algo in cells)
    # One variant that is short of seeds should not silence the others.
    factorial = EFFECTS if len(cells) == len(FACTORIAL) and n_testable not in (2, 3) else {}
    pairs = [] if factorial else list(combinations(cells, 2))
    # Any other algorithm meets the one with the most changes. Ours is always the newer of a pair.
    for pair in [(algo, cells[-1]) for algo in others] if cells else combinations(others, 2):
        old, new = sorted(pair, key=lambda algo: (algo in VARIANTS, algo not in FACTORIAL))
        pairs.append((old, new))
    return factorial | {f"{ALGOS[new].label} instead of {ALGOS[old].label}": {new: 1, old: -1} for old, new in pairs}


def _answer(results: Results, questions: list[_Question], measure: str, words: dict[int, str]) -> pd.DataFrame:
    contrasts = [
        [
            (weight, results.finished(setting, algo).set_index("seed")[measure].dropna().to_dict())
            for algo, weight in weights.items()
        ]
        for setting, _, weights in questions
    ]
    rows = []
    for (setting, name, weights), contrast, effect in zip(questions, contrasts, effects(contrasts), strict=True):
        verdict = NO_VERDICT if effect.sign is None else words.get(effect.sign, "inconclusive")
        n_planned = sum(len(results.planned(setting, algo)) for algo in weights)
        n_missing = n_planned - sum(len(sample) for _, sample in contrast)
        label = setting if weights.keys() & VARIANTS else ""
        rows.append((measure, label, name, verdict, *effect[:4], effect.seeds_needed, n_missing))
    columns = ["measure", "setting", "question", "verdict", "estimate", "low", "high", "p_holm"]
    rows.sort(key=lambda row: row[1] == "")  # What is outside the sweep comes last.
    return pd.DataFrame(rows, columns=[*columns, "seeds_needed", "runs_left_out"])
