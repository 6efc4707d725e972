"""Engines run a Q-network's forward pass, backward pass and optimizer step."""

from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.engines.base import Engine, Networks
from sb3_double_dueling.engines.dense.engine import DenseEngine
from sb3_double_dueling.engines.dense.network import Unsupported
from sb3_double_dueling.engines.torch_engine import TorchEngine

__all__ = ["Engine", "Networks", "choose_engine"]


def choose_engine(policy: DQNPolicy, precision: str, obstacle: str | None) -> Engine:
    """The dense engine where it does exactly what torch would, and else the torch engine.

    :param obstacle: the caller's own reason to use torch, if it has one
    """
    if obstacle or precision != "fp32":
        return TorchEngine(policy, precision, obstacle or f"the precision {precision}")
    try:
        return DenseEngine(policy)
    except Unsupported as error:
        return TorchEngine(policy, precision, str(error))
    except AttributeError as error:  # it reads some of torch's private names
        return TorchEngine(policy, precision, f"this version of torch: {error}")
