"""What the dense engine can run. Each operation stands in one function, whose decorator names torch's calls for it."""

from sb3_double_dueling.engines.dense.operations import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    embedding,
    layout,
    linear,
    normalization,
    pooling,
)
