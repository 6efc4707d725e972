"""The dense engine: compiled passes that work in place on the memory of the torch parameters and optimizer."""

import threading
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn
from torch.utils.hooks import RemovableHandle

from sb3_double_dueling.common.arrays import map_observations, n_samples
from sb3_double_dueling.common.interrupts import uninterrupted
from sb3_double_dueling.engines import optimizers
from sb3_double_dueling.engines.base import Engine
from sb3_double_dueling.engines.dense.network import SETTINGS, Unsupported, hook_tables, read_network
from sb3_double_dueling.networks import outputs_of

#: Larger batches are predicted in pieces, so that the activations that are kept stay small.
_PIECE_MULTIPLICATIONS = 1_000_000_000
_MAX_PIECE = 1024
#: Multiplications in a batch's forward pass. Up to this, an update takes about 2 ms of one core, which is what Python
#: and torch spend on one before a GPU does any work.
_SMALL_UPDATE = 30_000_000
_address = th.Tensor.data_ptr
_learning_flags = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class _Watch:
    """Tells in a few microseconds whether a network is still the one whose addresses were recorded."""

    def __init__(self, network: nn.Module) -> None:
        modules = list(network.modules())
        self._hooks, self._hooks_seen = hook_tables(network), -1
        self._children = [module._modules for module in modules if module._modules or type(module) is nn.Sequential]
        self._children_seen = [table.copy() for table in self._children]
        self._attributes = [vars(module) for module in modules]
        self._settings = [(vars(m), name) for m in modules for name in SETTINGS if name in vars(m)]
        self._modules = modules
        self._tables = [module._parameters for module in modules if module._parameters]
        self._parameters = list(network.parameters())
        self._seen = self._look()

    def _look(self) -> list[Any]:
        return [
            sum(map(len, self._attributes)),  # grows when a method is replaced
            *map(type, self._modules),
            *map(id, chain.from_iterable(map(dict.values, self._tables))),
            *map(_address, self._parameters),
            *map(th.Tensor.is_contiguous, self._parameters),
            *map(th.Tensor.size, self._parameters),
            *[attributes[name] for attributes, name in self._settings],
        ]

    def unchanged(self) -> bool:
        if self._hooks_seen != RemovableHandle.next_id:  # torch numbers every hook that is registered anywhere
            if any(self._hooks):
                return False
            self._hooks_seen = RemovableHandle.next_id
        return self._children == self._children_seen and self._look() == self._seen


