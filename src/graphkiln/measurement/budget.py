"""How long the tuner may take."""

import math
import re
import time
from datetime import timedelta
from numbers import Real

from graphkiln.errors import OptionError

_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_PART = r"(\d+(?:\.\d*)?|\.\d+) *(sec|min|s|m|h|$) *"


def seconds_of(budget: object) -> float:
    """From a number of seconds, a timedelta, or text such as 90s, 5m or 1h30m."""
    seconds = math.nan
    if isinstance(budget, timedelta):
        seconds = budget.total_seconds()
    elif isinstance(budget, Real) and not isinstance(budget, bool):
        seconds = float(budget)
    elif isinstance(budget, str) and re.fullmatch(f"(?:{_PART})+", text := budget.strip().lower()):
        parts = re.findall(_PART, text)
        # The 30 of 1h30 might be minutes or seconds.
        if len(parts) == 1 or parts[-1][1]:
            seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise OptionError(
            f"the budget must be a length of time, such as 300, '90s', '5m' or '1h30m', "
            f"but it is {budget!r}."
        )
    return seconds


class Budget:
    """It runs from its creation."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.spent
