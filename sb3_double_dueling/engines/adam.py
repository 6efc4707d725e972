"""Recognizing a plain Adam optimizer, whose step an engine may take on its behalf."""

import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_REPRODUCED = {"params", "param_names", "lr", "betas", "eps", "weight_decay", "decoupled_weight_decay"}
#: These choose among torch's implementations of the same step.
_IRRELEVANT = {"foreach", "fused"}
_KNOWN = _REPRODUCED | _IRRELEVANT


def is_plain_adam(optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter]) -> bool:
    """Whether this is Adam or AdamW on exactly these parameters, with no hook and no other option on."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or len(optimizer.param_groups) != 1:
        return False
    group = optimizer.param_groups[0]
    return (
        "step" not in vars(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and not any(map(group.get, group.keys() - _KNOWN))
        and [*map(id, group["params"])] == [*map(id, parameters)]
    )


def adam_state(optimizer: th.optim.Optimizer) -> dict[th.Tensor, dict[str, th.Tensor]]:
    """Each parameter's step count and moments, created as Adam's first step would, and laid out like it."""
    states = {parameter: optimizer.state[parameter] for parameter in optimizer.param_groups[0]["params"]}
    for parameter, state in states.items():
        state["step"] = th.as_tensor(state.get("step", 0), dtype=th.float32)
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].contiguous() if name in state else th.zeros_like(parameter)
            if state[name].shape != parameter.shape:
                raise ValueError("The optimizer's state belongs to a network of another shape.")
    return states
