"""Tells whether other programs kept this one's threads from their cores during a measurement."""

import contextlib
import time
from pathlib import Path

from graphkiln.runtime.cpu.engine import CpuEngine
from graphkiln.runtime.model import Engine

_TASKS = Path("/proc/self/task")
_NOTICEABLE = 0.1


def _seconds_waited() -> float:
    """Linux counts, for each thread, the time for which it could run but had no core."""
    nanoseconds = 0
    for path in _TASKS.glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


class CpuContention:
    """Measures run-queue delay from its creation on."""

    def __init__(self, engine: Engine) -> None:
        self._threads = engine.workers if isinstance(engine, CpuEngine) else 1
        self._start, self._before = time.monotonic(), _seconds_waited()

    def notes(self) -> tuple[str, ...]:
        seconds = self._threads * (time.monotonic() - self._start)
        if (share := (_seconds_waited() - self._before) / seconds) < _NOTICEABLE:
            return ()
        return (
            f"The threads waited for a core {min(share, 1):.0%} of the time, which distorts these "
            "times. Measure on an idle machine, with no more threads than cores.",
        )
