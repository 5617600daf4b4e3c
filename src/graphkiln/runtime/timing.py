"""Where the time of one run goes, by the runtime's profiling hook."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.runtime import binding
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


def trace(model: Model, feeds: Mapping[str, Any]) -> list[Event]:
    """Runs the model and gives its events, earliest first. A very long run is run twice."""
    engine, values = model._runnable(), model._in_order(feeds)
    capacity = 1 << 14
    while True:
        rows, recorder = np.empty((capacity, 6), np.int64), binding.Trace()
        rows.fill(0)  # so that the run takes no page faults on them
        engine.runtime.gk_trace_start(recorder, rows.ctypes.data, capacity)
        engine.run(values, observer=ctypes.addressof(recorder))
        if recorder.count <= capacity:
            break
        capacity = 2 * recorder.count
    recorded = sorted(rows[: recorder.count].tolist(), key=lambda row: row[4])
    origin = recorded[0][4] if recorded else 0
    return [
        Event(kernel, stage, thread, tiles, (start - origin) / 1e9, (end - origin) / 1e9)
        for kernel, stage, thread, tiles, start, end in recorded
    ]


def kernel_seconds(model: Model, feeds: Mapping[str, Any]) -> list[float]:
    """Runs the model and gives each kernel's wall time, in the order of the summary's kernels.

    That is from its first tile's start to its last tile's end, summed over its launches.
    """
    launches: dict[tuple[int, int], tuple[float, float]] = {}
    for event in trace(model, feeds):
        start, end = launches.get((event.kernel, event.stage), (event.start, event.end))
        launches[event.kernel, event.stage] = start, max(end, event.end)
    seconds = [0.0] * len(model._runnable().variant.kernels)
    for (kernel, _), (start, end) in launches.items():
        seconds[kernel] += end - start
    return seconds
