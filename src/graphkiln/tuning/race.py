"""Times models against each other, in turns, and says what the times show."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphkiln.runtime import Model
from graphkiln.runtime.timing import Event, trace
from graphkiln.tuning.workloads import Workload

Seconds = NDArray[np.float64]

# A shorter run would find the caches as the other model left them, and not as a model in use does.
_WARMED_BELOW_SECONDS = 0.03
_MOST_ROUNDS = 400
# The standard error of a median is this many median absolute deviations, over the root of n.
_SPREAD_TO_ERROR = 1.86


@dataclass(frozen=True)
class Times:
    """One model's. `kernels` is by round, workload and kernel, and `runs` by round and workload."""

    kernels: Seconds
    runs: Seconds

    def of(self, kernels: Sequence[int]) -> Seconds:
        """By round."""
        return np.asarray(self.kernels[:, :, list(kernels)].sum(axis=(1, 2)))

    @property
    def typical(self) -> Seconds:
        """By kernel."""
        return np.asarray(np.median(self.kernels, axis=0).sum(axis=0))

    @property
    def totals(self) -> Seconds:
        """Of each round's plain calls and then of its observed ones, where a race has both."""
        return np.concatenate([self.runs.sum(axis=1), self.kernels.sum(axis=(1, 2))])

    def is_ever_slower(self, other: "Times") -> bool:
        """Whether any one workload is, beyond the noise."""
        ratios = (Ratio.of(x, y) for x, y in zip(self.runs.T, other.runs.T, strict=True))
        return any(ratio.log > 2 * ratio.error for ratio in ratios)


@dataclass(frozen=True)
class Ratio:
    """The logarithm of a new time over an old one, and its standard error."""

    log: float
    error: float

    @staticmethod
    def of(new: Seconds, old: Seconds) -> "Ratio":
        """Round by round, so that the machine's drift cancels; by medians, so that its fits do."""
        logs = np.log(np.maximum(new, 1e-9) / np.maximum(old, 1e-9))
        middle = float(np.median(logs))
        spread = float(np.median(np.abs(logs - middle)))
        return Ratio(middle, _SPREAD_TO_ERROR * spread / math.sqrt(len(logs)))

    def is_faster(self, errors: float, margin: float = 0) -> bool:
        return self.log < -max(errors * self.error, margin)


def race(
    models: Sequence[Model],
    workloads: Sequence[Workload],
    rounds: int,
    seconds: float,
    *,
    unobserved: bool = False,
) -> list[Times]:
    """Run at least `rounds` rounds, and more until `seconds` have passed.

    A run's time is the sum of its kernels' or, if `unobserved`, that of a plain call besides.
    """
    end = time.monotonic() + seconds
    counts = [len(model.summary()["kernels"]) for model in models]
    kernels: list[list[Seconds]] = [[] for _ in models]
    runs: list[list[float]] = [[] for _ in models]
    is_short = [_call(models[0], x) < _WARMED_BELOW_SECONDS for x in workloads]
    done = 0
    while done < rounds or (done < _MOST_ROUNDS and time.monotonic() < end):
        for workload, warms in zip(workloads, is_short, strict=True):
            for k in range(len(models))[:: -1 if done % 2 else 1]:
                if warms:
                    _call(models[k], workload)
                plain = _call(models[k], workload) if unobserved else None
                kernels[k].append(shares(trace(models[k], workload.feeds), counts[k]))
                runs[k].append(plain or float(kernels[k][-1].sum()))
        done += 1
    shape = (done, len(workloads))
    return [
        Times(np.reshape(by_kernel, (*shape, count)), np.reshape(whole, shape))
        for by_kernel, whole, count in zip(kernels, runs, counts, strict=True)
    ]


def _call(model: Model, workload: Workload) -> float:
    start = time.perf_counter()
    model.run(workload.feeds)
    return time.perf_counter() - start


def shares(events: Sequence[Event], kernels: int) -> Seconds:
    """Deal out all of a run's time, so that the sum over any part is what that part costs.

    Kernels that overlap share their time equally, and the wait for a kernel to start is its own.
    """
    spans: dict[tuple[int, int], list[float]] = {}
    reached = 0.0
    for event in events:
        span = spans.setdefault((event.kernel, event.stage), [min(event.start, reached), 0.0])
        span[1], reached = max(span[1], event.end), max(reached, event.end)
    if not spans:
        return np.zeros(kernels)
    starts, ends = np.array(list(spans.values())).T
    moments = np.concatenate([starts, ends])
    order = np.argsort(moments, kind="stable")
    active = np.cumsum(np.where(order < len(spans), 1, -1))[:-1]
    dealt = np.empty(len(moments))
    dealt[order] = np.append(0, np.cumsum(np.diff(moments[order]) / np.maximum(active, 1)))
    owners = [kernel for kernel, _ in spans]
    return np.bincount(owners, dealt[len(spans) :] - dealt[: len(spans)], kernels).astype(float)
