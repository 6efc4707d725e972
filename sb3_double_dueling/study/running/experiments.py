"""From options to each env's jobs. Each kind of run is built once here, so that mistakes show before training."""

import importlib.util
import inspect
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.actions import actions_for
from sb3_double_dueling.envs.episodes import global_random_state_kept
from sb3_double_dueling.envs.masks import METHOD, MaskReader, is_in_observation
from sb3_double_dueling.envs.stepping import check_reset
from sb3_double_dueling.study import folder as files
from sb3_double_dueling.study.folder import StudyError
from sb3_double_dueling.study.running import adapters
from sb3_double_dueling.study.running.agents import Agent, AgentSpec, resolve_agents, zoo_settings
from sb3_double_dueling.study.running.envs import is_atari, modules_of
from sb3_double_dueling.study.running.jobs import NO_SETTINGS, Job
from sb3_double_dueling.study.running.options import Options
from sb3_double_dueling.study.running.scoring import play_randomly, uses_masks
from sb3_double_dueling.study.running.user_code import UserCode
from sb3_double_dueling.zoo.hyperparams import resolve_conf_file

# The zoo's DQN ends its training with this epsilon, and is evaluated with it.
ATARI_EVAL_EPSILON = 0.01
# A worker's libraries, networks and envs.
WORKER_BYTES = 800 * 2**20
# How long random play looks for the end of an episode, to see whether it has is_success.
SUCCESS_SECONDS = 3


@dataclass
class Experiment:
    """
    All that is run on one env, but for the seeds.

    :param settings: For each value of the sweep, the block that the variants share. It says what is played
    :param jobs: One for each variant and value, and one for each baseline
    :param references: For each value, the job of the policies that do not learn
    """

    conf_file: str
    settings: dict[str, dict[str, Any]]
    jobs: list[Job]
    references: dict[str, Job]


def build_experiments(specs: list[EnvSpec], options: Options, recorded: dict[str, Any]) -> list[Experiment]:
    """:param recorded: What the study's folder already says of its envs"""
    try:
        conf_file = resolve_conf_file(options.conf_file)
    except ValueError as error:
        raise StudyError(str(error)) from None
    agents = list(resolve_agents(options.algos).values())
    return [_experiment(spec, agents, options, conf_file, recorded.get(spec.id, {})) for spec in specs]


def _experiment(
    spec: EnvSpec, agents: list[AgentSpec], options: Options, conf_file: str, recorded: dict[str, Any]
) -> Experiment:
    epsilon = ATARI_EVAL_EPSILON * is_atari(spec) if options.eval_epsilon is None else options.eval_epsilon
    variants = [agent for agent in agents if agent.is_variant]
    # The shared block is read even for baselines alone.
    plain = [agent for agent in variants if not agent.settings]
    (reader, *_) = (
        plain or resolve_agents([Agent(variants[0].record["parent"] if variants else "vanilla_dqn")]).values()
    )
    template = Job(
        spec, options.gym_packages, reader, "", 0, {}, options.eval_episodes, epsilon, options.test_seeds,
        options.n_evaluations, options.device, options.checkpoint_seconds,
    )  # fmt: skip
    given = {"n_timesteps": options.n_timesteps, "env_kwargs": dict(options.env_kwargs)}
    given = {key: value for key, value in given.items() if value}
    experiment = Experiment(conf_file, {}, [], {})
    # Version 0.1.0 had no masks or pixel_norm, and gave a baseline the zoo's steps. Its studies go on as they began.
    is_old = recorded.get("has_masks", False) is None
    as_begun = {"use_masking": False, "pixel_norm": False} if is_old else {}
    if is_old and options.conf_file in recorded["shipped"]:
        as_begun, conf_file = recorded["shipped"][options.conf_file], NO_SETTINGS
    for setting, point in options.sweep_points().items():
        job = replace(template, setting=setting, settings={**as_begun, **options.hyperparams, **point, **given})
        shared = _checked(job, conf_file) if variants else _read(job, conf_file)
        experiment.settings[setting] = shared.settings
        experiment.references[setting] = shared
        experiment.jobs += [
            shared
            if agent is reader
            else _checked(replace(job, agent=agent, settings=job.settings | agent.settings), conf_file)
            for agent in variants
        ]

    shared = next(iter(experiment.references.values()))
    has_masks = not is_old and any(job.settings.get("use_masking") for job in [shared, *experiment.jobs])
    with _refusing(shared), shared.make_env(files.task_of(shared.settings)) as env:
        has_masks |= not is_old and (env.has_wrapper_attr(METHOD) or is_in_observation(env.observation_space))
        steps = play_randomly(env, has_masks, SUCCESS_SECONDS) if options.measure == "success_rate" else ()
        if "is_success" not in next((info for _, _, *ends, info in steps if any(ends)), ["is_success"]):
            raise ValueError("the measure success_rate needs 'is_success' in the info of each episode's last step.")
    for agent in (agent for agent in agents if not agent.is_variant):
        job = replace(template, agent=agent, settings=shared.settings, has_masks=has_masks)
        with _refusing(job):
            settings = _baseline_settings(job)
        if is_old and agent.name in recorded["baselines"] and not options.n_timesteps:
            settings["n_timesteps"] = recorded["baselines"][agent.name]["n_timesteps"]
        experiment.jobs.append(_checked(replace(job, settings=settings)))
    # A new agent that uses masks must not change the random play that the env was recorded with.
    has_masks = bool(recorded.get("has_masks", has_masks))
    for setting, job in experiment.references.items():
        job = job if variants else experiment.jobs[0]
        experiment.references[setting] = replace(job, is_reference=True, device="cpu", has_masks=has_masks)
    return experiment


