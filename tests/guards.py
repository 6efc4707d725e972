"""Buffers with guard values around them. The guards are NaN, so reading one spoils a result too."""

import math
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from sb3_double_dueling.engines.dense import passes, tape  # noqa: F401 (it imports every module that allocates)

GUARD_BYTES = 1024


@contextmanager
def guarded():
    """Yields an ``allocate`` that the engine uses too, and checks at the end that nothing was written outside."""
    guards, plain = [], tape.allocate

    def allocate(*shape, dtype=np.float32):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = plain(size + 2 * GUARD_BYTES, dtype=np.uint8)
        guards.extend([memory[:GUARD_BYTES], memory[GUARD_BYTES + size :]])
        guards[-1][:] = guards[-2][:] = 255
        return np.ndarray(shape, dtype, memory, GUARD_BYTES)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tape, "WORK_PER_THREAD", 1)
        for name, module in list(sys.modules.items()):
            if name.startswith("sb3_double_dueling.engines.dense") and getattr(module, "allocate", None) is plain:
                patch.setattr(module, "allocate", allocate)
        yield allocate
    assert guards and all((guard == 255).all() for guard in guards), "a kernel wrote outside its buffer"
