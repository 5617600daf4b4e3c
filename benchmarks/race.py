"""One case, raced: each engine in its own process, in alternating rounds."""

import compileall
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import graphkiln
from benchmarks.engines import BASELINE, PEERS
from benchmarks.results import CaseResult, Measurement, Setup
from benchmarks.suite import Workload, prepare

_ROOT = Path(__file__).parent.parent
# Besides the start of the process that is then raced.
_STARTS = 2


class EngineError(Exception):
    """An engine's process ended before it answered."""


class Contestant:
    """A worker process that is stopped between requests, since idle engines spin on a core."""

    def __init__(self, engine: str, model: Path, feeds: Path, threads: int) -> None:
        self.engine = engine
        self._command = [sys.executable, "-m", "benchmarks.worker", engine, model, feeds]
        self._command.append(str(threads))

    def __enter__(self) -> Self:
        start = time.perf_counter()
        self._process = subprocess.Popen(
            self._command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._reply()
        self.first_result_seconds = time.perf_counter() - start
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def ask(self, *request: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def outputs(self, scratch: Path) -> list[np.ndarray]:
        path = scratch / f"{self.engine}.npz"
        self.ask("save", str(path))
        with np.load(path) as archive:
            return list(archive.values())

    def _reply(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise EngineError(f"{self.engine} ended with status {self._process.wait()}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)


def relative_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst relative L2 error over the outputs; infinite for a wrong shape or a NaN."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return float("inf")
    errors = [
        np.linalg.norm(x.astype(np.float64) - y) / np.linalg.norm(y.astype(np.float64))
        for x, y in zip(found, expected, strict=True)
    ]
    return float(np.max(errors)) if np.isfinite(errors).all() else float("inf")


def _compile(workload: Workload, setup: Setup, path: Path) -> float:
    """Build the .kiln file as a user would, and time that."""
    start = time.perf_counter()
    options = {"use_banks": False, "threads": setup.threads, **setup.options}
    with graphkiln.compile(workload.path, shapes=workload.shapes, options=options) as model:
        model.save(path)
    return time.perf_counter() - start


def _alternate(contestants: Sequence[Contestant], setup: Setup) -> dict[str, list[float]]:
    rounds: dict[str, list[float]] = {each.engine: [] for each in contestants}
    for index in range(setup.rounds):
        first = index % len(contestants)
        for each in (*contestants[first:], *contestants[:first]):
            rounds[each.engine].append(each.ask("time", setup.round_seconds))
    return rounds


def race(workload: Workload, setup: Setup) -> CaseResult:
    """Time every engine on one case, and check its outputs against ONNX Runtime's."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        feeds = scratch / "feeds.npz"
        np.savez(feeds, **workload.feeds)
        compile_seconds = None
        if "graphkiln" in setup.engines:
            compile_seconds = _compile(workload, setup, scratch / "graphkiln.kiln")
        if BASELINE in setup.engines:
            fixed = prepare(workload.case.name, setup.batch) if setup.open_axes else workload
            _compile(fixed, replace(setup, options={}), scratch / f"{BASELINE}.kiln")
        # The new .kiln file is in the page cache, so the peers start from there too.
        for file in workload.path.parent.glob(f"{workload.path.name}*"):
            file.read_bytes()

        def contestant(engine: str) -> Contestant:
            model = workload.path if engine in PEERS else scratch / f"{engine}.kiln"
            return Contestant(engine, model, feeds, setup.threads)

        def start(engine: str) -> Contestant:
            return stack.enter_context(contestant(engine))

        # pip does this for the peers when it installs them, but not for a checkout.
        compileall.compile_dir(Path(graphkiln.__file__).parent, quiet=2)
        starts: dict[str, list[float]] = {engine: [] for engine in setup.engines}
        for engine in setup.engines * _STARTS:
            with contestant(engine) as each:
                starts[engine].append(each.first_result_seconds)
        contestants = {engine: start(engine) for engine in setup.engines}
        rounds = _alternate(list(contestants.values()), setup)
        peaks = {engine: each.ask("peak") for engine, each in contestants.items()}
        expected = (contestants.get("onnxruntime") or start("onnxruntime")).outputs(scratch)
        measurements = {
            engine: Measurement(
                round_seconds=tuple(rounds[engine]),
                error=relative_error(each.outputs(scratch), expected),
                peak_resident_bytes=peaks[engine],
                first_result_seconds=statistics.median(
                    [*starts[engine], each.first_result_seconds]
                ),
            )
            for engine, each in contestants.items()
        }
    return CaseResult(workload.case.name, workload.case.in_suite, measurements, compile_seconds)
