"""The default replay buffer and its three parts: storage, n-step windows and priorities."""

from sb3_double_dueling.replay.batch import Batch
from sb3_double_dueling.replay.buffer import CompactReplayBuffer

__all__ = ["Batch", "CompactReplayBuffer"]
