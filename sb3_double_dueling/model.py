"""The model's parts: building the policy, replay and engine, and saving and loading them."""

import copy
import difflib
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file, save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.her import HerReplayBuffer

from sb3_double_dueling import saved_files
from sb3_double_dueling.engines import Engine, choose_engine
from sb3_double_dueling.exploration import make_streams
from sb3_double_dueling.guards import DivergenceError
from sb3_double_dueling.networks import has_offset, with_wide_counts
from sb3_double_dueling.options import check_options, check_precision, has_bf16
from sb3_double_dueling.policies import DUELING_TWINS, SINGLE_STREAM_TWINS, DuelingMlpPolicy, MlpPolicy
from sb3_double_dueling.replay import Batch, CompactReplayBuffer, foreign
from sb3_double_dueling.saved_files import File
from sb3_double_dueling.single_env import SingleVecEnv

SelfModel = TypeVar("SelfModel", bound="Model")
_BYTES_A_DRAW = 200_000
#: Multiplications in a batch's forward pass. Up to this, the dense engine's update takes about 2 ms of one core, which
#: is what Python and torch spend on an update before a GPU does any work.
_SMALL_UPDATE = 30_000_000
_COMPILED = "_orig_mod."
#: What each of SB3's schedules is built from.
_SCHEDULE_SETTINGS = {
    "lr_schedule": {"learning_rate"},
    "exploration_schedule": {"exploration_initial_eps", "exploration_final_eps", "exploration_fraction"},
}


