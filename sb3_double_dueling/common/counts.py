"""Telling numbers and counts from other values. The command line checks these before it loads torch."""

import math
import re
from numbers import Real
from typing import Any

_COUNT_KEY = re.compile(r"^n_|^keep_|steps|freq|size|window|episodes|interval|starts|stack|actions|arch|^count$")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def as_count(
    name: str, value: Any, lowest: int = 1, highest: float = math.inf, error: type[ValueError] = ValueError
) -> int:
    """The value as an int. A whole float such as 1e5 counts."""
    if not (is_number(value) and math.isfinite(value) and lowest <= value <= highest and value == int(value)):
        allowed = f"of {lowest} or more" if math.isinf(highest) else f"from {lowest} to {highest:,}"
        raise error(f"`{name}` must be a whole number {allowed}, not {value!r}.")
    return int(value)


def refuse_ambiguous_count(key: Any, text: Any, error: type[Exception] = ValueError) -> None:
    """Much of the world writes a hundred thousand as 100.000."""
    if isinstance(text, str) and re.fullmatch(r"\+?[1-9]\d{0,2}\.000", text.strip()) and _COUNT_KEY.search(str(key)):
        raise error(f"'{key}: {text}' is ambiguous. Write {text.replace('.', '_')} or {text.split('.')[0]}")
