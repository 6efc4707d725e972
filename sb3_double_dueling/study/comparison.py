"""``compare``: plan a study, run what is left of it, and report."""

import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from rich.console import Console

from sb3_double_dueling.algorithms.variants import FACTORIAL
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError
from sb3_double_dueling.study.running.agents import Agent
from sb3_double_dueling.study.running.envs import file_name, find_envs
from sb3_double_dueling.study.running.options import MAX_JOBS, Options, whole_number
from sb3_double_dueling.study.running.scheduler import AnyWorker, Task, run_tasks
from sb3_double_dueling.study.running.worker import Worker

if TYPE_CHECKING:
    from sb3_double_dueling.study.reporting.output import Report
    from sb3_double_dueling.study.running.plan import Plan

# An id, "module:Class", or a class or function that makes an env.
Env = str | Callable[..., Any]

# How long a worker takes to load its libraries, and the report to draw.
START_SECONDS = 8
# Runs at a time on a GPU, where each process takes hundreds of megabytes before it holds any network.
GPU_JOBS = 2


def compare(
    env: Env | Sequence[Env] | Mapping[str, Env],
    *,
    algos: Sequence[str | type | Agent] = FACTORIAL,
    seeds: int | Sequence[int] = 5,
    n_timesteps: int | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    conf_file: str | os.PathLike[str] = "default",
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    measure: str = "score",
    eval_episodes: int = 100,
    eval_epsilon: float | None = None,
    test_seeds: Sequence[int] | None = None,
    n_evaluations: int = 10,
    jobs: int | None = None,
    ray_address: str | None = None,
    device: str = "auto",
    checkpoint_seconds: float = 60,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    verbose: bool = True,
) -> "Report | None":
    """
    Train each agent on several seeds, score the final agents, and write a report.

    The same call again continues the study, tries failed runs again, or adds seeds, agents and envs.
    A run that fails does not raise: see ``Report.is_complete``.

    :param env: A Gymnasium id, or a class or function that makes an env; or a list of those, or a dict by name
    :param algos: Our variants and other algorithms, such as ``"ppo"``, by name or class. :class:`Agent` gives one a
        label or settings of its own
    :param seeds: A number N for the training seeds 1 to N, or a list of seeds
    :param n_timesteps: Env steps for each run; by default, what the settings say
    :param sweep: Values to try, by hyperparameter, each against the first; several keys give every combination
    :param conf_file: The name of shipped settings, such as ``"plain"``, or a hyperparameter file of the zoo
    :param hyperparams: Changes to those settings
    :param env_kwargs: Arguments for the env
    :param gym_packages: Modules to import, which register envs
    :param measure: What the verdicts are on: ``"score"``, ``"auc"``, ``"success_rate"`` or ``"cpu_seconds"``
    :param eval_episodes: Episodes for each final agent, on each test seed
    :param eval_epsilon: Their probability of a random action; by default 0, and 0.01 on Atari
    :param test_seeds: Seeds of the final episodes; by default each training seed has its own episodes
    :param n_evaluations: Points on the evaluation curves, the final agent included
    :param jobs: Runs at a time; by default as many as cores and memory allow, and two of them on a GPU
    :param ray_address: Run on this Ray cluster instead of this machine
    :param device: The torch device of each run
    :param checkpoint_seconds: The least time between the checkpoints of a run
    :param out: The study's folder; by default ``studies/<env>``
    :param dry_run: Check everything and print the plan and its estimated time, but write nothing
    :param verbose: Whether to print the estimated time, progress and the result
    :return: The report, or None for a dry run
    :raises ValueError: Before any training, if an argument is wrong or the folder holds something else
    """
    packages = [gym_packages] if isinstance(gym_packages, str) else list(gym_packages)
    n_envs = len(env) if isinstance(env, list | tuple | Mapping) else 1
    options = Options(
        n_envs, algos, seeds, n_timesteps, sweep or {}, os.fspath(conf_file), hyperparams or {}, env_kwargs or {},
        packages, measure, eval_episodes, eval_epsilon, test_seeds, n_evaluations, device, checkpoint_seconds,
    )  # fmt: skip
    jobs = None if jobs is None else whole_number("jobs", jobs, highest=MAX_JOBS)
    if ray_address is not None and importlib.util.find_spec("ray") is None:
        raise StudyError("ray_address needs Ray: install this package with its 'ray' extra.")
    if ray_address is not None:
        if device not in ("auto", "cpu"):
            raise StudyError(f"Runs on Ray reserve no GPU, so device cannot be '{device}' there.")
        options.device = "cpu"
    specs = find_envs(env, packages, options.env_kwargs)
    names = [file_name(spec) for spec in specs]
    names[3:] = [f"{n_envs - 3}_more"] * (n_envs > 3)
    folder = Path("studies", "+".join(names)) if out is None else Path(out).expanduser()
    files.check_usable(folder)
    if not dry_run and (folder / files.LOCK).exists():
        with files.locked(folder):  # A second process hears at once.
            pass

    # Only now, since torch and the plotting take seconds to load.
    from sb3_double_dueling.study.reporting.output import report
    from sb3_double_dueling.study.running.experiments import build_experiments
    from sb3_double_dueling.study.running.plan import make_plan

    recorded = files.read_study(folder)["envs"] if (folder / files.STUDY).exists() else {}
    experiments = build_experiments(specs, options, recorded)
    plan = make_plan(options, experiments, folder)
    console = Console(stderr=not dry_run, quiet=not verbose, markup=False, highlight=False, emoji=False)
    if dry_run:
        _check_tasks(plan, folder, console)
        _print_plan(plan, folder, console)
        _announce(plan, folder, jobs, (jobs or 1) if ray_address else _capacity(plan), console)
        gigabytes = max(job.n_bytes for job in plan.jobs.values()) / 1e9
        console.print(f"A run needs about {gigabytes:.1f} GB. Nothing was written.")
        return None
    with _workers(ray_address, plan) as (make_worker, capacity), files.locked(folder):
        plan = make_plan(options, experiments, folder)  # Another process may have added runs meanwhile.
        fingerprints = _check_tasks(plan, folder, console)
        files.write_json(folder / files.STUDY, plan.study)
        files.write_json(folder / files.TASK, fingerprints)
        tasks, n_workers, n_gpu_workers = _announce(plan, folder, jobs, capacity, console)
        if tasks:
            run_tasks(tasks, make_worker, n_workers, n_gpu_workers, console)
        return report(folder, verbose=verbose)


