"""What a running job tells the scheduler, and how it stops when told to."""

from typing import NamedTuple


class Event(NamedTuple):
    """
    :param progress: How much of the job is done, from 0 to 1
    :param is_last: Whether it has ended, well or not
    :param can_checkpoint: Whether the answer "stop" would make it write a checkpoint
    :param saved: Whether its folder has just become worth copying
    :param error: How the process died
    """

    progress: float
    is_last: bool = False
    can_checkpoint: bool = False
    saved: bool = False
    error: str = ""


class Stopped(Exception):
    """The job was told to stop."""
