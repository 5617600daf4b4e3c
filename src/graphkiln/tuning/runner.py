"""Runs built models: checks their answers, and times them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.checking.difference import compare
from graphkiln.measurement.workloads import Workload
from graphkiln.options import Options
from graphkiln.runtime import Model
from graphkiln.runtime.feeds import Array
from graphkiln.runtime.format.container import KilnFile
from graphkiln.tuning.race import Times, race
from graphkiln.workers import WorkerError


def load(descriptor: int, options: Options) -> Model:
    file = KilnFile(descriptor, "the tuned model")
    return Model(file, threads=options.threads, max_memory_bytes=options.max_memory_bytes)


@dataclass(frozen=True)
class Runner:
    """It can be pickled for another process, and takes a model as the descriptor of its file."""

    options: Options
    workloads: Sequence[Workload]
    expected: Sequence[Mapping[str, Array]] = ()
    tolerance: float = 0

    def calibrate(self, descriptor: int) -> tuple[list[dict[str, Array]], Times]:
        model = load(descriptor, self.options)
        outputs = [model.run(workload.feeds, seed=0) for workload in self.workloads]
        return outputs, race([model], self.workloads, 3, 0.3, end_to_end=True)[0]

    def race(
        self, old: int, new: int, *, rounds: int, seconds: float, end_to_end: bool
    ) -> list[Times]:
        models = [load(old, self.options), load(new, self.options)]
        self._check(models[1])
        times = race(models, self.workloads, rounds, seconds, end_to_end=end_to_end)
        # A fault may show only in memory that earlier runs have used.
        self._check(models[1])
        return times

    def _check(self, model: Model) -> None:
        for workload, expected in zip(self.workloads, self.expected, strict=True):
            for name, found in model.run(workload.feeds, seed=0).items():
                # Most choices change no bit, and comparing closely takes as long as a run.
                if np.array_equal(found, expected[name]):
                    continue
                if not compare(name, found, expected[name], self.tolerance).agrees:
                    raise WorkerError("gave a wrong answer")
