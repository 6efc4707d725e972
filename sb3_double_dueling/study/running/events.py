"""What a running job tells the scheduler, and how it stops when told to."""

from typing import NamedTuple


class Event(NamedTuple):
    """
    :param progress: How much of the job is done, from 0 to 1
    :param activity: What it is doing, or "done", or "died"
    :param can_checkpoint: Whether the answer "stop" would make it write a checkpoint
    :param saved: Whether its folder has just become worth copying
    :param error: How the process died
    """

    progress: float
    activity: str
    can_checkpoint: bool = False
    saved: bool = False
    error: str = ""

    @property
    def is_last(self) -> bool:
        return self.activity in ("done", "died")


class Stopped(Exception):
    """The job was told to stop."""
