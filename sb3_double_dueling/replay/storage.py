"""Where observations are kept: small ones in plain arrays, large ones as frames that are stored once."""

import copy
import math
from typing import Any

import numpy as np

#: Below these sizes, the bookkeeping would outweigh what sharing saves.
_MIN_OBSERVATION_BYTES, _MIN_FRAME_BYTES = 1024, 128
_MAX_FRAMES = 64
#: What Python spends on a `bytes` object and on a tuple, besides their contents.
_OBJECT_BYTES = 56

Frames = tuple[bytes, ...]


def with_rows(array: np.ndarray, n_rows: int) -> np.ndarray:
    """The array cut to this length, or followed by zeros that take no memory until they are written."""
    if n_rows <= len(array):
        return array[:n_rows]
    longer = np.zeros((n_rows, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class FrameArray:
    """Reads and writes like an array of shape ``(slots, envs, *observation)``, but holds each observation as a
    tuple of frames. Equal frames can be one ``bytes`` object, which Python frees when its last user is overwritten.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.cells = np.empty(shape[:2], dtype=object)
        observation = shape[2:]
        self.observation_bytes = math.prod(observation) * dtype.itemsize
        self.nbytes = self.cells.size * self.observation_bytes  # as a plain array
        # Stacks grow along the first axis, or along the last of a channels-last image.
        self._stacked_last = len(observation) in (2, 3) and observation[-1] < observation[0]
        self._stored_shape = (observation[-1], *observation[:-1]) if self._stacked_last else observation
        depth = self._stored_shape[0]
        splits = len(observation) > 1 and depth <= _MAX_FRAMES and self.observation_bytes >= depth * _MIN_FRAME_BYTES
        self.n_frames = depth if splits else 1

    def __len__(self) -> int:
        return self.shape[0]

    def split(self, observation: np.ndarray) -> Frames:
        observation = np.asarray(observation, self.dtype)
        ordered = np.moveaxis(observation, -1, 0) if self._stacked_last else observation
        data = np.ascontiguousarray(ordered).reshape(self.n_frames, -1)
        return tuple(frame.tobytes() for frame in data)

    def join(self, cells: np.ndarray) -> np.ndarray:
        """The observations in these cells. A cell that was never written reads as zeros."""
        data = bytearray().join([frame for cell in cells.flat for frame in cell or (bytes(self.observation_bytes),)])
        array = np.frombuffer(data, self.dtype).reshape(*cells.shape, *self._stored_shape)
        return np.moveaxis(array, cells.ndim, -1).copy() if self._stacked_last else array

    def _locate(self, index: Any) -> tuple[np.ndarray, tuple]:
        """Split an index into the flat positions of the cells it selects and what it selects within them."""
        index = index if isinstance(index, tuple) else (index,)
        n_slots, n_envs = self.cells.shape
        if any(part is Ellipsis or part is None for part in index[:2]):
            return np.arange(self.cells.size).reshape(n_slots, n_envs), index
        slots, envs = (np.broadcast_to(axis, self.cells.shape)[index[:2]] for axis in np.ogrid[:n_slots, :n_envs])
        positions = np.asarray(slots * n_envs + envs)
        return positions, (slice(None),) * positions.ndim + index[2:]

    def __getitem__(self, index: Any) -> np.ndarray:
        positions, within = self._locate(index)
        joined = self.join(self.cells.take(positions.ravel()).reshape(positions.shape))
        joined.flags.writeable = False  # a write to it would be lost
        return joined[within]

    def __setitem__(self, index: Any, value: Any) -> None:
        positions, within = self._locate(index)
        observations = self.join(self.cells.take(positions.ravel()).reshape(positions.shape))
        observations[within] = value
        cells = self.cells.reshape(-1)
        for place in np.ndindex(positions.shape):
            cells[positions[place]] = self.split(observations[place])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.join(self.cells), dtype)


class PlainStorage:
    """Two arrays, as in SB3. The system gives them memory as they are written."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.observations, self.next_observations = np.zeros(shape, dtype), np.zeros(shape, dtype)
        self._latest = b""

    def add(self, slot: int, observations: np.ndarray, next_observations: np.ndarray) -> list[int]:
        """Store a row for each env. Return the envs that do not go on from the previous slot's next observation."""
        jumps = []
        self.observations[slot] = observations
        if observations.tobytes() != self._latest:
            differs = self.observations[slot] != self.next_observations[slot - 1]
            jumps = np.flatnonzero(differs.reshape(len(differs), -1).any(1)).tolist()
        self.next_observations[slot] = next_observations
        self._latest = next_observations.tobytes()
        return jumps

    def add_many(self, slots: np.ndarray, observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
        """``add`` for each of these slots. The result is true where ``add`` would have named an env."""
        self.observations[slots], self.next_observations[slots], self._latest = observations, next_observations, b""
        return (observations != self.next_observations[slots - 1]).reshape(*observations.shape[:2], -1).any(2)

    def take(self, positions: np.ndarray, next_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Observations and next observations, at positions ``slot * n_envs + env``."""
        flat = (-1, *self.observations.shape[2:])
        observations, next_observations = (self.observations.reshape(flat), self.next_observations.reshape(flat))
        return observations.take(positions, 0), next_observations.take(next_positions, 0)

    def bytes_per_transition(self) -> float:
        return 2 * self.observations[0, 0].nbytes

    def with_slots(self, n_slots: int) -> "PlainStorage":
        resized = copy.copy(self)
        resized.observations = with_rows(self.observations, n_slots)
        resized.next_observations = with_rows(self.next_observations, n_slots)
        return resized


class FrameStorage:
    """Shares a frame only when its bytes equal those of a recent one, so it assumes nothing about the stacking."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.observations, self.next_observations = FrameArray(shape, dtype), FrameArray(shape, dtype)
        self._padding = bytes(self.observations.observation_bytes // self.observations.n_frames)
        self._n_added = self._n_new_frames = 0

    def _share(self, frames: Frames, recent: Frames) -> Frames:
        known, shared = [*recent, self._padding], []
        for frame in frames:
            try:
                frame = known[known.index(frame)]
            except ValueError:
                known.append(frame)
                self._n_new_frames += 1
            shared.append(frame)
        return tuple(shared)

    def add(self, slot: int, observations: np.ndarray, next_observations: np.ndarray) -> list[int]:
        jumps, split = [], self.observations.split
        for env, previous in enumerate(self.next_observations.cells[slot - 1]):
            frames = split(observations[env])
            if frames == previous:
                frames = previous
            else:
                jumps.append(env)
                frames = self._share(frames, previous or ())
            self.observations.cells[slot, env] = frames
            self.next_observations.cells[slot, env] = self._share(split(next_observations[env]), frames)
            self._n_added += 1
        return jumps

    def add_many(self, slots: np.ndarray, observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
        jumps = np.zeros(observations.shape[:2], bool)
        for row, slot in enumerate(slots):
            jumps[row, self.add(slot, observations[row], next_observations[row])] = True
        return jumps

    def take(self, positions: np.ndarray, next_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        current, following = self.observations, self.next_observations
        return current.join(current.cells.take(positions)), following.join(following.cells.take(next_positions))

    def bytes_per_transition(self) -> float:
        """As measured so far; one new frame a step until there is enough to tell."""
        new_frames = self._n_new_frames / self._n_added if self._n_added >= 256 else 1
        return new_frames * (len(self._padding) + _OBJECT_BYTES) + _OBJECT_BYTES + 8 * self.observations.n_frames + 16

    def with_slots(self, n_slots: int) -> "FrameStorage":
        """An empty slot is saved as one byte, so none is cut."""
        return self


def make_storage(shape: tuple[int, ...], dtype: np.dtype) -> PlainStorage | FrameStorage:
    """:param shape: ``(slots, envs, *observation)``"""
    large = math.prod(shape[2:]) * dtype.itemsize >= _MIN_OBSERVATION_BYTES
    return (FrameStorage if large else PlainStorage)(shape, dtype)
