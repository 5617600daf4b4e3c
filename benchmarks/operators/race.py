"""One case, compiled, checked and timed beside ONNX Runtime."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import graphkiln
import graphkiln.compiler  # once, rather than in each fork
from benchmarks.engines import ENGINES, Infer
from benchmarks.operators.cases import Case, Drawn
from benchmarks.race import Contestant, alternate
from graphkiln.checking.difference import compare, default_tolerance
from graphkiln.measurement.timing import interleave
from graphkiln.runtime.timing import trace
from graphkiln.workers import ForkedWorker, WorkerError

_OURS, _PEER = "graphkiln", "onnxruntime"
# Reading the process's clock is a system call, so quick calls are timed several at once.
_LEAST_SAMPLE_SECONDS = 5e-4
# An engine's first calls touch new pages, until its allocator has settled on some to reuse.
_LEAST_SAMPLES = 4
_TRACES = 3

_Feeds = dict[str, np.ndarray]
# By engine: the seconds of a call, and the outputs.
_Results = tuple[dict[str, float], dict[str, Sequence[np.ndarray]]]


@dataclass(frozen=True)
class Method:
    """With `cpu_time` there is one thread, and the least CPU time counts, not the median call."""

    threads: int
    cpu_time: bool
    rounds: int
    round_seconds: float
    timeout: float
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """`kernel` is graphkiln's slowest, and `share` its part of the time of all the kernels."""

    name: str
    description: str
    seconds: float
    peer_seconds: float
    kernel: str
    share: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass(frozen=True)
class Failure:
    name: str
    description: str
    reason: str


def race(case: Case, method: Method) -> Outcome | Failure:
    """The work is done in a fork, so a crash or a hang costs only this case."""
    drawn = case.draw()
    with (
        tempfile.TemporaryDirectory() as folder,
        ForkedWorker(
            partial(_race, case.name, drawn, method, Path(folder)), method.timeout
        ) as fork,
    ):
        try:
            return fork.result()
        except WorkerError as error:
            return Failure(case.name, drawn.description, str(error))


def _race(name: str, drawn: Drawn, method: Method, folder: Path) -> Outcome | Failure:
    files = {_OURS: folder / "case.kiln", _PEER: folder / "case.onnx"}
    onnx.save(drawn.model, files[_PEER])
    options = {"use_banks": False, "threads": method.threads, **method.options}
    with graphkiln.compile(files[_PEER], options=options) as model:
        model.save(files[_OURS])
        kernel, share = _slowest_kernel(model, drawn.feeds)
    measure = _in_cpu_time if method.cpu_time else _in_wall_time
    seconds, outputs = measure(files, drawn.feeds, method)
    reason = _difference(drawn, outputs[_OURS], outputs[_PEER])
    if reason and not _matches_the_standard(drawn, outputs[_OURS]):
        return Failure(name, drawn.description, reason)
    return Outcome(name, drawn.description, seconds[_OURS], seconds[_PEER], kernel, share)


def _difference(
    drawn: Drawn, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> str | None:
    tolerance = default_tolerance(x.dtype for x in (*drawn.feeds.values(), *expected))
    for position, pair in enumerate(zip(found, expected, strict=True)):
        difference = compare(f"output {position}", *pair, tolerance)
        if not difference.agrees:
            return f"{difference.name} differs: {difference.detail}"
    return None


def _matches_the_standard(drawn: Drawn, found: Sequence[np.ndarray]) -> bool:
    """ONNX Runtime may be the one that is off, as its Fourier transform of 16,000 samples is."""
    try:
        expected = ReferenceEvaluator(drawn.model).run(None, drawn.feeds)
    except Exception:
        return False
    return _difference(drawn, found, expected) is None


def _slowest_kernel(model: graphkiln.Model, feeds: _Feeds) -> tuple[str, float]:
    names = [kernel["name"] for kernel in model.summary()["kernels"]]

    def one_run() -> Counter[str]:
        seconds = Counter[str]()
        for event in trace(model, feeds):
            seconds[names[event.kernel]] += event.end - event.start
        return seconds

    quickest = min((one_run() for _ in range(_TRACES)), key=Counter.total)
    if not quickest.total():
        return "none", 0
    ((name, seconds),) = quickest.most_common(1)
    return name, seconds / quickest.total()


def _in_wall_time(files: Mapping[str, Path], feeds: _Feeds, method: Method) -> _Results:
    """As the suite is raced: each engine in its own process, which is stopped between turns."""
    folder = files[_OURS].parent
    np.savez(folder / "feeds.npz", **feeds)
    with ExitStack() as stack:
        contestants = {
            name: stack.enter_context(Contestant(name, file, folder / "feeds.npz", method.threads))
            for name, file in files.items()
        }
        rounds = alternate(contestants, method.rounds, method.round_seconds)
        outputs = {name: each.outputs(folder) for name, each in contestants.items()}
    return {name: statistics.median(each) for name, each in rounds.items()}, outputs


def _in_cpu_time(files: Mapping[str, Path], feeds: _Feeds, method: Method) -> _Results:
    """With one thread, no engine spins while the other runs, so they can share a process."""
    engines = {name: ENGINES[name](str(file), None, 1) for name, file in files.items()}
    timers = {
        name: partial(_least_cpu_seconds, infer, feeds, method.round_seconds)
        for name, infer in engines.items()
    }
    rounds = interleave(timers, method.rounds)
    outputs = {name: infer(feeds) for name, infer in engines.items()}
    return {name: min(each) for name, each in rounds.items()}, outputs


def _least_cpu_seconds(infer: Infer, feeds: _Feeds, seconds: float) -> float:
    def sample(calls: int) -> float:
        start = time.process_time()
        for _ in range(calls):
            infer(feeds)
        return (time.process_time() - start) / calls

    deadline, samples = time.process_time() + seconds, [sample(1)]
    while len(samples) < _LEAST_SAMPLES or time.process_time() < deadline:
        samples.append(sample(1 + int(_LEAST_SAMPLE_SECONDS / max(min(samples), 1e-6))))
    return min(samples)
