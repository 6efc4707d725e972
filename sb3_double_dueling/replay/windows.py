"""n-step windows over the replay's ring of transitions."""

import numpy as np

from sb3_double_dueling.common.jit import entry_point


@entry_point
def follow_windows(
    starts: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    continues: np.ndarray,
    gamma: float,
    window: np.ndarray,
    ends: np.ndarray,
    discounts: np.ndarray,
) -> None:
    """Follow each start until the window is full, the episode ends or the trajectory breaks.

    Positions count ``slot * n_envs + env``. The last three arguments are the results.

    :param continues: whether the same env's next slot holds the step that followed
    :param window: zeros of shape ``(2, batch, n_steps)``, to hold each step's reward and its weight gamma ** step
    :param ends: the position of each window's last transition
    :param discounts: the factor on the value after the window: 0 at a termination, but not at a time limit
    """
    n_slots, n_envs = rewards.shape
    for sample in range(len(starts)):
        slot, env = divmod(starts[sample], n_envs)
        discount = 1.0
        for step in range(window.shape[2]):
            if step > 0:
                slot = (slot + 1) % n_slots
            window[0, sample, step], window[1, sample, step] = rewards[slot, env], discount
            discount *= gamma
            if dones[slot, env] or not continues[slot, env]:
                break
        ends[sample] = slot * n_envs + env
        discounts[sample] = 0.0 if dones[slot, env] and not timeouts[slot, env] else discount
