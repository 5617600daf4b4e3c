"""Where the time of one run goes, by the runtime's profiling hook."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.runtime import binding
from graphkiln.runtime.engine import Engine
from graphkiln.runtime.model import Model


@dataclass(frozen=True)
class Event:
    """Some tiles that one thread ran without a pause.

    `kernel` is a position in the summary's kernels. `stage` counts the stages run before, which
    tells a loop's iterations apart. Thread 0 is the caller. Times are seconds from the first event.
    """

    kernel: int
    stage: int
    thread: int
    tiles: int
    start: float
    end: float


class Recorder:
    """Runs a model under the hook. A run with more events than any before may be run twice."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._trace = engine, binding.Trace()
        self._make_room(1 << 14)

    def run(self, values: Sequence[Any], seed: int | None = None) -> NDArray[np.int64]:
        """A row for each event, with the fields of `Event`. Times are nanoseconds of the clock."""
        while True:
            rows, trace = self._rows, self._trace
            self._engine.runtime.gk_trace_start(trace, rows.ctypes.data, len(rows))
            self._engine.run(values, seed=seed, observer=ctypes.addressof(trace))
            if trace.count <= len(rows):
                return rows[: trace.count].copy()
            self._make_room(2 * trace.count)

    def _make_room(self, events: int) -> None:
        self._rows = np.empty((events, 6), np.int64)
        self._rows.fill(0)  # so that the run takes no page faults on them


def trace(model: Model, feeds: Mapping[str, Any]) -> list[Event]:
    """Runs the model and gives its events, earliest first."""
    rows = Recorder(model._runnable()).run(model._in_order(feeds))
    recorded = sorted(rows.tolist(), key=lambda row: row[4])
    origin = recorded[0][4] if recorded else 0
    return [
        Event(kernel, stage, thread, tiles, (start - origin) / 1e9, (end - origin) / 1e9)
        for kernel, stage, thread, tiles, start, end in recorded
    ]
