"""Drawing the batches of one call of ``train``, from this package's buffer or any other."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.compat.buffers import is_compact, sample_foreign
from sb3_double_dueling.replay.batch import Batch

_BYTES_A_DRAW = 200_000


def draw_batches(
    buffer: Any,
    count: int,
    batch_size: int,
    stream: np.random.Generator,
    convert: Callable[[Batch], Batch],
    normalizer: VecNormalize | None,
    gamma: float,
    beta: float,
) -> Iterator[tuple[Batch, np.ndarray | None]]:
    """Each batch, passed through ``convert``, with its positions in the buffer if that is prioritized."""
    if not is_compact(buffer):
        for _ in range(count):
            yield convert(sample_foreign(buffer, batch_size, normalizer, gamma, stream)), None
    elif buffer.priorities is not None:
        for _ in range(count):
            batch, positions = buffer.draw(stream.random(batch_size), normalizer, beta)
            yield convert(batch), positions
    else:
        # Uniform batches do not depend on the updates between them, so small ones are drawn together.
        together = 1 if count == 1 else max(1, int(_BYTES_A_DRAW / (batch_size * buffer.bytes_per_transition())))
        for done in range(0, count, together):
            drawn = buffer.draw(stream.random(min(together, count - done) * batch_size), normalizer, 1)[0]
            for batch in convert(drawn).split(batch_size):
                yield batch, None
