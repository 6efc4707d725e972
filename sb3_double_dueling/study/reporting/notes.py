"""The report's prose: what was run, what a reader must know about it, and the method."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import Any

import pandas as pd

from sb3_double_dueling.algorithms.variants import ALGOS, BASELINES, VARIANTS
from sb3_double_dueling.common import shell
from sb3_double_dueling.study.folder import brief
from sb3_double_dueling.study.reporting.figures import MAX_DRAWN_SETTINGS
from sb3_double_dueling.study.reporting.results import Results
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS
from sb3_double_dueling.study.reporting.verdicts import NO_VERDICT

# A note names the runs of this many settings and variants, and counts the rest.
MAX_NAMED = 4


def describe_setup(results: Results) -> list[str]:
    study, experiment = results.study, results.study["experiment"]
    lines = []
    if set(results.algos) & VARIANTS.keys():
        source = f"the shipped settings '{study['conf_file']}'" if study["is_shipped"] else study["conf_file"]
        changes = [_pairs(study["overrides"])] * bool(study["overrides"]) + ["the sweep"] * any(results.settings)
        lines.append(f"The variants use {source}{f', changed by {_with_and(changes)}' if changes else ''}.")
        lines[-1] += _describe_extras([list(_extras(block)) for block in study["settings"].values()])
    if set(results.algos) & BASELINES.keys():
        lines.append("Baselines use the zoo's own settings, so more than the algorithm differs")
        lines[-1] += ". Every sweep value shows the same runs of them." if len(results.settings) > 1 else "."
    if experiment["env_kwargs"]:
        lines.append(f"The env is made with {_pairs(experiment['env_kwargs'])}.")
    budgets = " or ".join(f"{steps:,}" for steps in sorted(results.runs.planned_timesteps.dropna().unique()))
    seeds = experiment["test_seeds"]
    lines.append(
        f"A run's score is the mean of {experiment['eval_episodes']} fresh episodes"
        + (f" on each of the test seeds {_listed(seeds)}," if seeds else "")
        + " of its final agent"
        + (f", after {budgets} steps" if budgets else "")
        + f": whole games, unclipped, with epsilon {experiment['eval_epsilon']:g}."
    )
    return lines


def _describe_extras(by_setting: list[list[str]]) -> str:
    found = sorted({extra for extras in by_setting for extra in extras})
    if not found:
        return " Their runs are plain: one-step returns, uniform replay, no LayerNorm."
    common = [extra for extra in found if all(extra in extras for extras in by_setting)]
    text = f" All their runs have {_with_and(common)}." if common else ""
    if others := [extra for extra in found if extra not in common]:
        text += f" Only some sweep values have {' or '.join(others)}."
    return f"{text} Such extras can hide what Double and Dueling do; the shipped settings 'plain' have none."


def _extras(block: dict[str, Any]) -> Iterator[str]:
    if block.get("n_steps", 1) != 1:
        yield f"{block['n_steps']}-step returns"
    if block.get("prioritized_replay"):
        yield "prioritized replay"
    if block.get("layer_norm") or re.search(r"layer_norm\W+True", str(block.get("policy_kwargs"))):
        yield "LayerNorm"


def explain_summary(summary: pd.DataFrame) -> str:
    fixed = " (over episodes, for a fixed policy)" * bool(summary.algo.isna().any())
    return f"Brackets hold 95% t intervals over the seeds{fixed}."


def explain_verdicts(verdicts: pd.DataFrame, why_none: str) -> str:
    """Answer what this table is likely to make a reader ask."""
    if verdicts.empty:
        return f"No verdict: {why_none}."
    excludes_zero = (verdicts.low > 0) | (verdicts.high < 0)
    n_tests = verdicts.p_holm.count()
    is_interaction, is_open = verdicts.question == "Interaction", verdicts.verdict == "inconclusive"
    answers = {
        f"A verdict takes {MIN_SEEDS} seeds or more.": verdicts.verdict == NO_VERDICT,
        "The interaction is what Double adds with Dueling, less what it adds without.": is_interaction,
        f"Verdicts allow for {n_tests} tests, so excluding zero is not enough.": excludes_zero & is_open,
        "Leaving out runs that failed can flatter a variant.": verdicts.runs_left_out > 0,
    }
    return " ".join(answer for answer, applies in answers.items() if applies.any())


def cautions(results: Results) -> list[str]:
    """Everything that is missing from the tables and figures, or that could mislead."""
    notes = [*_run_notes(results), *_same_experiments(results), *dict.fromkeys(results.problems)]
    for algo in results.on_other_tasks:
        notes.append(
            f"{ALGOS[algo].label} played without the variants' wrappers, so its score is of another task "
            "and gets no verdict. A study in a new folder gives it the same wrappers."
        )
    if len(results.settings) > MAX_DRAWN_SETTINGS:
        notes.append(f"There are no figures for more than {MAX_DRAWN_SETTINGS} sweep values; see summary.csv.")
    for library, versions in results.versions.items():
        if len(versions) > 1:
            notes.append(f"The runs used different versions of {library}: {_listed(sorted(versions))}.")
    return notes


def _run_notes(results: Results) -> Iterator[str]:
    runs = results.runs
    finished = runs[runs.status == "finished"]
    for error, group in runs[runs.status == "failed"].groupby("error", sort=False):
        yield f"Failed, and left out of the scores and figures: {_name_runs(group)}. {error}"
    remarks = {
        "Not finished, and left out; the same command continues": runs[runs.status == "unfinished"],
        "Failed at first, and finished on a later try (runs.csv has the error)": finished[finished.n_failures > 0],
        "Stopped early by a callback and scored then; the curves go on with the other seeds": finished[
            finished.timesteps < finished.planned_timesteps
        ],
        "Started before the study had a record of its task, so a change in the env since then would go unseen": runs[
            runs.folder.isin(results.unchecked_runs)
        ],
        "Made no update, so the scores are those of untrained networks": finished[finished.n_updates == 0],
        "Overestimation could not be measured, since every state was too near a time limit": finished[
            finished.n_states == 0
        ],
    }
    for remark, group in remarks.items():
        if len(group):
            yield f"{remark}: {_name_runs(group)}."
    if n_left_out := finished.n_left_out.sum():
        yield (
            f"Overestimation leaves out {n_left_out:,} of {n_left_out + finished.n_states.sum():,} states, "
            "which were too near a time limit that the env does not let us lift."
        )
    if caps := _listed(f"{cap:,}" for cap in sorted(results.step_caps)):
        yield (
            f"Evaluation stopped episodes that had not ended after {caps} steps: "
            f"{finished.n_capped.sum():,} of {finished.n_episodes.sum():,} final episodes, and "
            f"{results.n_other_capped:,} in the curves and of the policies that do not learn. "
            "--env-kwargs max_episode_steps:N sets a time limit for training and evaluation alike."
        )


def _name_runs(runs: pd.DataFrame) -> str:
    names, n_named = [], 0
    for (setting, algo), group in islice(runs.groupby(["setting", "algo"], sort=False), MAX_NAMED):
        n_named += len(group)
        seeds = f"seed{'s' * (len(group) > 1)} {_listed(group.seed)}"
        names.append(f"{ALGOS[algo].label}{f' at {setting}' if setting else ''}, {seeds}")
    others = [f"and {len(runs) - n_named} more runs (see runs.csv)"] if len(runs) > n_named else []
    return "; ".join(names + others)


def _same_experiments(results: Results) -> Iterator[str]:
    """Find the settings, and the variants, whose final weights agree for every seed that they share."""
    finished = results.runs[(results.runs.status == "finished") & results.runs.algo.isin(VARIANTS)]
    for settings in _identical_groups(finished, "setting", "algo"):
        yield (
            f"{_with_and(settings)} are the same experiment: they gave identical weights in every "
            "pair of unbroken runs, so they are not separate evidence."
            + " The weights change only once every train_freq steps, so shorter target intervals act alike."
            * _intervals_act_alike([results.study["settings"][setting] for setting in settings])
        )
    for setting, group in finished.groupby("setting", sort=False):
        for algos in _identical_groups(group, "algo", "setting"):
            yield (
                f"{_with_and([ALGOS[algo].label for algo in algos])} gave identical weights for every seed"
                f"{f' at {setting}' if setting else ''}: the Double target never chose another action, "
                "as when the target network is copied before every update. One curve hides the other."
            )


def _intervals_act_alike(blocks: list[dict[str, Any]]) -> bool:
    """Whether the target intervals differ, but each copies the network between any two rounds of updates."""
    intervals = [block.get("target_update_interval") for block in blocks]
    return len(set(intervals)) > 1 and all(
        interval
        and isinstance(block.get("train_freq"), int)
        and interval <= block["train_freq"] * block.get("n_envs", 1)
        for interval, block in zip(intervals, blocks, strict=True)
    )


def _identical_groups(runs: pd.DataFrame, compared: str, held: str) -> list[list[str]]:
    # A continued run starts its episodes in progress again, so it differs even from its own twin.
    comparable = runs[(runs.n_updates > 0) & (runs.continued_from == 0)]
    hashes = comparable.pivot(index=[held, "seed"], columns=compared, values="weights_sha256")
    groups = {name: [name] for name in runs[compared].unique() if name in hashes}
    twins = comparable[comparable.weights_sha256.duplicated(keep=False)].groupby("weights_sha256")[compared]
    candidates = {frozenset(pair) for _, names in twins for pair in combinations(names, 2)}
    for first, second in combinations(list(groups), 2):
        if {first, second} in candidates and first in groups and second in groups:
            shared = hashes[[first, second]].dropna()
            if len(shared) and (shared[first] == shared[second]).all():
                groups[first] += groups.pop(second)
    return [group for group in groups.values() if len(group) > 1]


def describe_method(results: Results) -> list[str]:
    lines = [
        "The seed is the unit. Each run gives one score, and brackets hold 95% t intervals over the seeds. "
        "For the policies that do not learn, the interval is over episodes. No agent is picked by its "
        "score. Time is a run's mean wall time in training, without evaluation.",
        "The effect of Double is the mean score of the two Double variants less that of the other two, and "
        "likewise for Dueling. The interaction is what Double adds with Dueling, less what it adds "
        "without. Where a variant is missing, pairs are compared instead. Any other algorithm is compared "
        "with the one of these four that has the most changes.",
        "Each effect is a Welch t contrast. Runs that share a seed can be alike, so a contrast of four "
        "variants takes the larger of Welch's standard error and the seed-by-seed one. Holm's correction "
        "covers all the score verdicts together, at 5%, and the overestimation verdicts apart. The "
        "intervals are not corrected, so one can exclude zero and still be inconclusive. Fewer than "
        f"{MIN_SEEDS} seeds give no verdict.",
        "'Seeds to settle' is the number for each variant that would find an effect of the size and spread "
        "seen here 80% of the time. It is a rough guide. Inconclusive does not mean that there is no "
        "effect.",
        "Overestimation is the mean of max Q, less the discounted return really obtained, over the states "
        "of separate greedy episodes of the final agent. It is in the units that the agent trains on: its "
        "gamma, clipping, life ends and reward normalization. Episodes roll on past a time limit until the "
        "discount is below 1%; Q never stands in for the return.",
    ]
    if scale := results.study["human_scale"]:
        lines.append(
            f"Human-normalized scores put published random play ({scale['random']:,g}) at 0% and a human "
            f"({scale['human']:,g}) at 100%, as tabulated in DeepMind's dqn_zoo for no-op starts."
        )
    if results.study["is_atari"]:
        lines.append("The best constant action is chosen on some games and scored on others, with epsilon 0.")
    return lines


def replay_command(results: Results) -> str | None:
    """The zoo's command that shows the first finished run's agent."""
    for run in results.runs[results.runs.status == "finished"].itertuples():
        folder = results.folder / run.folder
        env, packages = results.study["experiment"]["env"], results.study["gym_packages"]
        words = ["python", "-m", "rl_zoo3.enjoy", "--algo", run.algo, "--env", env]
        words += ["-f", str(folder.parent.parent), "--exp-id", folder.name.rpartition("_")[2]]
        return shell.join(words + (["--gym-packages", *packages] if packages else []))
    return None


def _with_and(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _pairs(values: dict[str, Any]) -> str:
    return _listed(f"{key}={brief(value)}" for key, value in values.items())


def _listed(items: Any) -> str:
    return ", ".join(map(str, items))
