"""Registration of the four variants with rl-zoo3, which has no plugin mechanism.

Importing the zoo calls back into this module through the start-up hook, so it is imported inside functions.
"""

import functools
import inspect
from typing import Any

from sb3_double_dueling.algorithms.variants import VARIANTS


def add_algorithms() -> None:
    """Add the variants to ``rl_zoo3.ALGOS``: the part of :func:`register` that ``import rl_zoo3`` needs."""
    from rl_zoo3.utils import ALGOS

    ALGOS.update({name: variant.algorithm for name, variant in VARIANTS.items()})


def _sample_params(*args: Any, **kwargs: Any) -> dict[str, Any]:
    from sb3_double_dueling.zoo.search import sample_params

    return sample_params(*args, **kwargs)


def register() -> None:
    """Make the four variants known to rl-zoo3, leaving its own algorithms as they are.

    The start-up hook calls this when the zoo is imported. Call it yourself where the hook does not run:
    ``python -S``, ``pip install --target``, or a notebook started before the install. It can be called twice.
    """
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    add_algorithms()
    for name in VARIANTS:
        HYPERPARAMS_SAMPLER.setdefault(name, _sample_params)
        HYPERPARAMS_CONVERTER.setdefault(name, HYPERPARAMS_CONVERTER["dqn"])

    zoo_init = ExperimentManager.__init__
    if hasattr(zoo_init, "adopts_variants"):
        return

    @functools.wraps(zoo_init)
    def init(manager: ExperimentManager, *args: Any, **kwargs: Any) -> None:
        zoo_init(manager, *args, **kwargs)
        if manager.algo in VARIANTS:
            from sb3_double_dueling.zoo.manager import VariantManager

            arguments = inspect.signature(zoo_init).bind(manager, *args, **kwargs).arguments
            VariantManager.adopt(manager, arguments)

    init.adopts_variants = True  # type: ignore[attr-defined]
    ExperimentManager.__init__ = init  # type: ignore[method-assign, assignment]
