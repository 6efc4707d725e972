"""``compare``: plan a study, run what is left of it, and report."""

import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
from rich.console import Console

from sb3_double_dueling.algorithms.variants import ALGOS, BASELINES, FACTORIAL
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError
from sb3_double_dueling.study.running.envs import find_env
from sb3_double_dueling.study.running.options import MAX_JOBS, Options, whole_number
from sb3_double_dueling.study.running.scheduler import AnyWorker, Task, run_tasks
from sb3_double_dueling.study.running.worker import Worker

if TYPE_CHECKING:
    from sb3_double_dueling.study.reporting.output import Report
    from sb3_double_dueling.study.running.plan import Plan

# The random policy's share of the work, in runs.
REFERENCE_WEIGHT = 0.05
# About how much longer a baseline takes for a step.
BASELINE_WEIGHT = 4
# Runs at a time on a GPU, where each process takes hundreds of megabytes before it holds any network.
GPU_JOBS = 2


def compare(
    env: str,
    *,
    algos: Sequence[str] = FACTORIAL,
    seeds: int | Sequence[int] = 5,
    n_timesteps: int | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    conf_file: str | os.PathLike[str] = "default",
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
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
    Train each variant on several seeds, score the final agents, and write a report.

    The same call again continues the study, tries failed runs again, or adds seeds and variants.
    A run that fails does not raise: see ``Report.is_complete``.

    :param env: A Gymnasium id with discrete actions
    :param algos: Our variants, and the baselines ``dqn`` and ``qrdqn``, which use the zoo's own settings
    :param seeds: A number N for the training seeds 1 to N, or a list of seeds
    :param n_timesteps: Env steps for each run; by default, what the settings say
    :param sweep: Values to try, by hyperparameter; several keys give every combination
    :param conf_file: The name of shipped settings, such as ``"plain"``, or a hyperparameter file of the zoo
    :param hyperparams: Changes to those settings
    :param env_kwargs: Arguments for the env
    :param gym_packages: Modules to import, which register envs
    :param eval_episodes: Episodes for each final agent, on each test seed
    :param eval_epsilon: Their probability of a random action; by default 0, and 0.01 on Atari
    :param test_seeds: Seeds of the final episodes; by default each training seed has its own episodes
    :param n_evaluations: Points on the evaluation curves, the final agent included
    :param jobs: Runs at a time; by default as many as cores and memory allow, and two of them on a GPU
    :param ray_address: Run on this Ray cluster instead of this machine
    :param device: The torch device of each run
    :param checkpoint_seconds: The least time between the checkpoints of a run
    :param out: The study's folder; by default ``studies/<env>``
    :param dry_run: Check everything and print the plan, but write nothing
    :param verbose: Whether to print progress and the result
    :return: The report, or None for a dry run
    :raises ValueError: Before any training, if an argument is wrong or the folder holds something else
    """
    packages = [gym_packages] if isinstance(gym_packages, str) else list(gym_packages)
    options = Options(
        algos, seeds, n_timesteps, sweep or {}, os.fspath(conf_file), hyperparams or {}, env_kwargs or {},
        packages, eval_episodes, eval_epsilon, test_seeds, n_evaluations, device, checkpoint_seconds,
    )  # fmt: skip
    jobs = None if jobs is None else whole_number("jobs", jobs, highest=MAX_JOBS)
    if ray_address is not None and importlib.util.find_spec("ray") is None:
        raise StudyError("ray_address needs Ray: install this package with its 'ray' extra.")
    if ray_address is not None:
        if device not in ("auto", "cpu"):
            raise StudyError(f"Runs on Ray reserve no GPU, so device cannot be '{device}' there.")
        options.device = "cpu"
    spec = find_env(env, packages)
    folder = Path("studies", spec.id.replace("/", "-")) if out is None else Path(out).expanduser()
    files.check_usable(folder)
    if not dry_run and (folder / files.LOCK).exists():
        with files.locked(folder):  # A second process hears at once.
            pass

    # Only now, since torch and the plotting take seconds to load.
    from sb3_double_dueling.study.reporting.output import report
    from sb3_double_dueling.study.running.plan import build_experiments, make_plan

    experiments = build_experiments(spec, options)
    plan = make_plan(options, experiments, folder)
    console = Console(stderr=not dry_run, quiet=not verbose, markup=False, highlight=False, emoji=False)
    if dry_run:
        _check_tasks(plan, folder, console)
        pace = "on Ray" if ray_address else _pace(_remaining_tasks(plan, folder), jobs, _capacity(plan))[2]
        _print_plan(plan, folder, pace, console)
        return None
    with _workers(ray_address, plan) as (make_worker, capacity), files.locked(folder):
        plan = make_plan(options, experiments, folder)  # Another process may have added runs meanwhile.
        fingerprints = _check_tasks(plan, folder, console)
        files.write_json(folder / files.STUDY, plan.study)
        files.write_json(folder / files.TASK, fingerprints)
        if tasks := _remaining_tasks(plan, folder):
            n_workers, n_gpu_workers, pace = _pace(tasks, jobs, capacity)
            console.print(_headline(plan, folder, pace), soft_wrap=True)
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


def _pace(tasks: list[Task], jobs: int | None, capacity: int) -> tuple[int, int, str]:
    """How many workers to start, how many of them may use a GPU, and both in words."""
    n_on_gpu = sum(task.uses_gpu for task in tasks)
    n_gpu_workers = min(jobs or min(GPU_JOBS, capacity), n_on_gpu)
    n_workers = min(jobs or capacity, len(tasks) - n_on_gpu + n_gpu_workers)
    return n_workers, n_gpu_workers, f"{n_workers} at a time" + f" ({n_gpu_workers} on the GPU)" * bool(n_on_gpu)


def _workers(ray_address: str | None, plan: "Plan") -> AbstractContextManager[tuple[Callable[[], AnyWorker], int]]:
    """A maker of workers, and how many fit."""
    if ray_address is None:
        return nullcontext((Worker, _capacity(plan)))
    from sb3_double_dueling.study.running.cluster import ray_workers

    return ray_workers(ray_address, next(iter(plan.jobs.values())).gym_packages, max(plan.run_bytes.values()))


def _capacity(plan: "Plan") -> int:
    """How many runs fit on this machine at a time."""
    from sb3_double_dueling.replay.memory import available_memory

    memory = available_memory()
    # The variants measure their replay and refuse in time. SB3's would be killed hours later.
    for algo in BASELINES:
        if plan.run_bytes.get(algo, 0) > memory:
            raise StudyError(
                f"{algo} on the zoo's settings needs {plan.run_bytes[algo] / 1e9:.0f} GB, and "
                f"{memory / 1e9:.0f} GB is available. Lower n_timesteps, or leave it out."
            )
    return max(min(_n_cores(), memory // max(plan.run_bytes.values())), 1)


def _n_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    container_limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = container_limit.read_text().split() if container_limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def _remaining_tasks(plan: "Plan", folder: Path) -> list[Task]:
    longest = max(job.settings["n_timesteps"] for job in plan.jobs.values())
    tasks = []
    for name, job in plan.jobs.items():
        record = files.read_record(folder / name)
        if record["status"] != "finished":
            parts = ["Random policy"] if job.is_reference else [ALGOS[job.algo].label, job.setting, f"seed {job.seed}"]
            weight = REFERENCE_WEIGHT if job.is_reference else job.settings["n_timesteps"] / longest
            weight *= BASELINE_WEIGHT if job.algo in BASELINES else 1
            label = ", ".join(filter(None, parts))
            progress = record.get("progress", 0)
            tasks.append(Task(label, cloudpickle.dumps(job), folder / name, weight, progress, job.device != "cpu"))
    return tasks


def _headline(plan: "Plan", folder: Path, pace: str) -> str:
    statuses = [files.read_record(folder / name)["status"] for name, job in plan.jobs.items() if not job.is_reference]
    n_left = len(statuses) - statuses.count("finished")
    return f"{plan.study['experiment']['env']}: {n_left} of {len(statuses)} runs to do, {pace}, in {folder}"


def _print_plan(plan: "Plan", folder: Path, pace: str, console: Console) -> None:
    lines = []
    blocks = {name or "The variants": block for name, block in plan.study["settings"].items()}
    for name, block in (blocks | plan.study["baselines"]).items():
        lines += [f"{name}:", *(f"  {key}: {files.brief(value)}" for key, value in block.items())]
    lines += [
        "Evaluation:",
        *(f"  {key}: {files.brief(value)}" for key, value in plan.study["experiment"].items()),
        "Runs:",
    ]
    for name, job in plan.jobs.items():
        if not job.is_reference:
            lines.append(f"  {name}: seed {job.seed}, on {job.device}, {files.read_record(folder / name)['status']}")
    gigabytes = max(plan.run_bytes.values()) / 1e9
    lines += [_headline(plan, folder, pace), f"A run needs about {gigabytes:.1f} GB. Nothing was written."]
    console.print("\n".join(lines), soft_wrap=True)
