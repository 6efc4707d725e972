"""Checkpoints that a run can continue from. ``ResumeCheckpointCallback`` writes them."""

from sb3_double_dueling.storage.checkpoints.folder import latest_checkpoint
from sb3_double_dueling.storage.checkpoints.state import load_checkpoint

__all__ = ["latest_checkpoint", "load_checkpoint"]
