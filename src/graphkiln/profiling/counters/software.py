"""The counters that need no help: those from the graph, and those from the runtime's clock."""

from collections.abc import Sequence

import numpy as np

from graphkiln.profiling.counters.source import CounterSource
from graphkiln.profiling.runs import Figures, Run


def _from_graph(run: Run, names: Sequence[str]) -> dict[str, Figures]:
    def column(dtype: str) -> Figures:
        known = {k: x.operations.get(dtype, 0) for k, x in run.counts.items() if x is not None}
        return np.array([known.get(k, np.nan) for k in run.kernels.tolist()], np.float64)

    return {name: column(name.removesuffix("_operations")) for name in names}


def _from_clock(run: Run, names: Sequence[str]) -> dict[str, Figures]:
    seconds, busy = run.timings.seconds, run.timings.busy
    return {
        "seconds": seconds,
        "busy_seconds": busy,
        "thread_seconds": run.workers * seconds,
    }


GRAPH = CounterSource(
    "the graph",
    "computed",
    {f"{x}_operations": f"operations on {x}" for x in ("float32", "float64")},
    _from_graph,
)
CLOCK = CounterSource(
    "the clock",
    "measured",
    {
        "seconds": "from a launch's first tile to the end of its last",
        "busy_seconds": "the time that threads spend in its tiles",
        "thread_seconds": "seconds, times the model's threads",
    },
    _from_clock,
)