class Model(DQN):
    """SB3's ``DQN`` with this package's options, policies, replay buffer and engines."""

    #: Whether the policy must be a dueling one.
    dueling: ClassVar[bool] = False
    replay_buffer: Any
    action_space: Any

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *args: Any,
        loss: str = "huber",
        exploration_decay: float | None = None,
        layer_norm: bool = False,
        prioritized_replay: bool = False,
        prioritized_replay_alpha: float = 0.6,
        prioritized_replay_beta: float = 0.4,
        precision: str = "fp32",
        **kwargs: Any,
    ) -> None:
        self._refuse_unknown(kwargs, known=[])
        self.loss = loss
        self.exploration_decay = exploration_decay
        self.layer_norm = layer_norm
        self.prioritized_replay = prioritized_replay
        self.prioritized_replay_alpha = prioritized_replay_alpha
        self.prioritized_replay_beta = prioritized_replay_beta
        self.precision = precision
        #: The sum of the rewards that the envs have returned, before any VecNormalize.
        self.cumulative_reward = 0.0
        #: A row for each update of the latest ``train``: mean target Q, mean Q, mean absolute TD error, loss.
        self.update_statistics = np.empty((0, 4))
        self._streams: dict[str, np.random.Generator] = {}
        #: The planned length of the run that began the schedules of epsilon and beta.
        self._schedule_steps = 0
        #: Schedules that the user had assigned when the model was saved. SB3 would replace them on loading.
        self._assigned_schedules: list[str] = []
        self._engine: Engine | None = None
        given = dict(zip(list(inspect.signature(DQN).parameters)[2:], args, strict=False)) | kwargs
        self._picks_device = given.get("device", "auto") == "auto"
        super().__init__(policy, env, *args, **kwargs)  # type: ignore[arg-type]

    @classmethod
    @cache
    def arguments(cls) -> dict[str, Any]:
        """The constructor's named arguments, SB3's included, with their defaults."""
        constructors = [base.__init__ for base in reversed(cls.__mro__) if issubclass(base, DQN)]
        parameters = [p for init in constructors for p in list(inspect.signature(init).parameters.values())[1:]]
        return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str], known: Iterable[str]) -> None:
        allowed = {*known, *cls.arguments()}
        for name in set(names) - allowed:
            hint = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, allowed, 1))
            raise TypeError(f"{cls.__name__} has no argument `{name}`.{hint}")

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = DQN._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env, VecEnv):
            wrapped.unwrapped.__class__ = SingleVecEnv  # the DummyVecEnv that SB3 has just made
        return wrapped

    def _setup_model(self) -> None:
        if not (self._picks_device and (gpu := get_device("auto")).type != "cpu"):
            self._build()
            return
        self.device, buffer = th.device("cpu"), self.replay_buffer
        if self.precision == "fp32":
            self._build()
            if self.batch_size * getattr(self.engine, "multiplications", math.inf) <= _SMALL_UPDATE:
                if self.verbose >= 1:
                    print("Using the CPU, whose dense engine suits a network this small. device='cuda' overrides that.")
                return
        self.device, self.replay_buffer = gpu, buffer
        self._build()

    def _build(self) -> None:
        # Here rather than in the constructor, since `load` sets attributes without it.
        check_options(self)
        if self.env is not None:
            check_precision(self.precision, self.device)
        self.format_version, self.variant = saved_files.MODEL_FORMAT_VERSION, type(self).__name__
        self._choose_policy_class()
        self._streams = streams = self._streams or make_streams(self.seed)
        assigned = {name: vars(self)[name] for name in self._assigned_schedules if name in vars(self)}
        self._replay_class_given = self.replay_buffer_class is not None
        if self._replay_class_given:
            super()._setup_model()
        elif misplaced := self.replay_buffer_kwargs.keys() & {"n_steps", "gamma"}:
            raise ValueError(f"Give `{misplaced.pop()}` to the model, not in `replay_buffer_kwargs`.")
        else:
            # SB3 would save the class that it picks, and that would look like the user's choice on loading.
            n_steps, self.n_steps, self.replay_buffer_class = self.n_steps, 1, CompactReplayBuffer
            super()._setup_model()
            self.n_steps, self.replay_buffer_class = n_steps, None
        self._streams = streams  # SB3 has just seeded them again, but a loaded model's must go on
        self._built_schedules = {name: vars(self)[name] for name in _SCHEDULE_SETTINGS}
        self._linear_settings = self._exploration_settings()
        vars(self).update(assigned)
        self._engine = None
        self._configure_replay()

    def _exploration_settings(self) -> tuple[float, float, float]:
        return self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction

    def _choose_policy_class(self) -> None:
        chosen = self.policy_class
        if self.dueling:
            chosen = DUELING_TWINS.get(chosen, chosen)
            if not issubclass(chosen, DuelingMlpPolicy):
                raise ValueError(
                    f"{type(self).__name__} needs a dueling policy, and {chosen.__name__} has a single stream. "
                    "Subclass DuelingMlpPolicy, DuelingCnnPolicy or DuelingMultiInputPolicy instead."
                )
        elif self.layer_norm or self.policy_kwargs.keys() & {"layer_norm", "init_std"} or self._has_offsets():
            chosen = SINGLE_STREAM_TWINS.get(chosen, chosen)
        if self.layer_norm:
            if not issubclass(chosen, MlpPolicy):
                raise ValueError(f"`layer_norm` needs a policy from sb3_double_dueling, not {chosen.__name__}.")
            self.policy_kwargs = self.policy_kwargs | {"layer_norm": True}
        self.policy_class = chosen

    def _has_offsets(self) -> bool:
        space = self.observation_space
        return has_offset(space) or has_offset(self.action_space) or with_wide_counts(space) is not space

    def _configure_replay(self) -> None:
        """Pass on the model's current options to its buffer."""
        buffer = self.replay_buffer
        if isinstance(buffer, CompactReplayBuffer):
            if not self._replay_class_given or "n_steps" not in self.replay_buffer_kwargs:
                buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
            buffer.prioritize(self.prioritized_replay_alpha if self.prioritized_replay else None)
        if self.prioritized_replay and not self._draws_directly():
            raise ValueError(f"`prioritized_replay` needs the default replay buffer, not {type(buffer).__name__}.")

    def _draws_directly(self) -> bool:
        kind = type(self.replay_buffer)
        return kind.sample is CompactReplayBuffer.sample and kind._get_samples is CompactReplayBuffer._get_samples

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._streams = make_streams(seed)

    @property
    def engine(self) -> Engine:
        """What runs the network. Its ``name`` is "dense" or "torch"; a torch engine has the ``reason`` why."""
        engine = self._engine
        if engine is None or not engine.can_learn(self._policy):
            engine = self._choose_engine()
        return engine

    @property
    def _policy(self) -> DQNPolicy:
        return uncompiled(self.policy)

    def _choose_engine(self) -> Engine:
        # A model that was trained in bf16 can still be replayed on any machine.
        precision = self.precision if self.precision == "fp32" or has_bf16(self.device) else "fp32"
        self._engine = choose_engine(self._policy, precision, self._obstacle_to_dense())
        return self._engine

    def _obstacle_to_dense(self) -> str | None:
        """What needs the torch engine, apart from the policy."""
        if self._needs_tensors():
            return "an overridden compute_target"
        # It might augment them, and the dense engine's convolutions take only bytes.
        own_buffer = type(self.replay_buffer) not in foreign.STOCK_BUFFERS and not self._draws_directly()
        return "images from a custom replay buffer" if own_buffer and is_image_space(self.observation_space) else None

    def _needs_tensors(self) -> bool:
        """Whether code that the user wrote sits between the engine's passes."""
        raise NotImplementedError

    def _acting_engine(self) -> Engine:
        engine = self._engine
        return engine if engine is not None and engine.can_act(self._policy) else self._choose_engine()

    def _learning_engine(self) -> Engine:
        self._configure_replay()
        engine = self.engine
        return self._choose_engine() if engine.name == "dense" and self._obstacle_to_dense() else engine

    def _schedule_progress(self) -> float:
        """From 0 to 1 over the run that began the schedules. Continuing that run does not stretch them."""
        return self.num_timesteps / max(self._schedule_steps, 1)

    def _batches(self, count: int, batch_size: int, engine: Engine) -> Iterator[tuple[Batch, np.ndarray | None]]:
        """Batches in the engine's arrays, each with its positions in the buffer if it is prioritized."""
        buffer, normalizer, stream = self.replay_buffer, self._vec_normalize_env, self._streams["replay"]
        if not self._draws_directly():
            for _ in range(count):
                yield (
                    engine.from_torch(foreign.sample_foreign(buffer, batch_size, normalizer, self.gamma, stream)),
                    None,
                )
        elif self.prioritized_replay:
            beta = self.prioritized_replay_beta + (1 - self.prioritized_replay_beta) * min(self._schedule_progress(), 1)
            self.logger.record("train/prioritized_replay_beta", beta)
            for _ in range(count):
                batch, positions = buffer.draw(stream.random(batch_size), normalizer, beta)
                yield engine.from_numpy(batch), positions
        else:
            # Uniform batches do not depend on the updates between them, so small ones are drawn together.
            together = 1 if count == 1 else max(1, int(_BYTES_A_DRAW / (batch_size * buffer.bytes_per_transition())))
            for done in range(0, count, together):
                drawn = buffer.draw(stream.random(min(together, count - done) * batch_size), normalizer, 1)[0]
                for batch in engine.from_numpy(drawn).split(batch_size):
                    yield batch, None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_engine": None}  # it holds the addresses of this copy's weights

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_engine", "_built_schedules", "update_statistics", "_picks_device"]

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3, under the names that they have without ``torch.compile``."""
        return {name: _renamed(state, {}) for name, state in super().get_parameters().items()}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        states = load_path_or_dict
        if not isinstance(states, dict):
            states = load_from_zip_file(states, device=self.device if device == "auto" else device, load_data=False)[1]
        names = {name.replace(_COMPILED, ""): name for name in self.policy.state_dict()}
        states = {name: _renamed(state, names) if name == "policy" else state for name, state in states.items()}
        super().set_parameters(states, exact_match, device)  # type: ignore[arg-type]

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but a failed or killed save leaves the old file intact, and diverged weights are refused."""
        if not all(np.isfinite(weights.float().numpy(force=True)).all() for weights in self.policy.parameters()):
            raise DivergenceError("Learning has diverged: the weights are not finite, so they were not saved.")
        saved = copy.copy(self)
        saved._assigned_schedules = [n for n, built in self._built_schedules.items() if vars(self)[n] is not built]
        # The same meanings, in values that stock DQN can load and train with.
        saved.max_grad_norm = self.max_grad_norm or math.inf
        saved.optimize_memory_usage = self.optimize_memory_usage and self._replay_class_given
        with saved_files.writing(path, "zip") as file:
            DQN.save(saved, file, exclude, include)

    @classmethod
    def load(
        cls: type[SelfModel],
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfModel:
        """As in SB3. It also opens stock ``DQN``'s files. Loading runs pickle, so trust the file's source."""
        with saved_files.reading(path, "zip", "an SB3 model") as file:
            saved = saved_files.describe_model(file, custom_objects)
            cls._refuse_unknown(kwargs, known=saved)
            cls._check_network(saved, kwargs)
            kwargs = _attributes_on_loading(saved, kwargs, replaced={*kwargs, *(custom_objects or ())})
            if device == "auto":  # reading the weights into a GPU would start it, whichever device is picked
                device, kwargs = "cpu", kwargs | {"_picks_device": True}
            return super().load(file, env, device, custom_objects, print_system_info, force_reset, **kwargs)

    @classmethod
    def _check_network(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
        policy_class, variant = saved["policy_class"], saved.get("variant", "DQN")
        if not (isinstance(policy_class, type) and issubclass(policy_class, DQNPolicy)):
            raise ValueError(f"The file holds a {getattr(policy_class, '__name__', 'policy')}, which is not a DQN's.")
        dueling = issubclass(policy_class, DuelingMlpPolicy)
        if variant != cls.__name__ and dueling != cls.dueling:
            kind, classes = (
                ("dueling", "DuelingDQN or DuelingDoubleDQN")
                if dueling
                else ("single-stream", "VanillaDQN or DoubleDQN")
            )
            raise ValueError(
                f"{variant} saved a {kind} network, which {cls.__name__} cannot use. Load it with {classes}."
            )
        layer_norm = saved.get("layer_norm", False)
        if overrides.get("layer_norm", layer_norm) != layer_norm:
            raise ValueError(f"The network was saved with layer_norm={layer_norm}, which loading cannot change.")
        if variant not in ("DQN", cls.__name__):
            warnings.warn(
                f"{variant} saved this file. It goes on as {cls.__name__}, with that one's target.",
                stacklevel=3,
            )

    def save_replay_buffer(self, path: File) -> None:
        """As in SB3, but a failed or killed save leaves the old file intact."""
        with saved_files.writing(path, "pkl") as file:
            save_to_pkl(file, self.replay_buffer, self.verbose)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """As in SB3. One of SB3's own buffers is converted, unless ``replay_buffer_class`` asks for it."""
        buffer = saved_files.read_replay(path)
        for name in ("n_envs", "observation_space", "action_space"):
            if getattr(buffer, name) != getattr(self, name):
                raise ValueError(
                    f"The replay buffer was saved with {name}={getattr(buffer, name)}, "
                    f"and the model has {name}={getattr(self, name)}."
                )
        if type(buffer) in foreign.STOCK_BUFFERS and not self._replay_class_given:
            buffer = foreign.to_compact(buffer)
        if isinstance(buffer, CompactReplayBuffer):
            buffer.end_trajectories()
        if isinstance(buffer, HerReplayBuffer):
            assert self.env is not None, "You must pass an environment at load time when using `HerReplayBuffer`"
            buffer.set_env(self.env)
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        buffer.device = self.device
        self.replay_buffer = buffer
        self._configure_replay()


def uncompiled(module: Any) -> Any:
    """What ``torch.compile`` wraps, which computes the same."""
    return vars(module).get("_modules", {}).get("_orig_mod", module)


def _renamed(state: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A state dict without the marks of ``torch.compile`` in its keys, and then under any new ``names``."""
    renamed = copy.copy(state)  # keeps the version of each layer
    renamed.clear()
    for name, value in state.items():
        plain = name.replace(_COMPILED, "")
        renamed[names.get(plain, plain)] = value
    return renamed


def _attributes_on_loading(saved: dict[str, Any], given: dict[str, Any], replaced: set[str]) -> dict[str, Any]:
    """What ``load`` sets over the saved attributes: the user's arguments, and what follows from them and the file."""
    attributes = dict(given)
    if not saved.get("_replay_class_given") and "replay_buffer_class" not in replaced:
        buffer = (saved.get("replay_buffer_class"), saved.get("replay_buffer_kwargs", {}))
        attributes = foreign.undo_stock_choice(*buffer, saved.get("n_steps", 1)) | attributes
    if given.get("seed") is not None:
        attributes["_streams"] = {}
    if "format_version" not in saved:
        attributes["_schedule_steps"] = saved.get("_total_timesteps", 0)
    if saved.get("layer_norm") and "policy_kwargs" in given:
        attributes["policy_kwargs"] = given["policy_kwargs"] | {"layer_norm": True}
    assigned = saved.get("_assigned_schedules", [])
    return attributes | {"_assigned_schedules": [name for name in assigned if not _SCHEDULE_SETTINGS[name] & replaced]}
