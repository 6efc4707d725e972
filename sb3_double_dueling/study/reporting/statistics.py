"""Intervals and tests, with the seed as the unit."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

ALPHA = 0.05
POWER = 0.8
MIN_SEEDS = 3
MAX_SEEDS = 1000
N_RESAMPLES = 2000

# One number for each seed.
Sample = Mapping[int, float]


class Estimate(NamedTuple):
    """A value with its standard error, degrees of freedom, and the size of its smallest sample."""

    value: float
    error: float
    df: float
    n_seeds: int

    def interval(self) -> tuple[float, float, float]:
        """The value and its 95% t interval."""
        margin = float(t_quantile(self.df)) * self.error
        return self.value, self.value - margin, self.value + margin


class Effect(NamedTuple):
    """
    A contrast, tested against zero.

    :param estimate: Its value
    :param low: The lower end of its own 95% interval
    :param high: The upper end
    :param p_holm: The two-sided p-value after Holm's correction; NaN with too few seeds
    :param sign: +1 or -1 if it differs from zero, 0 if that is inconclusive, None with too few seeds
    :param seeds_needed: About how many seeds for each agent find an effect of this size 80% of the time;
        infinite if more than ``MAX_SEEDS``, NaN with too few seeds
    """

    estimate: float
    low: float
    high: float
    p_holm: float
    sign: int | None
    seeds_needed: float


def t_quantile(df: Any) -> Any:
    """How many standard errors a 95% interval reaches to each side."""
    return special.stdtrit(df, 1 - ALPHA / 2)


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and its 95% t interval. What too few values cannot give is NaN."""
    if len(values) == 0:
        return math.nan, math.nan, math.nan
    return contrast_of_means([(1.0, dict(enumerate(values)))]).interval()


def effects(estimates: Sequence[Estimate]) -> list[Effect]:
    """Test a family of contrasts against zero, so that the chance of any false verdict is at most 5%."""
    tested = [index for index, estimate in enumerate(estimates) if estimate.n_seeds >= MIN_SEEDS]
    p_values = dict(zip(tested, holm([_p_value(*estimates[index][:3]) for index in tested]), strict=True))
    results = []
    for index, estimate in enumerate(estimates):
        p, sign, needed = math.nan, None, math.nan
        if index in p_values:
            p = p_values[index]
            sign = int(np.sign(estimate.value)) if p < ALPHA else 0
            needed = _seeds_needed(*estimate, ALPHA / len(tested))
            needed = needed if sign else max(needed, estimate.n_seeds + 1)
        results.append(Effect(*estimate.interval(), p, sign, needed))
    return results


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def contrast_of_means(terms: Sequence[tuple[float, Sample]]) -> Estimate:
    """A weighted sum of the samples' means, as in Welch's test."""
    weights = np.array([weight for weight, _ in terms])
    samples = [np.array(list(sample.values()), dtype=float) for _, sample in terms]
    sizes = np.array([len(sample) for sample in samples])
    value = _unless_rounding(math.fsum(weights * [sample.mean() for sample in samples]), samples)
    if sizes.min() < 2:
        return Estimate(value, math.nan, math.nan, 1)
    parts = weights**2 * [sample.var(ddof=1) for sample in samples] / sizes
    variance = parts.sum()

    # Runs with one seed start alike, and may end alike. A contrast that adds two such runs is then
    # noisier than Welch assumes, which its seed-by-seed values show.
    shared = sorted(set.intersection(*(set(sample) for _, sample in terms)))
    if len(terms) > 2 and len(shared) > 1:
        by_seed = weights @ np.array([[sample[seed] for seed in shared] for _, sample in terms])
        variance = max(variance, by_seed.var(ddof=1) / sizes.min())
    return Estimate(value, math.sqrt(variance), _satterthwaite(parts, sizes), int(sizes.min()))