def _check_tasks(plan: "Plan", folder: Path, console: Console) -> dict[str, Any]:
    """Refuse an env that has changed, and say which runs are reused. Gives the fingerprints to record."""
    from sb3_double_dueling.study.running.fingerprint import check_tasks

    statuses = {run["folder"]: files.read_record(folder / run["folder"])["status"] for run in plan.study["runs"]}
    started = [name for name, status in statuses.items() if status != "pending"]
    record, not_compared = check_tasks([job for job in plan.jobs.values() if job.is_reference], folder, started)
    if started:
        n_finished = list(statuses.values()).count("finished")
        line = f"Reusing the runs in {folder}: {n_finished} finished, {len(started) - n_finished} unfinished. "
        if record["unchecked_runs"]:
            line += "For the earliest of them there is no record to check the env against."
        else:
            line += "No change in the env was found."
        if not_compared:
            line += f" Its {', '.join(not_compared)} could not be compared."
        console.print(line, soft_wrap=True)
    return record


def _announce(
    plan: "Plan", folder: Path, jobs: int | None, capacity: int, console: Console
) -> tuple[list[Task], int, int]:
    """Say what is left to do, and how long it will take. Gives its tasks, the workers, and how many may use a GPU."""
    from sb3_double_dueling.study.running.estimate import estimate_seconds

    records = {name: files.read_record(folder / name) for name in plan.jobs}
    left = {name: job for name, job in plan.jobs.items() if records[name]["status"] != "finished"}
    if not left:
        return [], 0, 0
    n_on_gpu = sum(job.device != "cpu" for job in left.values())
    n_gpu_workers = min(jobs or min(GPU_JOBS, capacity), n_on_gpu)
    n_workers = min(jobs or capacity, len(left) - n_on_gpu + n_gpu_workers)
    n_left, n_runs = (sum(not job.is_reference for job in each.values()) for each in (left, plan.jobs))
    envs = ", ".join(dict.fromkeys(job.spec.id for job in plan.jobs.values()))
    pace = f"{n_workers} at a time" + f" ({n_gpu_workers} on the GPU)" * bool(n_on_gpu)
    console.print(f"{envs}: {n_left} of {n_runs} runs to do, {pace}, in {folder}", soft_wrap=True)
    console.print(f"The verdicts will be on the {files.MEASURES[plan.study['experiment']['measure']]}.")

    seconds = np.ones((len(left), 2)) if console.quiet else np.array(estimate_seconds(left.values()))
    progress = np.array([records[name].get("progress", 0) for name in left])
    work = seconds * (1 - progress[:, None])
    if np.isnan(work).any():
        console.print("The time cannot be estimated, since a short trial of a run failed.")
    else:
        wall = START_SECONDS + np.maximum(work.sum(0) / min(n_workers, capacity), work.max(0))
        console.print(f"Estimated time: {_about(wall)} ({_about(work.sum(0))} of one core).", soft_wrap=True)
    tasks = []
    for (name, job), weight, done in zip(left.items(), np.nan_to_num(seconds.mean(1), nan=1), progress, strict=True):
        parts = ["Random policy"] if job.is_reference else [job.agent.record["label"], job.setting, f"seed {job.seed}"]
        label = ", ".join(filter(None, [job.spec.id * (len(plan.study["envs"]) > 1), *parts]))
        tasks.append(Task(label, cloudpickle.dumps(job), folder / name, weight, done, job.device != "cpu"))
    return tasks, n_workers, n_gpu_workers