class DenseEngine(Engine):
    """:raises Unsupported: if it would not reproduce the policy or its optimizer exactly"""

    name = "dense"

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy, self._optimizer = policy, policy.optimizer
        self._online, self._target = policy.q_net, policy.q_net_target
        self._network, target_network = read_network(self._online), read_network(self._target)
        if target_network.pixel_scale != self._network.pixel_scale:
            raise Unsupported("networks that scale images differently")
        self._parameters = list(self._online.parameters())
        if not self._learns_plainly():
            raise Unsupported("a frozen or hooked parameter, or an optimizer other than plain Adam, AdamW or RMSprop")
        self._online_watch, self._target_watch = _Watch(self._online), _Watch(self._target)
        self._weights = [
            (online.detach().numpy(), target.detach().numpy())
            for online, target in zip(self._parameters, self._target.parameters(), strict=True)
        ]

        with uninterrupted():
            from sb3_double_dueling.common.jit import IS_DISABLED

            if IS_DISABLED:
                raise Unsupported("NUMBA_DISABLE_JIT")
            from sb3_double_dueling.engines.dense.passes import ForwardPass

        self._online_pass = lru_cache(8)(partial(ForwardPass, [self._network]))
        self._target_pass = lru_cache(2)(partial(ForwardPass, [target_network]))
        self._double_pass = lru_cache(2)(partial(ForwardPass, [self._network, target_network]))
        self._piece = max(1, min(_MAX_PIECE, _PIECE_MULTIPLICATIONS // self._network.multiplications))
        self._takes_bytes = len(self._network.input_shape) > 1
        self._learning_pass: Any = None
        self._learning_samples = 0
        self._state_tables: list[Iterable[th.Tensor]] = []
        self._state = self._optimizer.state
        self._state_seen = self._look_at_state()
        self._lock = threading.Lock()  # passes reuse their arrays, and `predict` may be called from any thread

    def _learns_plainly(self) -> bool:
        flags = map(_learning_flags, self._parameters)
        plain = all(learns and not hooks and not late_hooks for learns, hooks, late_hooks in flags)
        return plain and optimizers.is_plain(self._optimizer, self._parameters)

    def _look_at_state(self) -> list[int]:
        tensors = chain.from_iterable(self._state_tables)
        return [*map(id, self._state.values()), *map(_address, tensors)]

    def can_act(self) -> bool:
        return self._policy._modules["q_net"] is self._online and self._online_watch.unchanged()

    def can_learn(self) -> bool:
        return (
            self.can_act()
            and self._policy._modules["q_net_target"] is self._target
            and self._target_watch.unchanged()
            and self._policy.optimizer is self._optimizer
            and self._learns_plainly()
            and self._optimizer.state is self._state
            and self._look_at_state() == self._state_seen
        )

    def beats_gpu(self, batch_size: int) -> bool:
        return batch_size * self._network.multiplications <= _SMALL_UPDATE

    def warm_up(self) -> None:
        from sb3_double_dueling.engines.dense.crew import Job, Tape

        Job([Tape()]).run()

    def adopt(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.numpy(force=True)

    def adopt_batch(self, batch: Any) -> Any:
        return batch if isinstance(batch.actions, np.ndarray) else super().adopt_batch(batch)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def means(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.add.reduce(np.concatenate(rows).reshape(len(rows), -1), 1) / len(rows[0])

    def predict(self, observations: Any) -> np.ndarray:
        samples = n_samples(observations)
        if 0 < samples <= self._piece:
            return self.online(observations)
        outputs = np.empty((samples, *self._network.output_shape), np.float32)
        for first in range(0, samples, self._piece):
            piece = slice(first, first + self._piece)
            outputs[piece] = self.online(map_observations(itemgetter(piece), observations))
        return outputs

    def _evaluate(self, make_pass: Any, networks: list[nn.Module], observations: Any) -> np.ndarray:
        if not self._takes_bytes or observations.dtype == np.uint8:
            return make_pass(n_samples(observations))(observations)
        with th.no_grad():  # such as frames with noise added
            return th.cat([outputs_of(net, th.from_numpy(observations.astype(np.float32))) for net in networks]).numpy()

    def online(self, observations: Any) -> np.ndarray:
        with self._lock:
            return self._evaluate(self._online_pass, [self._online], observations)

    def target(self, observations: Any) -> np.ndarray:
        return self._evaluate(self._target_pass, [self._target], observations)

    def online_and_target(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._evaluate(self._double_pass, [self._online, self._target], observations)
        return outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]

    def forward(self, observations: Any) -> np.ndarray:
        samples = n_samples(observations)
        if samples != self._learning_samples:
            from sb3_double_dueling.engines.dense.passes import LearningPass

            state = optimizers.state_of(self._optimizer)
            self._learning_pass, self._learning_samples = LearningPass(self._network, samples, state), samples
            self._state_tables = [table.values() for table in state.values()]
            self._state_seen = self._look_at_state()
        return self._learning_pass(observations)

    def step(self, d_outputs: np.ndarray, max_grad_norm: float | None) -> None:
        self._learning_pass.step(d_outputs, max_grad_norm, optimizers.step_settings(self._optimizer))

    def update_target(self, tau: float) -> None:
        # NumPy rather than `polyak_update`, which would wake torch's spinning threads.
        for online, target in self._weights:
            if tau == 1:
                target[...] = online
            else:
                target *= 1 - tau
                target += tau * online