def _baseline_settings(job: Job) -> dict[str, Any]:
    """The zoo's settings, changed so that the baseline plays the task of ``job.settings``, for the same steps."""
    spec, algorithm = job.spec, job.agent.algorithm
    env_kwargs, wrappers = job.settings.get("env_kwargs", {}), files.wrappers_to_share(job.settings, is_atari(spec))
    if is_atari(spec) and not wrappers and importlib.util.find_spec("cv2") is None:
        raise ValueError("baselines use SB3's Atari wrapper, which needs OpenCV: pip install opencv-python-headless")
    if is_atari(spec) and (not wrappers or (spec.kwargs | env_kwargs).get("frameskip") == 1):
        env_kwargs = env_kwargs | {"frameskip": 1}  # Else SB3's wrapper would skip on top of the env.
    settings = zoo_settings(job.agent, spec.id, is_atari(spec)) | job.agent.settings | wrappers
    settings |= {"n_timesteps": job.settings["n_timesteps"]} | ({"env_kwargs": env_kwargs} if env_kwargs else {})

    needs_masks = "action_masks" in inspect.signature(algorithm.predict).parameters
    if needs_masks and not job.has_masks:
        raise ValueError("the env has no action masks. Use 'ppo', or for masks in its info, set use_masking:True.")
    with job.make_env(settings) as env:
        always = [adapters.count_actions_from_zero, adapters.fit_observations]
        for adapt in [adapters.with_mask_method] * needs_masks + always:
            if (adapted := adapt(env)) is not env:
                settings["env_wrapper"] = [*files.as_list(settings.get("env_wrapper")), files.ADAPTERS + adapt.__name__]
            env = adapted
    return {"policy": adapters.policy_name(algorithm, env.observation_space)} | settings


@contextmanager
def _refusing(job: Job) -> Iterator[None]:
    """Turn what goes wrong into a refusal that names the run. Nothing is printed, and no generator moves."""
    try:
        with global_random_state_kept(), redirect_stdout(io.StringIO()):
            yield
    except Exception as error:  # A user's env, wrapper or value can raise anything.
        where = f"{job.agent.name} on {job.spec.id}" + (f" with {job.setting}" if job.setting else "")
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        raise StudyError(f"Cannot run {where}: {kind}{error}") from error


def _read(job: Job, config: str) -> Job:
    with _refusing(job), job.registered(), TemporaryDirectory() as scratch:
        return replace(job, settings=dict(job.manager(Path(scratch), config).read_hyperparameters()[1]))


def _checked(job: Job, config: str = NO_SETTINGS) -> Job:
    """Build the env and the model as the run will, and take a step. Gives the job its settings, device and size."""
    with _refusing(job), job.scratch_experiment(config=config, seeded=False) as (manager, model, settings):
        model.env.seed(0)
        observations = model.env.reset()
        if job.agent.is_variant:
            check_reset(observations, model.observation_space, model.get_vec_normalize_env(), 0)
        masks = {}
        if uses_masks(model):
            masks["action_masks"] = MaskReader(model.env, actions_for(model.action_space), observations).current.copy()
        model.env.step(model.predict(observations, deterministic=True, **masks)[0])
        n_transitions = min(getattr(model, "buffer_size", 0), manager.n_timesteps)
        # The variants keep each frame of a stack once; SB3 keeps each observation twice.
        copies = 1.1 / manager.frame_stack if manager.frame_stack and job.agent.is_variant else 2
        n_bytes = WORKER_BYTES + int(n_transitions * (copies * _observation_bytes(model.observation_space) + 64))
    packages = dict.fromkeys([*job.gym_packages, *modules_of([job.spec.entry_point, job.agent.algorithm])])
    job = replace(job, settings=settings, device=str(model.device), n_bytes=n_bytes, gym_packages=list(packages))
    return replace(job, code=files.digest(UserCode(manager._hyperparams).with_constants()))


def _observation_bytes(space: Any) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_observation_bytes, space.values()))
    return int(np.prod(space.shape)) * space.dtype.itemsize
