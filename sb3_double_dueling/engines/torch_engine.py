"""The torch engine: any network, optimizer and device. It is the reference for the dense engine."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import get_parameters_by_name, obs_as_tensor, polyak_update
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn
from torch.optim.adam import adam

from sb3_double_dueling.common.arrays import copy_observations, map_observations
from sb3_double_dueling.engines import optimizers
from sb3_double_dueling.engines.base import Engine
from sb3_double_dueling.networks import NatureConvolutions, head_of, outputs_of
from sb3_double_dueling.networks.noisy import lock_of

_KNOWN_NETWORKS = (DQNPolicy.__module__, NatureConvolutions.__module__)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NATURE = (NatureCNN, NatureConvolutions)
_TAKE_ANY_LAYOUT = (nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear, nn.LayerNorm)


class TorchEngine(Engine):
    """:param reason: why the dense engine is not used"""

    name = "torch"

    def __init__(self, policy: DQNPolicy, precision: str, reason: str) -> None:
        self.reason = reason
        self._policy, self._device = policy, policy.device
        # A model that was trained in bf16 can still be replayed on any machine.
        self._bf16 = precision == "bf16" and has_bf16(self._device)
        self._running_statistics = [
            get_parameters_by_name(net, ["running_"]) for net in (policy.q_net, policy.q_net_target)
        ]
        # Faster convolutions, but a `view` in the user's code would fail on their output.
        modules = getattr(policy.q_net, "features_extractor", policy.q_net).modules()
        self._channels_last = type(policy.q_net).__module__ in _KNOWN_NETWORKS and type(next(modules)) in _NATURE
        self._channels_last &= all(type(module) in _TAKE_ANY_LAYOUT for module in modules)
        self._outputs, self._head = th.empty(0), head_of(policy.q_net)

    def can_act(self) -> bool:
        return self._policy.device == self._device and head_of(self._policy.q_net) is self._head

    def adopt(self, array: Any) -> th.Tensor:
        # Images stay bytes until the network scales them on the device.
        return th.as_tensor(array).detach().to(self._device, non_blocking=self._device.type == "cuda")

    def to_numpy(self, array: th.Tensor) -> np.ndarray:
        return array.numpy(force=True)

    def means(self, rows: list[th.Tensor]) -> np.ndarray:
        return self.to_numpy(th.stack(rows).mean(1))

    def _evaluate(self, network: th.nn.Module, observations: Any) -> th.Tensor:
        # A copy, since the network may work in place, and the same batch goes through the other one too.
        layout = th.channels_last if self._channels_last and not _has_hooks(network) else th.contiguous_format
        observations = map_observations(lambda tensor: tensor.clone(memory_format=layout), observations)
        if not self._bf16:
            return outputs_of(network, observations)
        with th.autocast(self._device.type, th.bfloat16):
            return outputs_of(network, observations).float()

    def _set_training_mode(self, mode: bool) -> None:
        if self._policy.q_net.training != mode:  # setting it walks every module
            self._policy.set_training_mode(mode)

    def predict(self, observations: Any) -> np.ndarray:
        # A copy, as in SB3: the caller's array may be a reversed or read-only view.
        with lock_of(self._policy.q_net):
            return self.to_numpy(self.online(obs_as_tensor(copy_observations(observations), self._device)))

    def online(self, observations: Any) -> th.Tensor:
        self._set_training_mode(False)
        with th.no_grad():
            return self._evaluate(self._policy.q_net, observations)

    def target(self, observations: Any) -> th.Tensor:
        with th.no_grad():
            return self._evaluate(self._policy.q_net_target, observations)

    def forward(self, observations: Any) -> th.Tensor:
        self._set_training_mode(True)
        self._outputs = self._evaluate(self._policy.q_net, observations)
        return self._outputs.detach()

    def step(self, d_outputs: th.Tensor, max_grad_norm: float | None) -> None:
        optimizer, parameters = self._policy.optimizer, list(self._policy.q_net.parameters())
        optimizer.zero_grad()
        self._outputs.backward(d_outputs.to(self._outputs.dtype))
        if max_grad_norm is not None:
            on_cpu = self._device.type == "cpu"
            th.nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True if on_cpu else None)
        is_adam = isinstance(optimizer, th.optim.Adam) and optimizers.is_plain(optimizer, parameters)
        if is_adam and all(map(_fusable, parameters)):
            _fused_adam_step(optimizer, parameters)
        else:
            optimizer.step()

    def update_target(self, tau: float) -> None:
        polyak_update(self._policy.q_net.parameters(), self._policy.q_net_target.parameters(), tau)
        self.copy_running_statistics()

    def copy_running_statistics(self) -> None:
        if self._running_statistics[0]:
            polyak_update(self._running_statistics[0], self._running_statistics[1], 1.0)


def hook_tables(network: nn.Module) -> list[dict]:
    """Every table in which torch keeps hooks that a call of this network would run."""
    own = [getattr(module, name) for module in network.modules() for name in _MODULE_HOOKS]
    return own + [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]


def _has_hooks(network: nn.Module) -> bool:
    try:
        return any(hook_tables(network))
    except AttributeError:  # a later torch has other names for the tables
        return True


def has_bf16(device: th.device) -> bool:
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    if hasattr(th.cpu, "get_capabilities"):
        return any(map(th.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
    return th.cpu._is_avx512_bf16_supported() or th.cpu._is_amx_tile_supported()  # older torch


def _fusable(parameter: th.Tensor) -> bool:
    gradient = parameter.grad
    dense = gradient is not None and not gradient.is_sparse and gradient.is_contiguous()
    return dense and parameter.is_cpu and parameter.is_contiguous() and parameter.dtype == th.float32


def _fused_adam_step(optimizer: th.optim.Optimizer, parameters: list[Any]) -> None:
    """One pass over memory instead of eight. Setting ``fused`` on the optimizer would end up in saved files."""
    group = optimizer.param_groups[0]
    states = optimizers.state_of(optimizer, parameters).values()
    with th.no_grad():
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay")},
        )
