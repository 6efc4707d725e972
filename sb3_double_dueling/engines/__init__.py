"""Engines run a network's forward pass, backward pass and optimizer step."""

from typing import NamedTuple

from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.engines.base import Engine
from sb3_double_dueling.engines.dense.engine import DenseEngine
from sb3_double_dueling.engines.dense.network import Unsupported
from sb3_double_dueling.engines.torch_engine import TorchEngine

__all__ = ["ENGINES", "Engine", "EngineRequest", "choose_engine"]

ENGINES = ("auto", "dense", "torch")


class EngineRequest(NamedTuple):
    """:param obstacle: the caller's own reason to use torch, if it has one"""

    name: str = "auto"
    precision: str = "fp32"
    obstacle: str | None = None


def choose_engine(policy: DQNPolicy, request: EngineRequest) -> Engine:
    """Unless asked for one: the dense engine where it does exactly what torch would, and else the torch engine."""
    if request.name == "torch":
        reason = "engine='torch'"
    elif request.obstacle or request.precision != "fp32":
        reason = request.obstacle or f"the precision {request.precision}"
    else:
        try:
            return DenseEngine(policy)
        except Unsupported as error:
            reason = str(error)
        except AttributeError as error:  # it reads some of torch's private names
            reason = f"this version of torch: {error}"
    if request.name == "dense":
        raise ValueError(f"`engine='dense'` cannot run this model, because of {reason}. Use engine='auto'.")
    return TorchEngine(policy, request.precision, reason)
