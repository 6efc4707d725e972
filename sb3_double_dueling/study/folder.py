"""The files of a study folder, beside those that the zoo writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from sb3_double_dueling.files import atomic_write

FORMAT_VERSION = 1

STUDY = "study.json"
LOCK = ".lock"
# In each run's folder:
RECORD = "run.json"
LOG = "run.log"
FINAL_SCORES = "final_scores.csv"
EVALUATIONS = "evaluations.csv"
TRAINING = "training.csv"
TARGET_Q = "target_q.csv"


class StudyError(ValueError):
    """A study's arguments or folder cannot be used. Nothing was trained or changed."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise StudyError(f"{path} is damaged, or not a file of sb3-double-dueling: {error!r}") from None
    if version > FORMAT_VERSION:
        raise StudyError(f"{path} has format {version}; this reads up to {FORMAT_VERSION}. Upgrade the package.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({**content, "format_version": FORMAT_VERSION}, indent=1) + "\n")


def as_json(value: Any) -> Any:
    """Classes, functions and other objects become the text that the zoo saves for them."""
    return json.loads(json.dumps(value, default=lambda item: yaml.dump(item).strip()))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def read_study(folder: Path) -> dict[str, Any]:
    if not (folder / STUDY).is_file():
        raise StudyError(f"{folder} is not a study: it has no {STUDY}. Give the --out folder of `compare`.")
    return read_json(folder / STUDY)


def read_record(run_folder: Path) -> dict[str, Any]:
    """A run's record. Its status goes from pending through training and trained to finished, or failed."""
    path = run_folder / RECORD
    return read_json(path) if path.exists() else {"status": "pending"}


def update_record(run_folder: Path, **changes: Any) -> None:
    write_json(run_folder / RECORD, read_record(run_folder) | changes)


def record_failure(run_folder: Path, error: str) -> None:
    """Keep every error, so that a run that succeeds on a later try still shows that it failed."""
    update_record(run_folder, status="failed", errors=[*read_record(run_folder).get("errors", []), error])


def check_usable(folder: Path) -> None:
    """Refuse a folder that holds anything but a study, since runs replace what is in their way."""
    if (folder / STUDY).exists():
        read_study(folder)
    elif folder.is_file() or any(folder.glob("[!.]*")):
        raise StudyError(f"{folder} exists and is not a study. Give --out a new or empty folder.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system releases it if the process is killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise StudyError(f"Another process is running the study in {folder}. Wait, or use another --out.") from None
    except OSError as error:
        raise StudyError(f"Cannot write to {folder}: {error}") from None
    try:
        yield
    finally:
        lock.release()
