"""Shrinking a game's successive screens, each of which mostly repeats the one before."""

import math
from functools import partial

import cv2
import numpy as np

from sb3_double_dueling.common.jit import entry_point


class Shrinker:
    """
    OpenCV's area resize of grey screens, redone only for the rows that changed since the last call.

    It adds the same float32 terms in the same order as OpenCV, and so rounds to the same bytes.
    """

    def __init__(self, screen_shape: tuple[int, ...], height: int, width: int) -> None:
        screen_height, screen_width = screen_shape
        self._screen = np.zeros(screen_shape, np.uint8)
        self._narrow_rows = np.zeros((screen_height, width), np.float32)
        self._frame = np.zeros((height, width), np.uint8)
        self._scratch = np.empty(screen_height, np.bool_), np.empty(width, np.float32)
        self._columns, self._rows = _coverage(screen_width, width), _coverage(screen_height, height)
        # OpenCV has other methods for enlarging and for whole ratios.
        shrinks = height < screen_height and width < screen_width
        self._averages = shrinks and bool(screen_height % height or screen_width % width)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        """Return a new array of shape (height, width)."""
        if not self._averages or screen.shape != self._screen.shape or screen.dtype != np.uint8:
            return cv2.resize(screen, self._frame.shape[::-1], interpolation=cv2.INTER_AREA)
        _update(screen, self._screen, self._narrow_rows, self._frame, *self._scratch, *self._columns, *self._rows)
        return self._frame.copy()


def _coverage(n_source: int, n_target: int) -> tuple[np.ndarray, np.ndarray]:
    """For each target pixel, the first source pixel to read and the weights from there on."""
    scale = n_source / n_target
    n_read = min(math.ceil(scale) + 1, n_source)
    start = np.arange(n_target)[:, None] * scale
    first = np.minimum(np.floor(start), n_source - n_read)
    source = first + np.arange(n_read)
    overlap = np.minimum(source + 1, start + scale) - np.maximum(source, start)
    weights = np.where(overlap > 1e-3, overlap / scale, 0)
    return first.ravel().astype(np.uint32), weights.astype(np.float32)


@partial(entry_point, fastmath=False)  # which would change the rounding
def _update(
    screen: np.ndarray,
    last_screen: np.ndarray,
    narrow_rows: np.ndarray,
    frame: np.ndarray,
    changed: np.ndarray,
    totals: np.ndarray,
    first_column: np.ndarray,
    column_weights: np.ndarray,
    first_row: np.ndarray,
    row_weights: np.ndarray,
) -> None:
    height, width = frame.shape
    for y in range(len(screen)):
        row, last_row = screen[y], last_screen[y]
        difference = np.uint8(0)
        for x in range(len(row)):
            difference = np.uint8(difference | row[x] ^ last_row[x])
        changed[y] = difference != 0
        if changed[y]:
            for x in range(len(row)):
                last_row[x] = row[x]
            for x in range(width):
                total = np.float32(0)
                for k in range(column_weights.shape[1]):
                    total += row[first_column[x] + np.uint64(k)] * column_weights[x, k]
                narrow_rows[y, x] = total

    for y in range(height):
        is_stale = False
        for k in range(row_weights.shape[1]):
            is_stale |= changed[first_row[y] + k]
        if is_stale:
            for x in range(width):
                totals[x] = 0
            for k in range(row_weights.shape[1]):
                narrow_row, weight = narrow_rows[first_row[y] + k], row_weights[y, k]
                for x in range(width):
                    totals[x] += weight * narrow_row[x]
            for x in range(width):
                frame[y, x] = np.rint(totals[x])
