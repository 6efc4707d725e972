"""Intervals and tests, with the seed as the unit."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MIN_SEEDS = 3
MAX_SEEDS = 1000

# One number for each seed.
Sample = Mapping[int, float]
# A weighted sum of the means of some samples.
Contrast = Sequence[tuple[float, Sample]]


class Effect(NamedTuple):
    """
    A contrast, tested against zero.

    :param estimate: Its value
    :param low: The lower end of its own 95% interval
    :param high: The upper end
    :param p_holm: The two-sided p-value after Holm's correction; NaN with too few seeds
    :param sign: +1 or -1 if it differs from zero, 0 if that is inconclusive, None with too few seeds
    :param seeds_needed: About how many seeds for each variant find an effect of this size 80% of the time;
        infinite if more than ``MAX_SEEDS``, NaN with too few seeds
    """

    estimate: float
    low: float
    high: float
    p_holm: float
    sign: int | None
    seeds_needed: float


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and its 95% t interval. What too few values cannot give is NaN."""
    if len(values) == 0:
        return math.nan, math.nan, math.nan
    return _interval(*_estimate([(1.0, dict(enumerate(values)))]))


def effects(contrasts: Sequence[Contrast]) -> list[Effect]:
    """Test a family of contrasts, so that the chance of any false verdict is at most 5%."""
    estimates = [_estimate(contrast) for contrast in contrasts]
    sizes = [min(len(sample) for _, sample in contrast) for contrast in contrasts]
    tested = [index for index, size in enumerate(sizes) if size >= MIN_SEEDS]
    p_values = dict(zip(tested, holm([_p_value(*estimates[index]) for index in tested]), strict=True))
    results = []
    for index, (estimate, error, df) in enumerate(estimates):
        p, sign, needed = math.nan, None, math.nan
        if index in p_values:
            p = p_values[index]
            sign = int(np.sign(estimate)) if p < ALPHA else 0
            needed = _seeds_needed(estimate, error, df, sizes[index], ALPHA / len(tested))
            needed = needed if sign else max(needed, sizes[index] + 1)
        results.append(Effect(*_interval(estimate, error, df), p, sign, needed))
    return results


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _estimate(contrast: Contrast) -> tuple[float, float, float]:
    """The value, its standard error and Welch and Satterthwaite's degrees of freedom."""
    weights = np.array([weight for weight, _ in contrast])
    samples = [np.array(list(sample.values()), dtype=float) for _, sample in contrast]
    sizes = np.array([len(sample) for sample in samples])
    estimate = math.fsum(weights * [sample.mean() for sample in samples])
    if sizes.min() < 2:
        return estimate, math.nan, math.nan
    parts = weights**2 * [sample.var(ddof=1) for sample in samples] / sizes
    variance = parts.sum()
    df = variance**2 / (parts**2 / (sizes - 1)).sum() if variance else sizes.min() - 1

    # Runs with one seed start alike, and may end alike. A contrast that adds two such runs is then
    # noisier than Welch assumes, which its seed-by-seed values show.
    shared = sorted(set.intersection(*(set(sample) for _, sample in contrast)))
    if len(contrast) > 2 and len(shared) > 1:
        by_seed = weights @ np.array([[sample[seed] for seed in shared] for _, sample in contrast])
        variance = max(variance, by_seed.var(ddof=1) / sizes.min())
    # Rounding must not pass for an effect when every seed has the same score.
    is_rounding = abs(estimate) < 1e-12 * max(np.abs(sample).max() for sample in samples)
    return 0.0 if is_rounding else estimate, math.sqrt(variance), float(df)


def _interval(estimate: float, error: float, df: float) -> tuple[float, float, float]:
    margin = float(stats.t.isf(ALPHA / 2, df)) * error
    return estimate, estimate - margin, estimate + margin


def _p_value(estimate: float, error: float, df: float) -> float:
    if error == 0:
        return float(estimate == 0)
    return float(2 * stats.t.sf(abs(estimate) / error, df))


def _seeds_needed(estimate: float, error: float, df: float, n_seeds: int, alpha: float) -> float:
    if estimate == 0 or error == 0:
        return MIN_SEEDS if estimate else math.inf

    def is_enough(n: int) -> bool:
        n_df = df * (n - 1) / (n_seeds - 1)
        shift = min(abs(estimate) / error * math.sqrt(n / n_seeds), 1e3)
        return stats.nct.sf(stats.t.isf(alpha / 2, n_df), n_df, shift) >= POWER

    needed = bisect_left(range(MAX_SEEDS + 1), True, lo=MIN_SEEDS, key=is_enough)
    return needed if needed <= MAX_SEEDS else math.inf
