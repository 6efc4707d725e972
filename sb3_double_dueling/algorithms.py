"""The four DQN variants: one update, two targets, two networks."""

import math
from typing import ClassVar

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.engines import Networks
from sb3_double_dueling.guards import DivergenceError
from sb3_double_dueling.learning_rule import LOSSES, Array, action_values, td_target
from sb3_double_dueling.options import warn_if_double_is_void
from sb3_double_dueling.policies import DuelingCnnPolicy, DuelingMlpPolicy, DuelingMultiInputPolicy
from sb3_double_dueling.replay import Batch

#: The columns of ``update_statistics``, and the keys that are logged under ``train/``.
STATISTICS = ("mean_target_q", "mean_q", "td_error", "loss")
_LOG_KEYS = [f"train/{name}" for name in STATISTICS]


class VanillaDQN(Agent):
    """SB3's ``DQN`` on the engine and with the logs of the other variants: the control in a comparison.

    It takes all of ``DQN``'s arguments, and:

    :param loss: ``"huber"`` or ``"mse"``
    :param exploration_decay: multiply epsilon by this after each episode, instead of the linear schedule
    :param layer_norm: put a LayerNorm between each hidden Linear layer and its activation
    :param prioritized_replay: sample transitions in proportion to their TD error
    :param prioritized_replay_alpha: the exponent on priorities; 0 is uniform
    :param prioritized_replay_beta: the first exponent on importance weights, which rises to 1 over the run
    :param precision: ``"fp32"``, or ``"bf16"`` for the network's passes; weights and targets stay float32
    """

    def compute_target(self, batch: Batch, networks: Networks) -> Array:
        """The TD target of each transition. Override this for another target; it then receives torch tensors.

        :param networks: has ``online_q``, ``target_q`` and ``online_and_target_q``, each a function of observations
        :return: an array of shape ``(batch,)``
        """
        next_q = networks.target_q(batch.next_observations)
        return td_target(batch.rewards, batch.discounts, selector=next_q, evaluator=next_q)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if gradient_steps < 1:
            return
        engine, loss = self._learning_engine(), LOSSES[self.loss]
        self._update_learning_rate(self.policy.optimizer)
        rows: list[Array] = []
        for batch, positions in self._batches(gradient_steps, batch_size, engine):
            targets = self.compute_target(batch, engine)
            q = action_values(engine.forward(batch.observations), batch.actions)
            if targets.shape != q.shape:
                raise ValueError(f"compute_target must return the shape {tuple(q.shape)}, not {tuple(targets.shape)}.")
            td_errors = q - targets
            losses, slopes = loss(td_errors)
            if batch.weights is not None:
                losses, slopes = losses * batch.weights, slopes * batch.weights
                self.replay_buffer.priorities.update(positions, engine.to_numpy(td_errors))
            engine.step(batch.actions, slopes / len(slopes), self.max_grad_norm)
            rows += (targets, q, abs(td_errors), losses)
        self._record(engine.means(rows).reshape(gradient_steps, len(STATISTICS)))

    def _record(self, statistics: np.ndarray) -> None:
        self._n_updates += len(statistics)
        self.update_statistics = statistics
        logger, means = self.logger, (statistics[0] if len(statistics) == 1 else statistics.mean(0)).tolist()
        if not math.isfinite(sum(means)):
            raise DivergenceError(
                f"Learning has diverged by step {self.num_timesteps}: the Q-values or the loss are no longer finite. "
                "Try a lower learning_rate, a max_grad_norm, or smaller rewards and observations."
            )
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for key, mean in zip(_LOG_KEYS, means, strict=True):
            logger.record(key, mean)

    def _needs_tensors(self) -> bool:
        method = getattr(self.compute_target, "__func__", None)
        return method is not _MAX_TARGET and method is not _DOUBLE_TARGET


class DoubleDQN(VanillaDQN):
    """Double DQN (van Hasselt, Guez and Silver 2016): the online network selects, the target network evaluates."""

    def compute_target(self, batch: Batch, networks: Networks) -> Array:
        online, target = networks.online_and_target_q(batch.next_observations)
        return td_target(batch.rewards, batch.discounts, selector=online, evaluator=target)

    def _prepare_to_learn(self) -> None:
        super()._prepare_to_learn()
        warn_if_double_is_void(self)


class DuelingDQN(VanillaDQN):
    """DQN on the dueling network (Wang et al. 2016)."""

    dueling = True
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DuelingMlpPolicy,
        "CnnPolicy": DuelingCnnPolicy,
        "MultiInputPolicy": DuelingMultiInputPolicy,
    }


class DuelingDoubleDQN(DuelingDQN, DoubleDQN):
    """The double target on the dueling network."""


_MAX_TARGET, _DOUBLE_TARGET = VanillaDQN.compute_target, DoubleDQN.compute_target
