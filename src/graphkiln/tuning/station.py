"""One machine's part in tuning on a cluster: a bench of its own, asked by answers.

A build is large, and quick to make again. So it never travels, and any station can take up
another's work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TypeAlias, TypeVar

from graphkiln import targets
from graphkiln.errors import GraphkilnError
from graphkiln.ir import pickling
from graphkiln.tuning.bench import Answers, Bench, Build
from graphkiln.tuning.race import Times
from graphkiln.tuning.worker import WorkerError
from graphkiln.tuning.workloads import Workload

T = TypeVar("T")
Outcome: TypeAlias = T | WorkerError | GraphkilnError

# The first build, the incumbent, and a round's candidates.
_MOST_KEPT = 7


@dataclass(frozen=True)
class Machine:
    version: str
    processor: targets.Target

    @staticmethod
    def here() -> "Machine":
        return Machine(metadata.version("graphkiln"), targets.resolve("native"))


class Station:
    def __init__(self, bench: bytes) -> None:
        self._bench: Bench = pickling.unpacked(bench)
        self._builds: dict[frozenset[object], Build] = {}

    def ready(self) -> None:
        """Answers once the station has a machine."""

    def build(self, answers: Answers) -> Outcome[Build]:
        return _outcome(lambda: replace(self._built(answers), storage=None))

    def calibrate(self, answers: Answers, workloads: Sequence[Workload]) -> Outcome[Times]:
        return _outcome(lambda: self._bench.calibrate(self._built(answers), workloads))

    def race(
        self,
        old: Answers,
        new: Answers,
        workloads: Sequence[Workload],
        rounds: int,
        seconds: float,
        unobserved: bool,
    ) -> Outcome[tuple[Times, Times]]:
        def work() -> tuple[Times, Times]:
            if not self._bench.workloads:
                self._bench.calibrate(self._built({}), workloads)
            builds = self._built(old), self._built(new)
            return self._bench.race(*builds, rounds, seconds, unobserved=unobserved)

        return _outcome(work)

    def _built(self, answers: Answers) -> Build:
        key = frozenset[object](answers.items())
        build = self._builds.pop(key, None) or self._bench.build([answers])[0]
        if isinstance(build, WorkerError):
            raise build
        self._builds = dict([*self._builds.items(), (key, build)][-_MOST_KEPT:])
        return build


def _outcome(work: Callable[[], T]) -> Outcome[T]:
    """Ray would wrap an error in one of its own, which stands for a lost worker here."""
    try:
        return work()
    except (WorkerError, GraphkilnError) as error:
        return error
