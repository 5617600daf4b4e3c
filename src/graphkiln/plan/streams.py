"""Puts a stage's kernels on streams. A stream runs in order; different streams may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphkiln.plan.model import Kernel, Task


@dataclass(frozen=True)
class Schedule:
    tasks: tuple[Task, ...]
    # finished[t, s] is the last task of stream s that is sure to be over when task t starts, or -1.
    finished: NDArray[np.int64]

    def precedes(self, earlier: int, later: int) -> bool:
        return bool(self.finished[later, self.tasks[earlier].stream] >= earlier)


def assign_streams(
    kernels: Sequence[Kernel], needs: Sequence[Sequence[int]], most_streams: int
) -> Schedule:
    """`needs` gives, for each kernel, the earlier ones whose results it reads."""
    most_streams = min(most_streams, len(kernels))
    finished = np.full((len(kernels), most_streams), -1, np.int64)
    tails: list[int] = []
    tasks: list[Task] = []

    def wait_for(position: int, earlier: int) -> None:
        np.maximum(finished[position], finished[earlier], out=finished[position])
        stream = tasks[earlier].stream
        finished[position, stream] = max(finished[position, stream], earlier)

    for position, kernel in enumerate(kernels):
        for earlier in needs[position]:
            wait_for(position, earlier)
        idle = [stream for stream, tail in enumerate(tails) if finished[position, stream] >= tail]
        if kernel.fills_pool:
            stream = 0
        elif idle:
            stream = idle[0]
        elif len(tails) < most_streams:
            stream = len(tails)
        else:
            stream = tails.index(min(tails))
        if stream == len(tails):
            tails.append(-1)
        before = {*needs[position], tails[stream]} - {-1}
        for earlier in before:
            wait_for(position, earlier)
        tails[stream] = position
        last = {tasks[earlier].stream: earlier for earlier in sorted(before)}.values()
        direct = [a for a in last if all(finished[b, tasks[a].stream] < a for b in last)]
        tasks.append(Task(kernel, stream, tuple(sorted(direct))))
    return Schedule(tuple(tasks), finished)
