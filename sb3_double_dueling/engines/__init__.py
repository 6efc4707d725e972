"""Engines run a network's forward pass, backward pass and optimizer step."""

from typing import NamedTuple

from stable_baselines3.dqn.policies import DQNPolicy

from sb3_double_dueling.engines.base import Engine, Unsupported
from sb3_double_dueling.engines.dense.engine import DenseEngine
from sb3_double_dueling.engines.torch_engine import TorchEngine

__all__ = ["ENGINES", "Engine", "EngineRequest", "choose_engine"]

ENGINES = ("auto", "dense", "torch")
#: A dense engine has paid for its traces after about this many passes.
_SHORT_LIFE, _MOST_SHORT_LIVES = 200, 8


class EngineRequest(NamedTuple):
    name: str = "auto"
    precision: str = "fp32"


def choose_engine(policy: DQNPolicy, request: EngineRequest, outdated: Engine | None = None) -> Engine:
    """Unless asked for one: the dense engine where it does exactly what torch would, and else the torch engine.

    :param outdated: the engine that a change to the policy has just made useless
    """
    n_short_lives = outdated.n_short_lives + 1 if outdated and outdated.n_passes < _SHORT_LIFE else 0
    if request.name == "torch":
        reason = "engine='torch'"
    elif request.precision != "fp32":
        reason = f"the precision {request.precision}"
    elif request.name == "auto" and n_short_lives > _MOST_SHORT_LIVES:
        reason = "a network whose Python state keeps changing"
    else:
        try:
            engine = DenseEngine(policy)
            engine.n_short_lives = n_short_lives
            return engine
        except Unsupported as error:
            reason = str(error)
        except AttributeError as error:  # it reads some of torch's private names
            reason = f"this version of torch: {error}"
    if request.name == "dense":
        raise ValueError(f"`engine='dense'` cannot run this model, because of {reason}. Use engine='auto'.")
    return TorchEngine(policy, request.precision, reason)
