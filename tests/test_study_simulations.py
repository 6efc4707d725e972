"""Whole simulated studies, with sweeps and several envs, through the report's own choice of questions."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sb3_double_dueling.algorithms.variants import FACTORIAL
from sb3_double_dueling.study.folder import known_agent
from sb3_double_dueling.study.reporting import statistics
from sb3_double_dueling.study.reporting.results import ALL_ENVS, Results
from sb3_double_dueling.study.reporting.statistics import contrast_of_iqms
from sb3_double_dueling.study.reporting.verdicts import main_verdicts

SIZES = pytest.mark.parametrize("n_studies", [50, pytest.param(2000, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(statistics, "_seeds_needed", lambda *_: math.nan)  # most of the time, and unused here
    monkeypatch.setattr(statistics, "N_RESAMPLES", 200)


def verdicts(scores, measure="score"):
    """`scores` has the axes env, option a, option b, variant and seed. NaN is a run that failed."""
    n_envs, n_a, n_b, n_algos, _ = scores.shape
    points = [
        {key: str(value) for key, value, size in (("a", a, n_a), ("b", b, n_b)) if size > 1}
        for a, b in itertools.product(range(n_a), range(n_b))
    ]
    sweep = {", ".join(map("=".join, point.items())): point for point in points}
    envs, algos = [f"Env{number}" for number in range(n_envs)], FACTORIAL[:n_algos]
    env = {"settings": {}, "baselines": {}, "human_scale": None}
    study = {
        "experiment": {"measure": measure},
        "envs": dict.fromkeys(envs, env),
        "sweep": sweep,
        "agents": {algo: known_agent(algo) for algo in algos},
    }
    cells = itertools.product(envs, sweep, algos, range(scores.shape[-1]))
    runs = pd.DataFrame(cells, columns=["env", "setting", "algo", "seed"])
    runs[measure], runs["status"] = scores.ravel(), np.where(np.isnan(scores.ravel()), "failed", "finished")
    references = pd.DataFrame({"env": envs, "name": "Random policy", "score": -5.0})
    return main_verdicts(Results(Path(), study, runs, references=references))


def by_env(*values):
    return np.reshape(values, (-1, 1, 1, 1, 1))


def some_fail(z):
    return np.where(np.random.default_rng(abs(int(z.flat[0] * 1e6))).random(z.shape) < 0.1, np.nan, z)


NO_EFFECT = {
    "a sweep of two options": ((1, 2, 3, 2, 5), lambda z: z),
    "the same, with three seeds": ((1, 2, 3, 2, 3), lambda z: z),
    "a sweep whose other option, and Double, change nothing": ((1, 2, 1, 1, 3), lambda z: np.tile(z, (1, 1, 4, 2, 1))),
    "a sweep with one value four times as noisy": ((1, 2, 1, 1, 5), lambda z: z * [[[[1]]], [[[4]]]]),
    "three envs": ((3, 1, 1, 4, 5), lambda z: z),
    "two envs with three seeds": ((2, 1, 1, 2, 3), lambda z: z),
    "envs of other scales, and skewed scores": ((3, 1, 1, 2, 5), lambda z: np.exp(z) * by_env(1, 30, 1000)),
    "runs that succeed or fail outright": ((3, 1, 1, 2, 5), lambda z: 10 * (z > 0) + 0.3 * z),
    "envs that share half of a seed's luck": ((4, 1, 1, 2, 5), lambda z: z[:3] + z[3:]),
    "envs and a sweep, with a tenth of the runs missing": ((3, 2, 1, 2, 5), lambda z: some_fail(z + by_env(0, 3, 30))),
}


@SIZES
@pytest.mark.parametrize("name", NO_EFFECT)
def test_a_study_without_effects_rarely_gets_any_verdict(name, n_studies):
    shape, change = NO_EFFECT[name]
    studies = [verdicts(change(z)) for z in np.random.default_rng(0).normal(size=(n_studies, *shape))]
    rate = np.mean([study.verdict.isin(["helps", "hurts"]).any() for study in studies])
    overall = pd.concat(studies).query("env == @ALL_ENVS")
    coverage = ((overall.low <= 0) & (overall.high >= 0)).mean()
    print(f"\n{name}: false verdicts {rate:.1%}", f"intervals over all envs cover {coverage:.1%}" * (len(overall) > 0))
    assert rate <= 0.05 + (0.06 if n_studies < 2000 else 0)


@SIZES
def test_an_effect_too_small_for_one_env_is_found_over_six(n_studies):
    scores = np.random.default_rng(0).normal(size=(n_studies, 6, 1, 1, 2, 5)) + np.array([[0], [1.5]])
    found = pd.concat(map(verdicts, scores)).groupby("env").verdict.agg(lambda each: (each == "helps").mean())
    print(f"\n1.5 standard deviations are found over six envs: {found[ALL_ENVS]:.1%}; on one: {found['Env0']:.1%}")
    assert found[ALL_ENVS] > 0.75 and found["Env0"] < 0.4


def test_each_option_gets_its_own_verdict_against_its_first_value():
    scores = np.zeros((1, 2, 3, 2, 3)) + np.array([-0.1, 0, 0.1])
    scores[:, 1] += 10
    scores[:, :, 2] -= 4
    scores[:, 1, :, 1] += 2  # Half of the variants gain more.
    rows = verdicts(scores).query("setting == ''")
    assert list(zip(rows.question, rows.verdict, rows.estimate.round(6), strict=True)) == [
        ("a=1 instead of 0", "helps", 11),
        ("b=1 instead of 0", "inconclusive", 0),
        ("b=2 instead of 0", "hurts", -4),
    ]
    assert list(verdicts(scores, "cpu_seconds").verdict[:3]) == ["hurts", "inconclusive", "helps"]


def test_an_env_with_large_scores_does_not_outvote_the_others():
    scores = np.zeros((5, 1, 1, 2, 4)) + np.array([10, 10.1, 10.2, 10.3])
    scores[:4, :, :, 1] += 10
    scores[4, :, :, 0] += 10**6
    rows = verdicts(scores).set_index("env").verdict
    assert (rows[ALL_ENVS], rows["Env0"], rows["Env4"]) == ("helps", "helps", "hurts")


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), n_envs=st.integers(1, 5), n_seeds=st.integers(1, 9))
def test_the_iqm_is_scipys_trimmed_mean_with_each_env_weighing_the_same(seed, n_envs, n_seeds):
    scores = np.random.default_rng(seed).exponential(size=(n_envs, n_seeds))
    samples = [dict(enumerate(row)) for row in scores]
    samples[0] = dict(enumerate(np.tile(scores[0], 2)))
    # Four copies of each score make the quartiles fall between two of them.
    assert contrast_of_iqms([(1, samples)]).value == pytest.approx(stats.trim_mean(scores.repeat(4), 0.25))


def test_the_standard_error_is_scipys_stratified_bootstraps(monkeypatch):
    monkeypatch.setattr(statistics, "N_RESAMPLES", 4000)
    scores = np.random.default_rng(0).normal(size=(3, 8)) + np.array([[0], [1], [5]])

    def iqm(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    expected = stats.bootstrap(scores, iqm, method="percentile", random_state=0).standard_error
    apart = [dict(enumerate(row, 100 * number)) for number, row in enumerate(scores)]  # no seed in common
    assert contrast_of_iqms([(1, apart)]).error == pytest.approx(expected * math.sqrt(8 / 7), rel=0.05)
