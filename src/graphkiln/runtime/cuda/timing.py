"""Where the time of one run on a GPU goes, by events between its kernels."""

from collections.abc import Mapping
from typing import Any

from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.model import Model
from graphkiln.runtime.timing import Event


def trace(model: Model, feeds: Mapping[str, Any]) -> list[Event]:
    """Runs the model with no two kernels at once, and gives an event for each launch.

    Times are the device's, and leave out copies and the waits between stages.
    """
    engine, stages = model._ready(), list[list[tuple[int, float]]]()
    assert isinstance(engine, GpuEngine)
    engine.run(model._in_order(feeds), timings=stages)
    events, clock = [], 0.0
    for stage, launches in enumerate(stages):
        for kernel, seconds in launches:
            events.append(Event(kernel, stage, 0, 1, clock, clock + seconds))
            clock += seconds
    return events
