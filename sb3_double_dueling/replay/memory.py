"""Stopping a run whose replay would outgrow the machine."""

from pathlib import Path

import psutil
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_double_dueling.compat.buffers import bytes_per_transition

#: By then the replay knows how many new frames a step really brings.
STEPS_TO_MEASURE = 1000


def available_memory() -> int:
    """Bytes that this process can still take, within the limit of its container or cluster job (cgroup v2)."""
    memory = psutil.virtual_memory()
    # macOS keeps its memory full of caches and idle pages, and gives them up on demand.
    available = memory.total - psutil.Process().memory_info().rss if psutil.MACOS else memory.available
    membership, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    if membership.exists():
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for limit in (root / group / "memory.max" for group in (own, *own.parents)):
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                available = min(available, int(text) - psutil.Process().memory_info().rss)
    return available


def check_replay_fits(buffer: ReplayBuffer, steps_left: int) -> None:
    capacity, stored = buffer.buffer_size * buffer.n_envs, buffer.size() * buffer.n_envs
    planned, each = int(min(capacity, stored + steps_left)), bytes_per_transition(buffer)
    available = available_memory() + stored * each
    if planned * each > available:
        raise MemoryError(
            f"The replay buffer would need {planned * each / 1e9:.1f} GB for {planned:,} transitions, and "
            f"{available / 1e9:.1f} GB is available. Lower `buffer_size` below {int(available / each):,}."
        )
