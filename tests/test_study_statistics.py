import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sb3_double_dueling.study.reporting import statistics
from sb3_double_dueling.study.reporting.statistics import contrast_of_means, effects, holm, mean_interval
from sb3_double_dueling.study.reporting.verdicts import EFFECTS

N_STUDIES = 1000


def factorial(scores):
    """The report's three effects, from a row of scores for each variant."""
    samples = [dict(enumerate(row)) for row in scores]
    contrasts = [list(zip(weights.values(), samples, strict=True)) for weights in EFFECTS.values()]
    return effects(list(map(contrast_of_means, contrasts)))


def pair(new, old):
    return effects([contrast_of_means([(1, dict(enumerate(new))), (-1, dict(enumerate(old)))])])[0]


def monte_carlo_error(rate):
    return 2 * math.sqrt(rate * (1 - rate) / N_STUDIES)


@pytest.fixture
def noise(monkeypatch):
    """Five seeds of four variants, many times over."""
    monkeypatch.setattr(statistics, "_seeds_needed", lambda *_: math.nan)  # most of the time, and unused here
    return np.random.default_rng(0).normal(size=(N_STUDIES, 4, 5))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda z: z, id="independent"),
        pytest.param(lambda z: z * [[1], [1], [1], [4]], id="unequal spread"),
        pytest.param(lambda z: np.exp(z), id="skewed"),
        pytest.param(lambda z: z[:, [0, 0, 2, 2]], id="double gives the same weights"),
    ],
)
def test_identical_variants_rarely_get_a_verdict(noise, shape):
    rate = np.mean([any(effect.sign for effect in factorial(scores)) for scores in shape(noise)])
    print(f"false verdicts: {rate:.1%}")
    assert rate <= 0.05 + monte_carlo_error(0.05)


def test_two_standard_deviations_are_found_and_intervals_cover(noise):
    studies = [factorial(scores) for scores in noise + np.array([[0], [2], [0], [2]])]
    power = np.mean([double.sign == 1 for double, _, _ in studies])
    print(f"found: {power:.1%}")
    assert power >= 0.8
    for index, truth in enumerate([2, 0, 0]):
        coverage = np.mean([study[index].low <= truth <= study[index].high for study in studies])
        print(f"an effect is covered: {coverage:.1%}")
        assert 0.95 - monte_carlo_error(0.95) <= coverage <= 0.985


def test_the_interval_of_a_mean_covers(noise):
    coverage = np.mean([low <= 0 <= high for _, low, high in map(mean_interval, noise[:, 0])])
    print(f"a mean is covered: {coverage:.1%}")
    assert coverage == pytest.approx(0.95, abs=monte_carlo_error(0.95))


def test_the_seeds_said_to_settle_it_do():
    unit = stats.zscore([1, 2, 3, 4, 5], ddof=1)
    needed = pair(unit + 1, unit).seeds_needed
    assert needed == 17  # Cohen's table: 80% power for one standard deviation, two-sided at 5%
    scores = np.random.default_rng(0).normal(size=(2, N_STUDIES, needed))
    found = np.mean(stats.ttest_ind(scores[0] + 1, scores[1], axis=1, equal_var=False).pvalue < 0.05)
    assert found == pytest.approx(0.8, abs=monte_carlo_error(0.8))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(seed=st.integers(0, 10**6), sizes=st.tuples(st.integers(3, 12), st.integers(3, 12)))
def test_a_pair_is_scipys_welch_test_less_a_degree_of_freedom(seed, sizes):
    rng = np.random.default_rng(seed)
    new, old = rng.normal(1, 3, sizes[0]), rng.normal(0, 1, sizes[1])
    effect, expected = pair(new, old), stats.ttest_ind(new, old, equal_var=False)
    t, difference = stats.t(max(expected.df - 1, min(sizes) - 1)), new.mean() - old.mean()
    assert effect.p_holm == pytest.approx(2 * t.sf(abs(expected.statistic)))
    assert (effect.low, effect.high) == pytest.approx(
        difference + np.array(t.interval(0.95)) * difference / expected.statistic
    )
    assert mean_interval(new)[1:] == pytest.approx(tuple(stats.ttest_1samp(new, 0).confidence_interval()))


def test_what_each_contrast_means():
    jitter = np.array([-0.01, 0, 0.01])
    # Double adds 10 alone and 4 with Dueling; Dueling adds -20 alone.
    double, dueling, interaction = factorial([jitter + mean for mean in (100, 110, 80, 84)])
    assert [effect.estimate for effect in (double, dueling, interaction)] == pytest.approx([7, -23, -6])
    assert [effect.sign for effect in (double, dueling, interaction)] == [1, -1, -1]


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert holm([]) == []


def test_too_few_seeds_give_no_verdict():
    assert [pair([100, 101][:n], [0, 1, 2]).sign for n in (1, 2)] == [None, None]
    assert math.isnan(mean_interval([3.0])[1])
    assert math.isnan(mean_interval([])[0])


def test_scores_without_spread():
    assert [effect.sign for effect in factorial([[0.1] * n for n in (3, 5, 7, 6)])] == [0, 0, 0]
    assert pair([500] * 5, [500] * 5).seeds_needed == math.inf
    assert pair([500] * 5, [9] * 5).sign == 1
