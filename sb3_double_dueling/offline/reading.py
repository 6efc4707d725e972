"""From logged data as users keep it to arrays that fit a model, or to an error that names the bad row."""

import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from sb3_double_dueling.actions import Actions
from sb3_double_dueling.envs import masks

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
MASK_COLUMNS = ("action_masks", "next_action_masks")


@dataclass
class Transitions:
    """In the form in which a replay stores them, with a row for each."""

    observations: Any
    next_observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    #: Of the observations and of the next observations, if the model obeys masks.
    masks: tuple[np.ndarray, ...] = ()


class Table:
    """Named columns of one length.

    :param data: a mapping, the path of an ``.npz`` file, or a Minari dataset
    """

    def __init__(self, data: Any) -> None:
        self._name_row: Callable[[int], str] = "row {}".format
        if isinstance(data, str | os.PathLike):
            data = _read_npz(data)
        elif hasattr(data, "iterate_episodes"):
            data, self._name_row = _read_episodes(list(data.iterate_episodes()))
        elif not hasattr(data, "keys"):
            raise TypeError(
                f"Expected a mapping, the path of an .npz or a Minari dataset, not a {type(data).__name__}."
            )
        self.columns: dict[str, Any] = {}
        for name in data.keys():  # noqa: SIM118
            column, _, key = str(name).partition("/")
            if key:
                self.columns.setdefault(column, {})[key] = data[name]
            else:
                self.columns[column] = data[name]
        self.require(COLUMNS)
        self.length = _n_rows("rewards", self.columns["rewards"])
        if not self.length:
            raise ValueError("The data has no rows.")

    def require(self, names: tuple[str, ...], reason: str = "") -> None:
        if missing := [name for name in names if name not in self.columns]:
            raise ValueError(f"The data lacks {', '.join(missing)}{reason}. It has {', '.join(self.columns)}.")

    def refuse(self, is_bad: np.ndarray, problem: str, values: np.ndarray | None = None) -> None:
        """:param problem: its braces take the first bad one of the values"""
        if is_bad.any():
            place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            problem = problem if values is None else problem.replace("{}", str(values[place]))
            raise ValueError(f"In {self._name_row(int(place[0]))}, {problem}. Nothing was stored.")

    def numbers(self, name: str, values: Any, shapes: list[tuple[int, ...]]) -> np.ndarray:
        """A column as finite numbers, whose rows have one of these shapes, give or take axes of length 1."""
        if _n_rows(name, values) != self.length:
            raise ValueError(f"`{name}` has {len(values):,} rows, and `rewards` has {self.length:,}.")
        array = _as_numbers(values)
        if array is None:
            rows = [_as_numbers([row]) for row in values]
            is_bad = np.array([row is None or _fitting(row.shape[1:], shapes) is None for row in rows])
            self.refuse(is_bad, f"`{name}` does not hold numbers of the shape {shapes[0]}")
            array = np.concatenate([np.reshape(row, (1, *shapes[0])) for row in rows])  # type: ignore[arg-type]
        if (shape := _fitting(array.shape[1:], shapes)) is None:
            raise ValueError(f"The rows of `{name}` have the shape {array.shape[1:]}, and the model needs {shapes[0]}.")
        if array.dtype.kind == "f":
            self.refuse(~np.isfinite(array), f"`{name}` holds {{}}", array)
        return array.reshape(self.length, *shape)

    def stored_as(self, name: str, array: np.ndarray, dtype: Any) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = array.astype(dtype, copy=False)
        if stored is not array:
            is_lost = ~np.isfinite(stored) if stored.dtype.kind == "f" else stored != array
            self.refuse(is_lost, f"`{name}` holds {{}}, which is no {stored.dtype}", array)
        return stored

    def column(self, name: str, dtype: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        return self.stored_as(name, self.numbers(name, self.columns[name], [shape]), dtype)

    def in_space(self, name: str, values: Any, space: Any, shape: tuple[int, ...]) -> np.ndarray:
        # SB3 has put the channels of the env's images first.
        shapes = [shape, (*shape[1:], shape[0])] if is_image_space(space) else [shape]
        array = self.numbers(name, values, shapes)
        if not isinstance(space, spaces.Box):  # whose bounds many envs overstep
            start = np.asarray(getattr(space, "start", 0), np.int64)
            is_outside = (array < start) | (array >= start + getattr(space, "nvec", 2 if space.shape else space.n))
            self.refuse(is_outside, f"`{name}` holds {{}}, which is outside {space}", array)
        stored = self.stored_as(name, array, space.dtype)
        return stored if stored.shape[1:] == shape else np.moveaxis(stored, -1, 1)

    def observations(self, name: str, space: Any) -> Any:
        values, shape = self.columns[name], get_obs_shape(space)
        if not isinstance(shape, dict):
            if isinstance(values, Mapping):
                raise ValueError(f"`{name}` has the entries {list(values)}, and the model observes {space}.")
            return self.in_space(name, values, space, shape)
        parts = {}
        for key in space:
            try:
                part = values[key] if isinstance(values, Mapping) else [row[key] for row in values]
            except (LookupError, TypeError):
                raise ValueError(f"`{name}` lacks the entry {key!r}. In an .npz its name is {name}/{key}.") from None
            parts[key] = self.in_space(f"{name}/{key}", part, space[key], shape[key])
        return parts


def _n_rows(name: str, values: Any) -> int:
    try:
        return len(values)
    except TypeError:
        raise ValueError(f"`{name}` must have a row for each transition, and is {values!r}.") from None


def _as_numbers(values: Any) -> np.ndarray | None:
    try:
        array = np.asarray(values)
        array = np.array(array.tolist()) if array.dtype == object else array  # such as a DataFrame's column of arrays
    except ValueError:  # rows of different shapes
        return None
    return array if array.dtype.kind in "biuf" else None


def _fitting(shape: tuple[int, ...], shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    if shape in shapes:
        return shape
    return next((each for each in shapes if [n for n in each if n != 1] == [n for n in shape if n != 1]), None)


def _read_npz(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not a whole .npz file. Write one with numpy.savez.")
        file.seek(0)
        try:
            archive = np.load(file)
            known = COLUMNS + MASK_COLUMNS  # other entries may hold anything, and are only named
            return {name: archive[name] if name.partition("/")[0] in known else None for name in archive}
        except Exception as error:  # a damaged archive can raise anything
            raise ValueError(
                f"{path} cannot be read: {error}. It must hold arrays of numbers, with a Dict's entries under names "
                "such as observations/image."
            ) from error


def _read_episodes(episodes: list[Any]) -> tuple[dict[str, Any], Callable[[int], str]]:
    """Minari keeps one more observation and info than an episode has steps."""
    if not episodes:
        raise ValueError("The dataset has no episodes.")

    def joined(parts: list[Any], steps: slice = slice(None)) -> Any:
        if isinstance(parts[0], dict):
            return {key: joined([part[key] for part in parts], steps) for key in parts[0]}
        return np.concatenate([part[steps] for part in parts])

    data = {name: joined([getattr(episode, name) for episode in episodes]) for name in COLUMNS if "obs" not in name}
    states = {"observations": [episode.observations for episode in episodes]}
    if all(masks.KEY in (episode.infos or ()) for episode in episodes):
        states["action_masks"] = [episode.infos[masks.KEY] for episode in episodes]
    for name, parts in states.items():
        data[name], data[f"next_{name}"] = joined(parts, slice(-1)), joined(parts, slice(1, None))
    ends = np.cumsum([len(episode) for episode in episodes])
    data["truncations"][ends - 1] = True  # also where the recording just stopped

    def name_row(row: int) -> str:
        index = int(np.searchsorted(ends, row, "right"))
        return f"step {row - ends[index] + len(episodes[index])} of episode {episodes[index].id}"

    return data, name_row


def read_transitions(table: Table, space: spaces.Space, actions: Actions, masked: bool) -> Transitions:
    shape, terminations = actions.space.shape, table.column("terminations", bool)
    found = Transitions(
        table.observations("observations", space),
        table.observations("next_observations", space),
        actions.from_env(table.in_space("actions", table.columns["actions"], actions.space, shape)),
        table.column("rewards", np.float32),
        terminations,
        table.column("truncations", bool) & ~terminations,
    )
    return _with_masks(found, table, actions, masks.is_in_observation(space)) if masked else found


def _with_masks(found: Transitions, table: Table, actions: Actions, are_observed: bool) -> Transitions:
    if are_observed:
        for name, observations in zip(MASK_COLUMNS, (found.observations, found.next_observations), strict=True):
            table.columns[name] = masks.from_observations(observations, actions)
    table.require(MASK_COLUMNS, ", which use_masking=True needs")
    mask, next_mask = (table.column(name, bool, (actions.mask_size,)) for name in MASK_COLUMNS)
    table.refuse(~actions.are_legal(found.actions, mask), "the action is one that its mask forbids")
    is_stuck = ~actions.has_legal(next_mask)
    table.refuse(is_stuck & ~(found.terminations | found.truncations), "the episode goes on with no legal action")
    found.terminations, found.truncations = found.terminations | is_stuck, found.truncations & ~is_stuck
    found.masks = () if are_observed else (mask, next_mask)
    return found
