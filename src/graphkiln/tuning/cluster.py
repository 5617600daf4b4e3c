"""A bench that spreads its builds and races over the machines of a Ray cluster."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from graphkiln import targets
from graphkiln.errors import GraphkilnError, OptionError, TargetError
from graphkiln.ir import pickling
from graphkiln.tuning.bench import Answers, Bench, Build, Raced
from graphkiln.tuning.race import Times
from graphkiln.tuning.station import Machine, Station
from graphkiln.tuning.worker import WorkerError
from graphkiln.tuning.workloads import Workload

_TICK_SECONDS = 0.5
_JOINING_SECONDS = 120


@contextmanager
def stations(address: str, target: targets.Target, threads: int) -> Iterator[list[Any]]:
    """Connect, and give the nodes that can tune for a target. A Ray that is in use stays so."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            own = {"include_dashboard": False} if address == "local" else {}
            try:
                ray.init(address, logging_level="error", log_to_driver=False, **own)
            except (OSError, ValueError, RuntimeError) as error:
                raise OptionError(f"cannot reach Ray at {address!r}: {error}") from None
            stack.callback(ray.shutdown)
        yield _matching(target, threads)


def _on(node: Any, cpus: float) -> dict[str, Any]:
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return {"num_cpus": cpus, "scheduling_strategy": strategy}


def _matching(target: targets.Target, threads: int) -> list[Any]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    describe = ray.remote(lambda: Machine.here())
    replies = [describe.options(**_on(node, 0)).remote() for node in nodes]
    found, others = [], []
    for node, reply in zip(nodes, replies, strict=True):
        try:
            flaw = _flaw(ray.get(reply, timeout=_JOINING_SECONDS), target)
        except RayError as error:
            flaw = f"cannot run graphkiln ({str(error).strip().splitlines()[-1]})"
        if not flaw and (cpus := node["Resources"]["CPU"]) < threads:
            flaw = f"has {cpus:g} CPU(s), but `threads` is {threads}"
        if flaw:
            others.append(f"{node['NodeManagerHostname']} {flaw}")
        else:
            found.append(node)
    if not found:
        raise TargetError(
            f"no node of the Ray cluster can tune for {target.name}: "
            f"{'; '.join(others) or 'none has a CPU'}. Choose `target` and `threads` to suit them."
        )
    return found


def _flaw(machine: Machine, target: targets.Target) -> str | None:
    if machine.version != (version := Machine.here().version):
        return f"has graphkiln {machine.version}, not {version}"
    is_level = any(level.name == target.name for level in targets.LEVELS)
    if not (is_level or machine.processor.name == target.name):
        return f"is {machine.processor.name}"
    return targets.shortfall(machine.processor, target)


@dataclass(frozen=True)
class _Job:
    """`home` has the builds that the job needs. If it is lost, any other station makes them."""

    submit: Callable[[Any], Any]
    home: Any = None


@dataclass
class ClusterBench(Bench):
    """Its builds hold no code. A station takes all of its node's CPUs, and one job at a time."""

    _stations: list[Any] = field(default_factory=list)
    _joining: dict[Any, Any] = field(default_factory=dict)
    _homes: dict[int, Any] = field(default_factory=dict)
    _shared_workloads: Any = None

    @staticmethod
    @contextmanager
    def of(local: Bench, nodes: Sequence[Any]) -> Iterator["ClusterBench"]:
        bench = ClusterBench(**{x.name: getattr(local, x.name) for x in fields(Bench)})
        shipped, actor = ray.put(pickling.packed(local.unattended())), ray.remote(Station)
        started = [actor.options(**_on(x, x["Resources"]["CPU"])).remote(shipped) for x in nodes]
        bench._joining = {station.ready.remote(): station for station in started}
        try:
            yield bench
        finally:
            for station in started:
                ray.kill(station)

    @property
    def width(self) -> int:
        return max(len(self._stations), 1)

    def build(self, trials: Sequence[Answers]) -> list[Build | WorkerError]:
        start = time.monotonic()
        done = self._run([_Job(lambda x, y=each: x.build.remote(y)) for each in trials])  # type: ignore[misc]
        self._homes = {id(build): station for build, station in done}
        if trials:
            self.build_seconds = (time.monotonic() - start) / -(-len(trials) // self.width)
        return [build for build, _ in done]

    def calibrate(self, build: Build, workloads: Sequence[Workload]) -> Times:
        shared = ray.put(workloads)
        job = _Job(lambda x: x.calibrate.remote(build.answers, shared), self._homes.get(id(build)))
        times: Times | WorkerError = self._run([job])[0][0]
        if isinstance(times, WorkerError):
            raise times
        self.workloads, self._shared_workloads = workloads, shared
        self.run_seconds = float(np.median(times.runs.sum(axis=1)))
        return times

    def races(
        self, old: Build, builds: Sequence[Build], rounds: int, seconds: float, unobserved: bool
    ) -> list[Raced]:
        terms = self._shared_workloads, rounds, seconds, unobserved

        def job(new: Build) -> _Job:
            home = self._homes.get(id(new))
            return _Job(lambda x: x.race.remote(old.answers, new.answers, *terms), home)

        return [outcome for outcome, _ in self._run(list(map(job, builds)))]

    def _run(self, jobs: Sequence[_Job]) -> list[tuple[Any, Any]]:
        """Each job's outcome, and the station that gave it."""
        waiting, results = list(range(len(jobs))), dict[int, tuple[Any, Any]]()
        running: dict[Any, tuple[int, Any]] = {}
        deadline = time.monotonic() + _JOINING_SECONDS
        while len(results) < len(jobs):
            busy = [station for _, station in running.values()]
            for station in (x for x in self._stations if x not in busy):
                others = [x for x in self._stations if x is not station]
                if mine := [k for k in waiting if jobs[k].home not in others][:1]:
                    waiting.remove(mine[0])
                    running[jobs[mine[0]].submit(station)] = mine[0], station
            if not self._stations and (not self._joining or time.monotonic() > deadline):
                cause = "came free in two minutes" if self._joining else "is left"
                raise TargetError(f"no node of the Ray cluster that can tune this model {cause}.")
            for reply in ray.wait([*running, *self._joining], timeout=_TICK_SECONDS)[0]:
                position, station = running.pop(reply, None) or (None, self._joining.pop(reply))
                try:
                    outcome = ray.get(reply)
                except RayError as error:
                    self._lose(station, error)
                    waiting += [] if position is None else [position]
                    continue
                if isinstance(outcome, GraphkilnError):
                    raise outcome
                if position is None:
                    self._stations.append(station)
                else:
                    results[position] = outcome, station
            self.tick()
        return [results[position] for position in range(len(jobs))]

    def _lose(self, station: Any, error: Exception) -> None:
        self._stations = [x for x in self._stations if x is not station]
        reason = str(error).strip().splitlines()[-1]
        warnings.warn(f"a worker is lost, and others take over its work: {reason}", stacklevel=2)
