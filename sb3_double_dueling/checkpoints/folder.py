"""The files of a run's checkpoints: their names, which are whole, and which can go."""

import glob
import os
import re
from pathlib import Path

from sb3_double_dueling.files import remove_partial_files

# SB3's CheckpointCallback names the first three this way.
_NAMES = {
    "model": "{}_steps.zip",
    "replay": "replay_buffer_{}_steps.pkl",
    "vecnormalize": "vecnormalize_{}_steps.pkl",
    "state": "resume_{}_steps.pkl",
}


class CheckpointFolder:
    """The state file is written first and the model last, so a step that has both is whole."""

    def __init__(self, path: str | os.PathLike[str], name_prefix: str = "rl_model") -> None:
        self.path = Path(path)
        self.name_prefix = name_prefix

    def file(self, kind: str, step: int | str) -> Path:
        return self.path / f"{self.name_prefix}_{_NAMES[kind].format(step)}"

    def steps(self, kind: str) -> set[int]:
        """The steps for which a file of this kind exists."""
        pattern = re.escape(f"{self.name_prefix}_") + _NAMES[kind].format(r"(\d+)")
        matches = (re.fullmatch(pattern, file.name) for file in self.path.glob("*"))
        return {int(match[1]) for match in matches if match}

    def latest(self) -> int | None:
        return max(self.steps("state") & self.steps("model"), default=None)

    def remove(self, step: int, *kinds: str) -> None:
        for kind in kinds:
            self.file(kind, step).unlink(missing_ok=True)

    def clear(self) -> None:
        for kind in _NAMES:
            for step in self.steps(kind):
                self.remove(step, kind)

    def tidy(self, keep_last: int) -> None:
        """Remove what kills left behind, the replay of older checkpoints, and all but the last models."""
        for kind in _NAMES:
            remove_partial_files(self.path, f"{glob.escape(self.name_prefix)}_{_NAMES[kind].format('[0-9]*')}")
        latest, models = self.latest(), self.steps("model")
        for step in self.steps("state") - {latest}:
            if step not in models:
                self.remove(step, "vecnormalize")
            self.remove(step, "replay", "state")
        if latest is not None:
            for step in sorted(step for step in models if step <= latest)[:-keep_last]:
                self.remove(step, "vecnormalize", "model")


def latest_checkpoint(save_path: str | os.PathLike[str], name_prefix: str = "rl_model") -> int | None:
    """The step of the checkpoint that ``load_checkpoint`` would load, or None if there is none.

    :param save_path: The folder that was given to ``ResumeCheckpointCallback``
    :param name_prefix: The prefix that was given to it
    """
    return CheckpointFolder(save_path, name_prefix).latest()
