"""The report's prose: what was run, and what a reader must know about it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from sb3_double_dueling.common import shell
from sb3_double_dueling.study.folder import MEASURES, brief
from sb3_double_dueling.study.reporting.figures import MAX_DRAWN_CELLS
from sb3_double_dueling.study.reporting.results import ALL_ENVS, Results
from sb3_double_dueling.study.reporting.statistics import MIN_SEEDS
from sb3_double_dueling.study.reporting.verdicts import NO_VERDICT

# A note names the runs of this many settings and agents, and counts the rest.
MAX_NAMED = 4


def describe_setup(results: Results) -> list[str]:
    study, experiment, envs = results.study, results.study["experiment"], results.study["envs"]
    blocks = [block for env in envs.values() for block in env["settings"].values()]
    lines = []
    if any(map(results.is_variant, results.algos)):
        source = f"the shipped settings '{study['conf_file']}'" if study["is_shipped"] else study["conf_file"]
        changes = [_pairs(study["overrides"])] * bool(study["overrides"]) + ["the sweep"] * any(results.settings)
        lines.append(f"The variants use {source}{f', changed by {_with_and(changes)}' if changes else ''}.")
        if any(block.get("n_steps", 1) > 1 or block.get("layer_norm") for block in blocks):
            lines[-1] += " Extras such as n-step returns can hide what Double and Dueling do; 'plain' has none."
    for algo in results.algos:
        own, sources = study["agents"][algo]["settings"], results.sources.get(algo, {})
        tuned = [env for env, source in sources.items() if source != "defaults"]
        base = "the zoo's settings" if tuned else "its constructor's defaults" if sources else "those settings"
        if 0 < len(tuned) < len(sources):
            base += f" on {_with_and(tuned)}, and its constructor's defaults elsewhere"
        if own or sources:
            changed = f", changed by {_pairs(own)}" * bool(own)
            lines.append(f"{study['agents'][algo]['label']} uses {base}{changed}.")
    if results.sources:
        lines[-1] += " With a baseline, more than the algorithm differs."
        lines[-1] += " Every sweep value shows the same runs of it." * (len(results.settings) > 1)
    env_kwargs = [block.get("env_kwargs") for block in blocks]
    if env_kwargs[0] and all(each == env_kwargs[0] for each in env_kwargs):
        lines.append(f"{'Each' if len(envs) > 1 else 'The'} env is made with {_pairs(env_kwargs[0])}.")
    budgets = " or ".join(f"{steps:,}" for steps in sorted(results.runs.planned_timesteps.dropna().unique()))
    epsilons = " or ".join(sorted({f"{env['eval_epsilon']:g}" for env in envs.values()}))
    seeds = experiment["test_seeds"]
    lines.append(
        f"A run's score is the mean of {experiment['eval_episodes']} fresh episodes"
        + (f" on each of the test seeds {_listed(seeds)}," if seeds else "")
        + " of its final agent"
        + (f", after {budgets} steps" if budgets else "")
        + f": whole games, unclipped, with epsilon {epsilons}."
    )
    return [*lines, f"The verdicts are on the {MEASURES[results.measure]}, as was fixed before training."]


def explain_overall(results: Results) -> str:
    if results.is_human_normalized:
        scale = "0 is published random play and 1 a human"
    elif results.measure in ("score", "auc"):
        scale = "0 is the random policy, and the run that ended furthest from it is 1 (or −1, if below)"
    else:
        scale = "1 is the slowest run" if results.measure == "cpu_seconds" else "1 is success in every episode"
    return (
        f"The interquartile mean (IQM) of the {MEASURES[results.measure]} over all runs. On each env, {scale}. "
        "Brackets hold 95% intervals, from a bootstrap stratified by env."
    )


def explain_summary(summary: pd.DataFrame) -> str:
    fixed = " (over episodes, for a fixed policy)" * bool(summary.algo.isna().any())
    return f"Brackets hold 95% t intervals over the seeds{fixed}. AUC is the evaluation curve's mean height."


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
        "An option's effect is its mean over the variants and the other options' values.": (verdicts.setting == "")
        & verdicts.question.str.match(r"\w+="),
        "Effects on all envs are in the IQM's units.": verdicts.env == ALL_ENVS,
        f"Verdicts allow for {n_tests} tests, so excluding zero is not enough.": excludes_zero & is_open,
        "Leaving out runs that failed can flatter an agent.": verdicts.runs_left_out > 0,
    }
    return " ".join(answer for answer, applies in answers.items() if applies.any())


def cautions(results: Results) -> list[str]:
    """Everything that is missing from the tables and figures, or that could mislead."""
    notes = [*_run_notes(results), *_overestimation_notes(results), *_same_experiments(results)]
    notes += dict.fromkeys(results.problems)
    masked = [name for name, env in results.study["envs"].items() if env["has_masks"]]
    runs = results.runs[results.runs.env.isin(masked)]
    unmasked = {run.algo for run in runs.itertuples() if results.records.get(run.folder, {}).get("masked") is False}
    if names := [results.label(algo) for algo in results.algos if algo in unmasked]:
        notes.append(f"{_with_and(names)} trained and played without the action masks of {_with_and(masked)}.")
    if any(len(set(env["references"].values())) > 1 for env in results.study["envs"].values()):
        notes.append("The sweep changes the env or its wrappers, so a value that helps may only make the task easier.")
    for algo in sorted(results.on_other_tasks):
        notes.append(
            f"{results.label(algo)} played without the variants' wrappers, so its score is of another task "
            "and gets no verdict. A study in a new folder gives it the same wrappers."
        )
    if len(list(results.cells())) > MAX_DRAWN_CELLS:
        notes.append(f"Past {MAX_DRAWN_CELLS} combinations of env, sweep value and agent, no curves are drawn.")
    for library, found in versions(results).items():
        if len(found) > 1:
            notes.append(f"The runs used different versions of {library}: {_listed(found)}.")
    return notes


def versions(results: Results) -> dict[str, list[str]]:
    table = pd.DataFrame([record["versions"] for record in results.records.values()])
    return {library: sorted(set(table[library].dropna())) for library in table}


def _run_notes(results: Results) -> Iterator[str]:
    runs = results.runs
    finished = runs[runs.status == "finished"]
    for error, group in runs[runs.status == "failed"].groupby("error", sort=False):
        yield f"Failed, and left out of the scores and figures: {_name_runs(results, group)}. {error}"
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
        f"Have no {MEASURES[results.measure]}, and so no part in the verdicts": finished[
            finished[results.measure].isna()
        ],
    }
    for remark, group in remarks.items():
        if len(group):
            yield f"{remark}: {_name_runs(results, group)}."
    if caps := _listed(f"{cap:,}" for cap in sorted(results.step_caps)):
        yield (
            f"Evaluation stopped episodes that had not ended after {caps} steps: "
            f"{finished.n_capped.sum():,} of {finished.n_episodes.sum():,} final episodes, and "
            f"{results.n_other_capped:,} in the curves and of the policies that do not learn. "
            "--env-kwargs max_episode_steps:N sets a time limit for training and evaluation alike."
        )


def _overestimation_notes(results: Results) -> Iterator[str]:
    blocks = [block for env in results.study["envs"].values() for block in env["settings"].values()]
    variants = [agent["settings"] for agent in results.study["agents"].values() if agent["is_variant"]]
    if any((block | own).get("munchausen") for block in blocks for own in variants):
        yield (
            "The Munchausen target shifts Q on purpose, and target Q and overestimation include that shift. "
            "To measure the bias alone, set munchausen:False."
        )
    for env, runs in results.runs.groupby("env", sort=False):
        if results.overestimation_column(env) == "seen_overestimation":
            measured = (
                "so overestimation is measured only as far as it is seen: what Q promised for the steps before the "
                f"cut, less what they paid. An error that all states share shows at {runs.seen_share.mean():.0%} "
                "of its size"
            )
        elif n_left_out := runs.n_left_out.sum():
            measured = f"so overestimation leaves out {n_left_out:,} of {n_left_out + runs.n_states.sum():,} states"
        else:
            continue
        yield (
            f"{env} cuts episodes before their whole return is known, {measured}. To measure the rest, switch off the "
            "env's own time limit, and set the same limit with --env-kwargs max_episode_steps:N."
        )


def _name_runs(results: Results, runs: pd.DataFrame) -> str:
    names, n_named = [], 0
    for (env, setting, algo), group in islice(runs.groupby(["env", "setting", "algo"], sort=False), MAX_NAMED):
        n_named += len(group)
        seeds = f"seed{'s' * (len(group) > 1)} {_listed(group.seed)}"
        names.append(f"{results.label(algo)}{_where(results, env, setting)}, {seeds}")
    others = [f"and {len(runs) - n_named} more runs (see runs.csv)"] if len(runs) > n_named else []
    return "; ".join(names + others)


def _where(results: Results, env: str, setting: str = "") -> str:
    return f" on {env}" * (len(results.envs) > 1) + f" at {setting}" * bool(setting)


def _same_experiments(results: Results) -> Iterator[str]:
    """Find the sweep values, and the variants, that ended with the same weights."""
    runs = results.runs[(results.runs.status == "finished") & (results.runs.n_updates > 0)]
    runs = runs.assign(agent=runs.algo.map(results.label))
    causes = {
        ("setting", "agent"): "Target intervals up to train_freq act alike, for example.",
        ("agent", "setting"): "Double is vanilla DQN, for example, if the target is copied before every update.",
    }
    for (compared, held), cause in causes.items():
        twins = runs.groupby(["env", held, "weights_sha256"], sort=False)[compared].unique()
        for names in dict.fromkeys(_with_and(list(names)) for names in twins if len(names) > 1):
            yield f"{names} gave identical weights, so they are the same experiment. {cause}"


def watch_command(results: Results) -> str | None:
    """The zoo's command that shows an agent, for the first run that the zoo can rebuild by itself."""
    for run in results.runs[results.runs.status == "finished"].itertuples():
        if (options := results.records[run.folder].get("enjoy_options")) is not None:
            folder = (results.folder / run.folder).absolute()
            words = ["python", "-m", "rl_zoo3.enjoy", "--algo", run.algo, "--env", run.env]
            words += ["-f", str(folder.parent.parent), "--exp-id", folder.name.rpartition("_")[2]]
            return shell.join(words + options)
    return None


def _with_and(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _pairs(values: dict[str, Any]) -> str:
    return _listed(f"{key}={brief(value)}" for key, value in values.items())


def _listed(items: Any) -> str:
    return ", ".join(map(str, items))