def contrast_of_iqms(terms: Sequence[tuple[float, Sequence[Sample]]]) -> Estimate:
    """
    A weighted sum of interquartile means, each over a sample for every env (Agarwal et al. 2021).

    The standard error is from a bootstrap that draws each env's seeds apart. Its percentiles are too narrow
    at a handful of seeds, so the interval is a t interval.
    """
    rng = np.random.default_rng(0)
    samples = [sample for _, by_env in terms for sample in by_env]
    sizes = np.array([len(sample) for sample in samples])

    def contrast(shares: Callable[[Sample], np.ndarray]) -> np.ndarray:
        return np.sum([weight * _iqm(by_env, list(map(shares, by_env))) for weight, by_env in terms], axis=0)

    def draw(n_seeds: int) -> np.ndarray:
        return rng.multinomial(n_seeds, np.full(n_seeds, 1 / n_seeds), N_RESAMPLES) / n_seeds

    value = float(contrast(lambda sample: np.full(len(sample), 1 / len(sample))))
    value = _unless_rounding(value, [np.array(list(sample.values())) for sample in samples])
    if (n_seeds := int(sizes.min())) < 2:
        return Estimate(value, math.nan, math.nan, 1)
    variance = contrast(lambda sample: draw(len(sample))).var()
    # As for means, runs that share a seed can be alike. A second bootstrap keeps them together.
    shared = sorted(set.intersection(*map(set, samples)))
    if len(shared) > 1:
        by_seed, never = dict(zip(shared, draw(len(shared)).T, strict=True)), np.zeros(N_RESAMPLES)
        variance = max(variance, contrast(lambda sample: np.transpose([by_seed.get(s, never) for s in sample])).var())

    # An env whose runs lie outside the quartiles adds no degrees of freedom, as in Yuen's test.
    parts = []
    for weight, by_env in terms:
        quartiles = np.percentile([x for sample in by_env for x in sample.values()], [25, 75])
        parts += [weight**2 * np.clip(list(sample.values()), *quartiles).var(ddof=1) for sample in by_env]
    error = math.sqrt(variance * n_seeds / (n_seeds - 1))  # A bootstrap's variance divides by n, not by n - 1.
    return Estimate(value, error, _satterthwaite(np.array(parts) / sizes, sizes), n_seeds)


def _iqm(by_env: Sequence[Sample], shares: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of the middle half. Each env weighs the same, and ``shares`` divides its weight among its seeds."""
    values = np.array([value for sample in by_env for value in sample.values()])
    order = np.argsort(values)
    weights = np.concatenate(shares, axis=-1)[..., order] / len(by_env)
    upper = weights.cumsum(-1)
    return 2 * (upper.clip(0.25, 0.75) - (upper - weights).clip(0.25, 0.75)) @ values[order]


def _satterthwaite(variances: np.ndarray, sizes: np.ndarray) -> float:
    """Welch's degrees of freedom, less one: his own give up to 5.8% false verdicts on few seeds of unequal spread."""
    squares = (variances**2 / (sizes - 1)).sum()
    return float(max(variances.sum() ** 2 / squares - 1 if squares else 0, sizes.min() - 1))


def _unless_rounding(value: float, samples: Sequence[np.ndarray]) -> float:
    """Rounding must not pass for an effect when every seed has the same score."""
    return 0.0 if abs(value) < 1e-12 * max(np.abs(sample).max() for sample in samples) else value


def _p_value(estimate: float, error: float, df: float) -> float:
    if error == 0:
        return float(estimate == 0)
    return float(2 * special.stdtr(df, -abs(estimate) / error))


def _seeds_needed(estimate: float, error: float, df: float, n_seeds: int, alpha: float) -> float:
    if estimate == 0 or error == 0:
        return MIN_SEEDS if estimate else math.inf

    def is_enough(n: int) -> bool:
        n_df = df * (n - 1) / (n_seeds - 1)
        shift = min(abs(estimate) / error * math.sqrt(n / n_seeds), 1e3)
        return stats.nct.sf(stats.t.isf(alpha / 2, n_df), n_df, shift) >= POWER

    needed = bisect_left(range(MAX_SEEDS + 1), True, lo=MIN_SEEDS, key=is_enough)
    return needed if needed <= MAX_SEEDS else math.inf
