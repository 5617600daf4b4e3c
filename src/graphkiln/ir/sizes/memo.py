"""Remembered answers: a network asks the same few questions about its sizes in every layer."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_ANSWERS = 2**15
_UNKNOWN = object()
_tables: list[dict[tuple[Any, ...], Any]] = []


def memoized(function: F) -> F:
    """For a pure function whose arguments are all sizes."""
    answers: dict[tuple[Any, ...], Any] = {}
    _tables.append(answers)

    @wraps(function)
    def answer(*parts: Any) -> Any:
        result = answers.get(parts, _UNKNOWN)
        if result is _UNKNOWN:
            result = function(*parts)
            for size in parts:
                # An index from data would keep its tensors alive, and the weights behind them.
                if type(size) is not int and getattr(size, "reads_data", True):
                    return result
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
            answers[parts] = result
        return result

    return cast(F, answer)


def forget_answers() -> None:
    """Free the memory that they take. Safe while another thread compiles."""
    for answers in _tables:
        answers.clear()
