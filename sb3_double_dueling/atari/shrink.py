"""Shrinking a game's successive screens, each of which mostly repeats the one before."""

import math
from functools import partial

import numpy as np

from sb3_double_dueling.common.jit import entry_point

#: The luma weights of ITU-R BT.601, in units of 2 ** -15.
_RED, _GREEN, _BLUE = 9798, 19235, 3735
#: OpenCV leaves out a source pixel of which no more than this is covered.
_SLIVER = 1e-3


class Shrinker:
    """
    OpenCV's conversion to grey and its area resize, redone only for the rows that changed since the last call.

    It adds the same terms in the same order and precision as OpenCV, and so rounds to the same bytes.

    :param grayscale: Whether to turn RGB screens grey
    """

    def __init__(self, height: int, width: int, grayscale: bool = True) -> None:
        self._height, self._width, self._grayscale = height, width, grayscale
        self._screen_shape: tuple[int, ...] | None = None

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        """Return a new array of shape (height, width, channels)."""
        if screen.shape != self._screen_shape or screen.dtype != np.uint8:
            self._prepare(screen)
        _update(np.ascontiguousarray(screen).reshape(len(screen), -1), *self._arguments)
        return self._frame.reshape(self._height, self._width, -1).copy()

    def _prepare(self, screen: np.ndarray) -> None:
        height, width = self._height, self._width
        screen_height, screen_width, screen_channels = np.atleast_3d(screen).shape
        if screen.dtype != np.uint8 or screen_channels not in (1, 3):
            raise ValueError(f"Screens must be grey or RGB bytes, not {screen.dtype} of shape {screen.shape}")
        channels = 1 if self._grayscale else screen_channels
        # OpenCV has three methods, which round differently. A pixel is its total * factor + offset, rounded to even.
        enlarges = height > screen_height or width > screen_width
        if enlarges:
            weigh, factor, offset = _blend, 1 / 4, 1 / 8
        elif 1 / (height / screen_height) % 1 or 1 / (width / screen_width) % 1:
            weigh, factor, offset = _cover, 1.0, 0.0
        else:
            block = screen_height // height, screen_width // width
            weigh, factor, offset = _count, 1 / math.prod(block), 1 / 8 * (block == (2, 2))
        first_row, row_weights = weigh(screen_height, height)
        first_column, column_weights = weigh(screen_width, width)
        self._frame = np.zeros((height, width * channels), np.uint8)
        self._arguments = (
            np.zeros((screen_height, screen_width * screen_channels), np.uint8),
            np.zeros((screen_height, width * channels), np.float32),
            self._frame,
            np.empty(screen_height, np.bool_),
            np.empty(screen_width * channels, np.float32),
            np.empty(width * channels, np.float32),
            (first_column * channels + np.arange(channels)).ravel().astype(np.uint32),
            column_weights.repeat(channels, axis=0).T.astype(np.float32, order="C"),
            first_row.ravel().astype(np.uint32),
            row_weights.astype(np.float32),
            channels,
            enlarges,
            factor,
            offset,
        )
        self._screen_shape = screen.shape


# These give, for each target pixel along an axis, the first source pixel to read and the weights from there on.
def _cover(n_source: int, n_target: int) -> tuple[np.ndarray, np.ndarray]:
    """Source pixels by their share of the target pixel."""
    scale = n_source / n_target
    start = np.arange(n_target)[:, None] * scale
    n_read = min(math.ceil((start % 1).max() + scale - _SLIVER), n_source)
    first = np.minimum(np.floor(start), n_source - n_read)
    source = first + np.arange(n_read)
    overlap = np.minimum(source + 1, start + scale) - np.maximum(source, start)
    return first, np.where(overlap > _SLIVER, overlap / scale, 0)


def _count(n_source: int, n_target: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole blocks of source pixels, each counted once."""
    block = n_source // n_target
    return np.arange(n_target)[:, None] * block, np.ones((n_target, block))


def _blend(n_source: int, n_target: int) -> tuple[np.ndarray, np.ndarray]:
    """Two neighbouring source pixels, with whole weights that sum to 2048."""
    growth, target = n_target / n_source, np.arange(n_target)[:, None]
    left = np.floor(target * (1 / growth))
    right_share = np.maximum(target + 1 - (left + 1) * growth, 0).astype(np.float32) % 1
    n_read = min(2, n_source)
    first = np.minimum(left, n_source - n_read)
    return first, np.rint(2048 * np.where(first + np.arange(n_read) == left, 1 - right_share, right_share))


@partial(entry_point, fastmath=False)  # which would change the rounding
def _update(
    screen: np.ndarray,
    last_screen: np.ndarray,
    narrow_rows: np.ndarray,
    frame: np.ndarray,
    changed: np.ndarray,
    pixels: np.ndarray,
    totals: np.ndarray,
    first_column: np.ndarray,
    column_weights: np.ndarray,
    first_row: np.ndarray,
    row_weights: np.ndarray,
    channels: int,
    enlarges: bool,
    factor: float,
    offset: float,
) -> None:
    """Rows hold their channels interleaved. If ``pixels`` is shorter than a row, the row is turned grey."""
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
            if len(pixels) < len(row):
                for x in range(len(pixels)):
                    red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
                    pixels[x] = np.int32(np.int32(red * _RED + green * _GREEN + blue * _BLUE + 2**14) >> 15)
            else:
                for x in range(len(row)):
                    pixels[x] = row[x]
            narrow_row = narrow_rows[y]
            for x in range(width):
                narrow_row[x] = 0
            for k in range(len(column_weights)):
                shift, weights = np.uint64(k * channels), column_weights[k]
                for x in range(width):
                    narrow_row[x] += pixels[first_column[x] + shift] * weights[x]

    for y in range(height):
        is_stale = False
        for k in range(row_weights.shape[1]):
            is_stale |= changed[first_row[y] + k]
        if is_stale:
            for x in range(width):
                totals[x] = 0
            for k in range(row_weights.shape[1]):
                narrow_row, weight = narrow_rows[first_row[y] + k], row_weights[y, k]
                if enlarges:  # in fixed point, down to quarters of a level
                    for x in range(width):
                        totals[x] += np.float32(np.int32((np.int32(narrow_row[x]) >> 4) * np.int32(weight)) >> 16)
                else:
                    for x in range(width):
                        totals[x] += weight * narrow_row[x]
            for x in range(width):
                frame[y, x] = np.rint(totals[x] * np.float32(factor) + np.float32(offset))
