"""Which of a stage's buffers may be live at the same time, on whatever streams they are used."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.streams import Schedule


@dataclass
class Lifetime:
    """A slot's live range, as tasks in order. Its `owners` have one size, and take it in turn."""

    owners: list[Tensor]
    byte_count: Size
    typical_bytes: int
    writers: list[int]
    users: list[int]


class Interference:
    """Of two buffers that interfere, one is written while the other may be live.

    Along a stream, the writes during a buffer's life are consecutive. So the pairs can be counted
    from the ends of those runs, and listed in time that is linear in their number.
    """

    def __init__(self, schedule: Schedule, lifetimes: Sequence[Lifetime]) -> None:
        self._count, stream_of = len(lifetimes), [task.stream for task in schedule.tasks]
        last_use = np.full((max(stream_of) + 1, self._count), -1, np.int64)
        for k, lifetime in enumerate(lifetimes):
            for user in sorted(lifetime.users):
                last_use[stream_of[user], k] = user
        born = [min(x.writers) for x in lifetimes]
        writes = sorted((stream_of[t], t, k) for k, x in enumerate(lifetimes) for t in x.writers)
        streams, tasks, self._written = np.array(writes, np.int64).reshape(-1, 3).T
        # For each stream and buffer, the range of `writes` that fall within the buffer's life.
        self._starts, self._stops = np.empty_like(last_use), np.empty_like(last_use)
        for stream in range(len(last_use)):
            first, last = np.searchsorted(streams, (stream, stream + 1))
            own = tasks[first:last]
            over = map(np.searchsorted, schedule.finished[own].T, last_use)
            self._starts[stream] = first + np.searchsorted(own, born)
            self._stops[stream] = first + np.max(list(over), axis=0)
        np.maximum(self._stops, self._starts, out=self._stops)

    def later_writes(self) -> NDArray[np.int64]:
        """For each buffer, how many writes may happen in its life. Their sum bounds the pairs."""
        return np.asarray((self._stops - self._starts).sum(axis=0))

    def neighbours(self) -> list[NDArray[np.int64]]:
        """For each buffer, the others that it interferes with."""
        count, lengths = self._count, (self._stops - self._starts).ravel()
        shifts = self._starts.ravel() - (lengths.cumsum() - lengths)
        a = np.repeat(np.arange(len(lengths)) % max(count, 1), lengths)
        b = self._written[np.repeat(shifts, lengths) + np.arange(len(a))]
        pairs = np.unique(np.append((a * count + b)[a != b], (b * count + a)[a != b]))
        ends = np.searchsorted(pairs, np.arange(1, count + 1) * count)
        return np.split(pairs % max(count, 1), ends)[:count]
