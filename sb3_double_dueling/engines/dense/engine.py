"""The dense engine: compiled passes that work in place on the memory of the torch parameters and optimizer."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_double_dueling.common.arrays import map_observations, n_samples
from sb3_double_dueling.common.interrupts import uninterrupted
from sb3_double_dueling.engines import optimizers
from sb3_double_dueling.engines.base import Engine, Unsupported, require
from sb3_double_dueling.engines.dense.trace import Trace, trace
from sb3_double_dueling.engines.dense.watch import NetworkWatch, Watch
from sb3_double_dueling.engines.torch_engine import TorchEngine
from sb3_double_dueling.networks.noisy import lock_of

#: Larger batches are predicted in pieces, so that the activations that are kept stay small.
_PIECE_MULTIPLICATIONS = 500_000_000
_MAX_PIECE = 1024
#: Multiplications in a batch's forward pass. Up to this, an update takes about 2 ms of one core, which is what Python
#: and torch spend on one before a GPU does any work.
_SMALL_UPDATE = 30_000_000
#: The size of the trial batch: a prime, which no other axis is likely to be a multiple of.
_TRIAL = 13
_KEPT_PASSES = 24
#: Smaller passes use the threads that an update would, in whose caches the weights are.
_USUAL_BATCH = 32
ONLINE, TARGET, BOTH, LEARNING = range(4)


class DenseEngine(Engine):
    """:raises Unsupported: if it would not reproduce the policy or its optimizer exactly"""

    name = "dense"

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy, self._optimizer = policy, policy.optimizer
        self._online, self._target = policy.q_net, policy.q_net_target
        self._acting, self._learning = NetworkWatch(self._online, False), NetworkWatch(self._target, True)
        self._acting.entry(policy._modules, "q_net")
        self._learning.entry(policy._modules, "q_net_target")
        self._watch_optimizer(self._learning)
        self._weights = [
            (online.detach().numpy(), target.detach().numpy())
            for online, target in zip(self._online.parameters(), self._target.parameters(), strict=True)
        ]
        with uninterrupted():
            from sb3_double_dueling.common.jit import IS_DISABLED

            require(not IS_DISABLED, "NUMBA_DISABLE_JIT")
            from sb3_double_dueling.engines.dense import graph, passes
        self._graph, self._module = graph, passes
        self._try_out()
        self._passes: dict[Any, Any] = {}
        self._learning_pass: Any = None
        self._torch = TorchEngine(policy, "fp32", "")
        self._lock = lock_of(self._online)  # passes reuse their arrays, and `predict` may be called from any thread

    def _watch_optimizer(self, watch: Watch) -> None:
        optimizer, parameters = self._optimizer, list(self._online.parameters())
        is_plain = optimizers.is_plain(optimizer, [each for each in parameters if each.requires_grad])
        require(is_plain, "an optimizer other than plain Adam, AdamW or RMSprop")
        for each in parameters:
            require(not each._backward_hooks and not each._post_accumulate_grad_hooks, "a hook on a parameter")
            learns = f"{{0}}.requires_grad is {each.requires_grad}"
            watch.add(f"{learns} and not {{0}}._backward_hooks and not {{0}}._post_accumulate_grad_hooks", each)
        watch.entry(vars(self._policy), "optimizer")
        watch.entry(vars(optimizer), "state")
        watch.add("'step' not in {}", vars(optimizer))
        (group,) = watch.entries(watch.entry(vars(optimizer), "param_groups"))
        watch.entries(watch.entry(group, "params"))
        for option in group.keys() - optimizers.SETTINGS:
            watch.entry(group, option)
        for table in (group, *optimizers.hook_tables(optimizer)):
            watch.length(table)

    def _try_out(self) -> None:
        """Record a learning pass, which runs no kernel, to learn what the network costs or why it cannot be run."""
        observations = _blank(self._online.observation_space)
        try:
            traced = self._trace(self._online, observations, learning=True)
        except Unsupported:
            raise
        except Exception as error:  # the torch engine will raise it where the user can see it
            raise Unsupported(f"an error in the network: {error}") from error
        graph = self._graph.Graph(traced, self._module.make_inputs(observations)[1], 1)
        self._trial: Any = graph
        parameters = graph.record_backward(np.zeros(graph.output.shape, np.float32))
        require(parameters.keys() <= set(self._online.parameters()), "a parameter outside the network")
        self._multiplications = graph.multiplications // _TRIAL + 1
        self._piece = max(1, min(_MAX_PIECE, _PIECE_MULTIPLICATIONS // self._multiplications))
        shapes = [node.tensor.shape for call in traced.calls for node in call.outputs if node.from_observations]
        self._keeps_samples_apart = all(shape and shape[0] % _TRIAL == 0 for shape in shapes)
        # Without `batch_first`, it attends across the batch.
        self._keeps_samples_apart &= all(call.name != "multi_head_attention_forward" for call in traced.calls)

    def _trace(self, network: nn.Module, observations: Any, learning: bool = False) -> Trace:
        watch = self._acting if network is self._online else self._learning
        with _in_mode(network, learning if network is self._online else None):
            result = trace(network, observations, learning, self._graph.OPERATIONS, watch.tensors)
        require(watch.holds(), "a network that changes its own state")
        return result

    def can_act(self) -> bool:
        return self._acting.holds()

    def can_learn(self) -> bool:
        return self._acting.holds() and self._learning.holds()

    def beats_gpu(self, batch_size: int) -> bool:
        return batch_size * self._multiplications <= _SMALL_UPDATE

    def warm_up(self) -> None:
        if self._trial is not None:
            self._module.warm_up(self._trial)
            self._trial = None

    def adopt(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.numpy(force=True)

    def adopt_batch(self, batch: Any) -> Any:
        return batch if isinstance(batch.actions, np.ndarray) else super().adopt_batch(batch)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def means(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.add.reduce(np.concatenate(rows).reshape(len(rows), -1), 1) / len(rows[0])

    def _new_pass(self, kind: int, observations: Any) -> Any:
        """None if torch has to make this one, such as for a dtype that leads the network down another path."""
        networks = {TARGET: [self._target], BOTH: [self._online, self._target]}.get(kind, [self._online])
        try:
            traces = [self._trace(network, observations, kind == LEARNING) for network in networks]
            threads = self._module.threads_for(self._multiplications * max(n_samples(observations), _USUAL_BATCH))
            if kind != LEARNING:
                return self._module.ForwardPass(traces, observations, threads)
            result = self._module.LearningPass(traces, observations, threads, self._optimizer)
        except Unsupported as error:
            warnings.warn(f"Torch runs batches of this shape, because of {error}.", RuntimeWarning, stacklevel=2)
            return None
        for parameter, state in result.states.items():
            self._learning.add("{}.get({}) is {}", self._optimizer.state, parameter, state)
            for name in state:
                self._learning.memory(self._learning.entry(state, name))
        return result

    def _run(self, kind: int, observations: Any) -> list[np.ndarray]:
        self.n_passes += 1
        if isinstance(observations, dict):
            key: Any = kind, *[(name, part.shape, part.dtype) for name, part in observations.items()]
        else:
            key = kind, observations.shape, observations.dtype
        try:
            if (chosen := self._passes.get(key, key)) is key:
                if len(self._passes) == _KEPT_PASSES:
                    self._passes.clear()
                chosen = self._passes[key] = self._new_pass(kind, observations) if n_samples(observations) else None
            if kind == LEARNING:
                self._learning_pass = chosen
            if chosen is not None:
                return chosen(observations)
        except (self._module.BadIndex, RuntimeError) as error:
            _check_states(self._online.observation_space, observations)
            if isinstance(error, RuntimeError):
                raise
        tensors, torch = map_observations(th.tensor, observations), self._torch
        methods = [[torch.online], [torch.target], [torch.online, torch.target], [torch.forward]][kind]
        return [method(tensors).numpy() for method in methods]

    def predict(self, observations: Any) -> np.ndarray:
        samples = n_samples(observations)
        if samples <= 16 or not self._keeps_samples_apart:
            return self.online(observations)
        # Each size of batch costs a trace, so sizes are rounded up to one of four in an octave, with repeated rows.
        size = -(-samples // -(-samples // self._piece))
        size += -size % (1 << max(size.bit_length() - 3, 0))
        if size == samples:
            return self.online(observations)
        takers = [
            methodcaller("take", np.arange(first, first + size), 0, mode="clip") for first in range(0, samples, size)
        ]
        return np.concatenate([self.online(map_observations(take, observations)) for take in takers])[:samples]

    def online(self, observations: Any) -> np.ndarray:
        with self._lock:
            return self._run(ONLINE, observations)[0]

    def target(self, observations: Any) -> np.ndarray:
        return self._run(TARGET, observations)[0]

    def online_and_target(self, observations: Any) -> Any:
        return tuple(self._run(BOTH, observations))

    def forward(self, observations: Any) -> np.ndarray:
        return self._run(LEARNING, observations)[0]

    def step(self, d_outputs: np.ndarray, max_grad_norm: float | None) -> None:
        if self._learning_pass is None:
            self._torch.step(th.from_numpy(d_outputs), max_grad_norm)
        else:
            self._learning_pass.step(d_outputs, max_grad_norm)

    def update_target(self, tau: float) -> None:
        # NumPy rather than `polyak_update`, which would wake torch's spinning threads.
        for online, target in self._weights:
            if tau == 1:
                target[...] = online
            else:
                target *= 1 - tau
                target += tau * online
        self._torch.copy_running_statistics()


@contextmanager
def _in_mode(network: nn.Module, training: bool | None) -> Iterator[None]:
    """The engine leaves the mode as it finds it. None means that mode."""
    modes = {module: module.training for module in network.modules()}
    if training is None or set(modes.values()) == {training}:
        yield
        return
    network.train(training)
    try:
        yield
    finally:
        network.train(modes[network])
        for module, mode in modes.items():
            vars(module)["training"] = mode


def _blank(space: Any) -> Any:
    """A trial batch of valid observations, for which nothing random is drawn."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    require(
        np.abs(start := getattr(space, "start", 0)).max() < 2**23, "a space that starts beyond float32's whole numbers"
    )
    value = np.clip(0, space.low, space.high) if isinstance(space, spaces.Box) else start
    return np.full((_TRIAL, *space.shape), value, space.dtype)


def _check_states(space: Any, observations: Any) -> None:
    """Name an observation that is outside a discrete space, which torch's own error does not."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            _check_states(part, observations[key])
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        states = observations.reshape(len(observations), -1).astype(np.int64)
        start, sizes = (np.int64(each) for each in (space.start, getattr(space, "n", None) or space.nvec))  # type: ignore[union-attr]
        if (outside := (states < start) | (states >= start + sizes)).any():
            raise ValueError(f"The observation {states[outside][0]} is outside {space}.") from None
