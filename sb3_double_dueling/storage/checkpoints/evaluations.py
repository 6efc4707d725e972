"""Putting off an evaluation that would keep a checkpoint waiting, and making it up afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_double_dueling.callbacks.overestimation import OverestimationCallback

# The method that evaluates, and one that it calls at every step.
_METHODS = {
    EvalCallback: ("_on_step", "_log_success_callback"),
    OverestimationCallback: ("_measure", "_on_evaluation_step"),
}


class _PutOff(Exception):
    pass


def _evaluators(callbacks: Iterable[BaseCallback]) -> list[tuple[Any, str, str]]:
    return [(each, *names) for each in callbacks for cls, names in _METHODS.items() if isinstance(each, cls)]


@contextmanager
def evaluations_put_off(callbacks: Iterable[BaseCallback], is_overdue: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile, an evaluation ends without a result as soon as ``is_overdue``, and its callback owes one."""
    patches = []
    for callback, *names in _evaluators(callbacks):
        for name, method in zip(names, _interruptible(callback, names, is_overdue), strict=True):
            patches.append((vars(callback), name, vars(callback).get(name)))
            setattr(callback, name, method)
    try:
        yield
    finally:
        for attributes, name, own in reversed(patches):
            if own is None:
                attributes.pop(name, None)
            else:
                attributes[name] = own


def _interruptible(callback: Any, names: list[str], is_overdue: Callable[[], bool]) -> tuple[Callable, Callable]:
    evaluate, on_step = (getattr(callback, name) for name in names)

    def evaluate_or_owe() -> Any:
        try:
            return evaluate()
        except _PutOff:
            callback.owes_evaluation = True
            return True

    def step_or_put_off(*args: Any) -> Any:
        if is_overdue():
            raise _PutOff
        return on_step(*args)

    return evaluate_or_owe, step_or_put_off


def make_up_evaluations(callbacks: Iterable[BaseCallback]) -> bool:
    """Make the evaluations that were put off, and return whether training should go on."""
    go_on = True
    for callback, name, _ in _evaluators(callbacks):
        if vars(callback).pop("owes_evaluation", False):
            n_calls, callback.n_calls = callback.n_calls, 0  # A multiple of every eval_freq.
            callback.num_timesteps = callback.model.num_timesteps
            go_on &= getattr(callback, name)() is not False
            callback.n_calls = n_calls
    return go_on