def _about(seconds: np.ndarray) -> str:
    low, high = seconds
    return f"about {files.duration(high)}" if high < 1.2 * low else f"{files.duration(low)} to {files.duration(high)}"


def _workers(ray_address: str | None, plan: "Plan") -> AbstractContextManager[tuple[Callable[[], AnyWorker], int]]:
    """A maker of workers, and how many fit."""
    if ray_address is None:
        return nullcontext((Worker, _capacity(plan)))
    from sb3_double_dueling.study.running.cluster import ray_workers

    packages = {package for job in plan.jobs.values() for package in job.gym_packages}
    return ray_workers(ray_address, sorted(packages), max(job.n_bytes for job in plan.jobs.values()))


def _capacity(plan: "Plan") -> int:
    """How many runs fit on this machine at a time."""
    from sb3_double_dueling.replay.memory import available_memory

    memory = available_memory()
    # The variants measure their replay and refuse in time. SB3's would be killed hours later.
    for job in plan.jobs.values():
        if job.n_bytes > memory and not job.agent.is_variant:
            raise StudyError(
                f"{job.agent.name} on {job.spec.id} needs {job.n_bytes / 1e9:.0f} GB, and "
                f"{memory / 1e9:.0f} GB is available. Lower n_timesteps, or leave it out."
            )
    return max(min(_n_cores(), memory // max(job.n_bytes for job in plan.jobs.values())), 1)


def _n_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    container_limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = container_limit.read_text().split() if container_limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def _print_plan(plan: "Plan", folder: Path, console: Console) -> None:
    lines = []
    for name, block in ({"Evaluation": plan.study["experiment"]} | files.settings_blocks(plan.study)).items():
        lines += [f"{name}:", *(f"  {key}: {value}" for key, value in block.items())]
    lines.append("Runs:")
    for name, job in plan.jobs.items():
        if not job.is_reference:
            lines.append(f"  {name}: seed {job.seed}, on {job.device}, {files.read_record(folder / name)['status']}")
    console.print("\n".join(lines), soft_wrap=True)
