"""The files of a run's checkpoints: their names, which are whole, whose they are, and which can go."""

import glob
import hashlib
import io
import os
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

from sb3_double_dueling.storage.files import atomic_write, remove_partial_files

# SB3's CheckpointCallback names the first three this way.
_NAMES = {
    "model": "{}_steps.zip",
    "replay": "replay_buffer_{}_steps.pkl",
    "vecnormalize": "vecnormalize_{}_steps.pkl",
    "state": "resume_{}_steps.pkl",
}
# Follows the prefix at a step where another callback has taken those names.
_SPARE = "resumable_"
# The zip comment of a checkpoint's model, followed by the run's id. It tells our models from all others.
_MARK = "sb3-double-dueling checkpoint of run "


def write_marked(path: Path, model: bytes, run_id: str) -> None:
    """Write a saved model, as a checkpoint of this run."""
    with zipfile.ZipFile(content := io.BytesIO(model), "a") as archive:
        archive.comment = f"{_MARK}{run_id}".encode()
    with atomic_write(path) as file:
        file.write(content.getbuffer())


class CheckpointFolder:
    """The state file is written first and the model last, so a step that has both is whole."""

    def __init__(self, path: str | os.PathLike[str], name_prefix: str = "rl_model") -> None:
        self.path = Path(path)
        self.name_prefix = name_prefix

    def _files(self, step: int | str, infix: str) -> dict[str, Path]:
        return {kind: self.path / f"{self.name_prefix}_{infix}{name.format(step)}" for kind, name in _NAMES.items()}

    def file(self, kind: str, step: int | str) -> Path:
        spare = self._files(step, _SPARE)
        return (spare if any(map(Path.exists, spare.values())) else self._files(step, ""))[kind]

    def free_files(self, step: int) -> dict[str, Path]:
        """Where a new checkpoint can go without replacing anything."""
        usual, spare = self._files(step, ""), self._files(step, _SPARE)
        if any(map(Path.exists, spare.values())):
            raise FileExistsError(f"{self.path} already has files for step {step}")
        return spare if any(map(Path.exists, usual.values())) else usual

    def steps(self, kind: str) -> set[int]:
        """The steps for which a file of this kind exists."""
        pattern = re.escape(f"{self.name_prefix}_") + f"(?:{_SPARE})?" + _NAMES[kind].format(r"(\d+)")
        matches = (re.fullmatch(pattern, file.name) for file in self.path.glob("*"))
        return {int(match[1]) for match in matches if match}

    def latest(self) -> int | None:
        return max((step for step in self.steps("state") if self.file("model", step).exists()), default=None)

    def _mark(self, step: int) -> str | None:
        try:
            with zipfile.ZipFile(self.file("model", step)) as archive:
                comment = archive.comment.decode("latin-1")
        except (OSError, zipfile.BadZipFile):
            return None
        return comment.removeprefix(_MARK) if comment.startswith(_MARK) else None

    def run_id(self, step: int) -> str:
        """The run that wrote a whole checkpoint. Those of version 0.1.0 have no mark, so their bytes name them."""
        return self._mark(step) or hashlib.sha256(self.file("model", step).read_bytes()).hexdigest()[:32]

    def mark_models(self, latest: int) -> None:
        """Migrate a folder of version 0.1.0, so that its models make way for the run's later ones."""
        run_id = self.run_id(latest)
        for step in self.steps("model"):
            if step <= latest and self._mark(step) is None:
                with suppress(OSError):  # A model without the mark only stays longer.
                    write_marked(path := self.file("model", step), path.read_bytes(), run_id)

    def remove(self, step: int, *kinds: str) -> None:
        """Remove these files of a checkpoint, or all of them, the state last."""
        for file in [self.file(kind, step) for kind in kinds or _NAMES]:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:  # On Windows, another program may have it open.
                warnings.warn(f"An old checkpoint was not removed: {error}", stacklevel=1)
                return

    def clear(self) -> None:
        self.tidy(keep_last=0)

    def tidy(self, keep_last: int) -> None:
        """Remove what kills left behind, the replay of older checkpoints, and all but the run's last models."""
        for infix in ("", _SPARE):
            for name in _NAMES.values():
                remove_partial_files(self.path, f"{glob.escape(self.name_prefix)}_{infix}{name.format('[0-9]*')}")
        states, latest = self.steps("state"), self.latest()
        whole = {step for step in states if self.file("model", step).exists()}
        run = None if latest is None else self._mark(latest)
        own = whole | {step for step in self.steps("model") if run and self._mark(step) == run}
        kept = sorted(own, reverse=True)[:keep_last]
        for step in (own | states).difference(kept):
            self.remove(step, *(_NAMES if step in states else ("vecnormalize", "model")))
        for step in states.intersection(kept) - {latest}:
            self.remove(step, "replay", "state")


def latest_checkpoint(save_path: str | os.PathLike[str], name_prefix: str = "rl_model") -> int | None:
    """The step of the checkpoint that ``load_checkpoint`` would load, or None if there is none.

    :param save_path: The folder that was given to ``ResumeCheckpointCallback``
    :param name_prefix: The prefix that was given to it
    """
    return CheckpointFolder(save_path, name_prefix).latest()
