"""One model on one set of inputs, and the launches that its runs consist of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import targets
from graphkiln.errors import InputError
from graphkiln.measurement.timing import interleave, time_call
from graphkiln.profiling.contention import CpuContention
from graphkiln.profiling.rooflines.work import Counts, counts_of
from graphkiln.runtime.cpu.engine import CpuEngine
from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.feeds import Array, bind_sizes
from graphkiln.runtime.format.formulas import evaluate
from graphkiln.runtime.model import Engine

Integers = NDArray[np.int64]
Figures = NDArray[np.float64]

_SECONDS = 2
_LEAST_RUNS = 5
_MOST_RUNS = 100


def launches_in(rows: Integers) -> tuple[Integers, NDArray[np.intp]]:
    """Rows begin with a kernel and a stage. Gives the launches' keys, and each row's launch.

    Keys are in the order in which one thread would run the launches.
    """
    return np.unique(rows[:, 1] << 32 | rows[:, 0], return_inverse=True)


@dataclass(frozen=True)
class Trace:
    """One observed run. `events` are the recorder's rows, and `owners` their launches.

    The rest is by launch, in seconds from the run's first tile. `busy` sums the threads' time.
    """

    events: Integers
    owners: NDArray[np.intp]
    keys: Integers
    starts: Figures
    seconds: Figures
    busy: Figures

    @staticmethod
    def of(events: Integers) -> "Trace":
        keys, owners = launches_in(events)
        events[:, 4:] -= events[:, 4].min(initial=2**62)
        begun, ended = events[:, 4:].T / 1e9
        starts, ends, busy = np.full(len(keys), np.inf), np.zeros(len(keys)), np.zeros(len(keys))
        np.minimum.at(starts, owners, begun)
        np.maximum.at(ends, owners, ended)
        np.add.at(busy, owners, ended - begun)
        return Trace(events, owners, keys, starts, ends - starts, busy)


@dataclass(frozen=True)
class Timings:
    """`traces` are the observed runs, fastest first. `plain` is the median of the other runs."""

    traces: tuple[Trace, ...]
    plain: float
    notes: tuple[str, ...]

    @property
    def typical(self) -> tuple[Trace, ...]:
        """The middle half, which leaves out the runs that something else disturbed."""
        quarter = (len(self.traces) + 1) // 4
        return self.traces[quarter : len(self.traces) - quarter]

    @cached_property
    def seconds(self) -> Figures:
        return np.asarray(np.mean([trace.seconds for trace in self.typical], axis=0))

    @cached_property
    def busy(self) -> Figures:
        return np.asarray(np.mean([trace.busy for trace in self.typical], axis=0))


class Run:
    """Runs the model once at the start. With one seed, every later run has the same launches."""

    def __init__(
        self, engine: Engine, feeds: Mapping[str, Array], seed: int, repeats: int | None = None
    ) -> None:
        self.file, self.engine, self.variant = engine.file, engine, engine.variant
        self.seed, self.repeats = seed, repeats
        self.values = [feeds[spec.name] for spec in self.file.manifest.inputs]
        bound = bind_sizes(self.file.manifest, [x.shape for x in self.values])
        self.sizes = dict(zip(self.file.manifest.symbols, bound, strict=True))
        self.is_on_gpu, self.workers = isinstance(engine, GpuEngine), engine.workers
        self._record: Callable[[Sequence[Array], int], Integers]
        if isinstance(engine, GpuEngine):
            empty = {k for k in range(len(self.variant.kernels)) if self.tiles(k) == 0}
            self._record = engine.recorder(skipped=empty)
        else:
            self._record = engine.recorder()
        self.first = Trace.of(self._record(self.values, seed))
        # By launch, its position among the variant's kernels.
        self.kernels: Integers = self.first.keys & 0xFFFFFFFF

    @property
    def cpu_engine(self) -> CpuEngine:
        """For the sources of counters that only a CPU has."""
        assert isinstance(self.engine, CpuEngine)
        return self.engine

    def tiles(self, kernel: int) -> int | None:
        """By the manifest. On a GPU they are blocks of threads."""
        return evaluate(self.variant.kernels[kernel].work.tiles, self.sizes)

    @cached_property
    def target(self) -> targets.Target:
        """What the code was planned for. This machine's name stands for its own caches."""
        native, name = targets.resolve("native"), self.variant.target
        is_own = name == native.name and all(level.name != name for level in targets.LEVELS)
        return native if is_own else targets.resolve(name)

    @cached_property
    def counts(self) -> dict[int, Counts | None]:
        """Of each kernel that is launched."""
        kernels = self.variant.kernels
        return {k: counts_of(kernels[k].work, self.sizes) for k in np.unique(self.kernels).tolist()}

    @cached_property
    def timings(self) -> Timings:
        """Plain and observed runs take turns, with no pause in which the threads could sleep."""
        contention = CpuContention(self.engine)
        self.engine.run(self.values, seed=self.seed)
        timers: dict[str, Callable[[], Any]] = {
            "plain": partial(time_call, self.engine.run, self.values, seed=self.seed),
            "observed": partial(self._record, self.values, self.seed),
        }
        runs = interleave(
            timers,
            self.repeats or _LEAST_RUNS,
            seconds=_SECONDS,
            is_enough=lambda done: done >= (self.repeats or _MOST_RUNS),
        )
        notes = contention.notes()
        traces = sorted(map(Trace.of, runs["observed"]), key=lambda trace: trace.seconds.sum())
        for trace in traces:
            self.require_same(trace.keys)
        return Timings(tuple(traces), float(np.median(runs["plain"])), notes)

    def require_same(self, keys: Integers) -> None:
        if not np.array_equal(keys, self.first.keys):
            raise InputError(
                "the model launched other kernels from one run to the next, so its figures cannot "
                "be put together. Give it inputs on which its branches and loops are not in doubt."
            )

    def by_launch(self, rows: Integers, values: Figures) -> Figures:
        """Sums a value of each row, where rows begin with a kernel and a stage."""
        keys, owners = launches_in(rows)
        self.require_same(keys)
        return np.bincount(owners, values, len(keys)).astype(np.float64)
