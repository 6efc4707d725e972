"""One update from one batch, and the target network's clock. Nothing here needs an env."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.actions import Actions
from sb3_double_dueling.common.arrays import Array, map_observations
from sb3_double_dueling.compat.overrides import is_overridden, uncompiled
from sb3_double_dueling.engines import Engine, EngineRequest, choose_engine
from sb3_double_dueling.learning_rule import LOSSES, Head, Loss, Munchausen, conservative_penalty, td_target
from sb3_double_dueling.learning_rule.categorical import OutOfRange
from sb3_double_dueling.networks import head_of
from sb3_double_dueling.networks.noisy import noise_from
from sb3_double_dueling.networks.value_range import widen
from sb3_double_dueling.replay import Batch

#: The columns of ``update_statistics``, and the keys that are logged under ``train/``.
STATISTICS = ("mean_target_q", "mean_q", "td_error", "loss")


class DivergenceError(ValueError):
    """The network's values or weights are no longer finite. As a ValueError, it prunes the zoo's Optuna trial."""


class Networks:
    """What ``compute_target`` works with: the two networks as functions of observations, without gradients.

    ``online``, ``target`` and ``online_and_target`` give the head's outputs, and the methods that end in ``_q`` give
    Q-values. With the scalar head those are the same. The online network runs in evaluation mode.
    """

    munchausen: Munchausen | None = None

    def __init__(self, engine: Engine, head: Head, actions: Actions, tensors: bool) -> None:
        self._head, self._actions = head, actions
        passes: list[Any] = [engine.online, engine.target, engine.online_and_target]
        if tensors and engine.name != "torch":
            passes = [_on_tensors(each) for each in passes]
        self.online, self.target, self.online_and_target = passes

    def online_q(self, observations: Any) -> Array:
        return self._head.q_values(self.online(observations))

    def target_q(self, observations: Any) -> Array:
        return self._head.q_values(self.target(observations))

    def online_and_target_q(self, observations: Any) -> tuple[Array, ...]:
        return tuple(map(self._head.q_values, self.online_and_target(observations)))

    def td_target(self, batch: Batch, *, selector: Array, evaluator: Array) -> Array:
        """``learning_rule.td_target`` for this model's head and actions, over the legal ones; or Munchausen's."""
        return (td_target if self.munchausen is None else self.munchausen.td_target)(
            batch.rewards,
            batch.discounts,
            selector=selector,
            evaluator=evaluator,
            mask=batch.next_action_mask,
            head=self._head,
            actions=self._actions,
        )


def _on_tensors(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def call(observations: Any) -> Any:
        result = function(map_observations(lambda tensor: tensor.numpy(force=True), observations))
        return tuple(map(th.from_numpy, result)) if isinstance(result, tuple) else th.from_numpy(result)

    return call


ComputeTarget = Callable[[Batch, Networks], Array]
Stream = np.random.Generator | None


class Update(NamedTuple):
    """For each transition of a batch: the terms of ``STATISTICS``, and then the error that sets its priority."""

    target_q: Array
    q: Array
    td_error: Array
    loss: Array
    priority: Array


class Learner:
    """Trains a policy's online network, on an engine that it picks anew whenever the policy has changed under it."""

    def __init__(self, policy: DQNPolicy, actions: Actions, request: EngineRequest) -> None:
        self.policy, self.actions, self.request = policy, actions, request
        self._policy, self.head = uncompiled(policy), head_of(policy.q_net)
        self._engine: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_networks": None}  # they hold the addresses of this copy's weights

    def choose_engine(self, outdated: Engine | None = None) -> Engine:
        self._engine = engine = choose_engine(self._policy, self.request, outdated)
        self.head = head_of(self._policy.q_net)
        self._networks = [Networks(engine, self.head, self.actions, tensors) for tensors in (False, True)]
        return engine

    def ready(self) -> Engine:
        """The engine, once it is sure to do what torch would do. Call this before a run of updates."""
        engine = self._engine
        return engine if engine is not None and engine.can_learn() else self.choose_engine(engine)

    def warm_up(self) -> None:
        """Do what is slow only the first time."""
        (engine := self.ready()).warm_up()
        blank = engine.adopt(np.zeros((1, *self.head.shape), np.float32))
        self.head.learn(blank, blank, LOSSES["huber"])

    def outputs(self, observations: Any) -> np.ndarray:
        if (engine := self._engine) is None or not engine.can_act():
            engine = self.choose_engine(engine)
        return engine.predict(observations)

    def q_values(self, observations: Any) -> np.ndarray:
        outputs = self.outputs(observations)  # first, since it may find a new head
        return self.head.q_values(outputs)

    def targets(
        self, compute_target: ComputeTarget, batch: Batch, munchausen: Munchausen | None = None, noise: Stream = None
    ) -> Array:
        """:param noise: where noisy layers get their noise from"""
        while True:
            self._networks[0].munchausen = self._networks[1].munchausen = munchausen
            try:
                with noise_from(noise, self._policy, also_target=True):
                    return self._call(compute_target, self._with_bonus(batch, munchausen) if munchausen else batch)
            except OutOfRange as needed:
                widen(self._policy, needed.low, needed.high, batch.observations)
                self.choose_engine()

    def _with_bonus(self, batch: Batch, munchausen: Munchausen) -> Batch:
        q_values = self._networks[False].target_q(batch.observations)
        bonus = munchausen.bonus(q_values, batch.actions, batch.action_mask, self.actions)
        return batch._replace(rewards=batch.rewards + bonus)

    def _call(self, compute_target: ComputeTarget, batch: Batch) -> Array:
        """This package's targets run on the engine's own arrays. Those that users write get tensors."""
        if not is_overridden(compute_target):
            return compute_target(batch, self._networks[False])
        targets = compute_target(batch.convert(th.as_tensor), self._networks[True])
        if targets.shape != (shape := (len(batch.rewards), *self.head.shape)):
            raise ValueError(f"compute_target must return the shape {shape}, not {tuple(targets.shape)}.")
        return self._engine.adopt(targets)

    def step(
        self, batch: Batch, targets: Array, loss: Loss, max_grad_norm: float | None, conservative_weight: float = 0.0
    ) -> Update:
        """A gradient step on the mean of the weighted losses."""
        engine, head, actions = self._engine, self.head, self.actions
        all_outputs = engine.forward(batch.observations)
        outputs = actions.take(all_outputs, batch.actions)
        losses, gradient, errors = head.learn(outputs, targets, loss)
        losses, gradient = _weighted(losses, gradient, batch.weights)
        d_outputs = actions.spread(gradient / len(gradient), batch.actions)
        if conservative_weight:
            penalties, d_penalties = conservative_penalty(all_outputs, batch.actions, batch.action_mask, head, actions)
            penalties, d_penalties = _weighted(penalties, d_penalties, batch.weights)
            losses = losses + conservative_weight * penalties
            d_outputs += d_penalties * (conservative_weight / len(gradient))
        engine.step(d_outputs, max_grad_norm)
        target_q, q = head.q_values(targets), head.q_values(outputs)
        return Update(target_q, q, abs(q - target_q), losses, errors)

    def statistics(self, updates: list[Update]) -> np.ndarray:
        """A row for each update, with the columns ``STATISTICS``."""
        terms: list[Array] = []
        for update in updates:
            terms += update[:-1]
        return self._engine.means(terms).reshape(len(updates), -1)


def _weighted(losses: Array, gradient: Array, weights: Array | None) -> tuple[Array, Array]:
    """Each transition's loss and derivative, times its importance weight."""
    if weights is None:
        return losses, gradient
    return losses * weights, gradient * weights.reshape(-1, *[1] * (gradient.ndim - 1))


def steps_a_target(interval: int, n_envs: int) -> int:
    """The calls of ``env.step`` between two moves of the target network."""
    return interval // n_envs or 1


def updates_a_target(interval: int, n_envs: int, train_freq: TrainFreq, gradient_steps: int) -> int:
    """The updates that ``learn`` makes meanwhile, or one for each env step where the settings do not say."""
    if train_freq.unit != TrainFrequencyUnit.STEP or gradient_steps < 1:
        return interval
    return max(steps_a_target(interval, n_envs) * gradient_steps // train_freq.frequency, 1)
