"""Where the time of one run goes, kernel by kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphkiln.runtime.feeds import in_order
from graphkiln.runtime.model import Model, engine_of


@dataclass(frozen=True)
class Event:
    """Some tiles that one thread ran without a pause.

    `kernel` is a position in the summary's kernels. `stage` counts the stages run before, which
    tells a loop's iterations apart. Thread 0 is the caller. Times are seconds from the first event.
    On a GPU an event is a whole launch, and `thread` and `tiles` are 0.
    """

    kernel: int
    stage: int
    thread: int
    tiles: int
    start: float
    end: float


def trace(model: Model, feeds: Mapping[str, Any]) -> list[Event]:
    """Runs the model and gives its events, earliest first."""
    rows = engine_of(model).recorder()(in_order(feeds, model.inputs), None)
    recorded = sorted(rows.tolist(), key=lambda row: row[4])
    origin = recorded[0][4] if recorded else 0
    return [
        Event(kernel, stage, thread, tiles, (start - origin) / 1e9, (end - origin) / 1e9)
        for kernel, stage, thread, tiles, start, end in recorded
    ]
