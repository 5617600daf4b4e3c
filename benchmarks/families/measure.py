"""One case: both of its forms compiled, and then raced on both engines in the same rounds."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import graphkiln
from benchmarks.race import Contestant, alternate, relative_error
from benchmarks.results import MAX_ERROR, CaseResult, Measurement, Setup
from benchmarks.sources import Feeds

T = TypeVar("T")

FORMS = ("fixed", "open")
OURS, PEER = ENGINES = ("graphkiln", "onnxruntime")
LEAST_OPEN_OVER_FIXED = 0.85
_CULPRITS = 3
_PROFILED_RUNS = 5


@dataclass(frozen=True)
class Culprit:
    """A kernel, and the share of a run that it spends beyond what its roofline allows."""

    kernel: str
    node: str
    lost_share: float


@dataclass(frozen=True)
class Outcome:
    """Each table is by form. A form that could not be raced has only a failure."""

    name: str
    races: dict[str, CaseResult] = field(default_factory=dict)
    culprits: dict[str, list[Culprit]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def seconds(self, form: str, engine: str = OURS) -> float:
        return self.races[form].engines[engine].seconds

    def speedup(self, form: str) -> float:
        return self.seconds(form, PEER) / self.seconds(form)

    @property
    def has_both(self) -> bool:
        return len(self.races) == len(FORMS)

    @property
    def open_over_fixed(self) -> float:
        return self.seconds("fixed") / self.seconds("open")

    def loses(self, form: str) -> bool:
        """To ONNX Runtime or, for an open build, to the fixed one."""
        compared = form == "open" and self.has_both
        return self.speedup(form) < 1 or (compared and self.open_over_fixed < LEAST_OPEN_OVER_FIXED)

    @contextmanager
    def surviving(self, *forms: str) -> Iterator[None]:
        """Whatever goes wrong within is a failure of these forms, and the benchmark goes on."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            for form in forms:
                self.failures.setdefault(form, f"{type(error).__name__}: {cause}")


def in_child(function: Callable[..., T], *arguments: Any) -> T:
    """In a new process, which may crash, and which no earlier call has warmed up."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _compile(source: Path, setup: Setup, path: Path) -> float:
    """The CPU seconds, with those of the C compiler."""
    if not setup.warm_cache:
        os.environ["GRAPHKILN_CACHE_DIR"] = str(path.with_suffix(".cache"))
    start = sum(os.times()[:4])
    options = {"use_banks": False, "threads": setup.threads, **setup.options}
    graphkiln.compile(source, options=options).save(path)
    return sum(os.times()[:4]) - start


def _culprits(path: Path, feeds: Path, threads: int) -> list[Culprit]:
    model = graphkiln.load(path, threads=threads)
    kernels = graphkiln.profile(model, dict(np.load(feeds)), runs=_PROFILED_RUNS).kernels
    found = (
        Culprit(x.name, x.nodes[-1] if x.nodes else "", x.share * max(1 - (x.roofline or 0), 0))
        for x in kernels
    )
    return sorted(found, key=lambda culprit: -culprit.lost_share)[:_CULPRITS]


def measure(
    outcome: Outcome, files: Mapping[str, Path], feeds: Feeds, setup: Setup, *, cpu_time: bool
) -> None:
    """Fill in `outcome` for the forms in `files`."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, compile_seconds = Path(folder), {}
        np.savez(scratch / "feeds.npz", **feeds)
        for form, source in files.items():
            with outcome.surviving(form):
                compile_seconds[form] = in_child(_compile, source, setup, scratch / f"{form}.kiln")
        built = {form: files[form] for form in compile_seconds}
        with outcome.surviving(*built):
            for form, engines in _race(outcome, built, scratch, setup, cpu_time).items():
                outcome.races[form] = CaseResult(outcome.name, True, engines, compile_seconds[form])
        for form, race in outcome.races.items():
            if (error := race.engines[OURS].error) > MAX_ERROR:
                outcome.failures[form] = f"a wrong answer, with a relative error of {error:.1e}"
            if outcome.loses(form):
                with outcome.surviving(form):
                    paths = scratch / f"{form}.kiln", scratch / "feeds.npz"
                    outcome.culprits[form] = in_child(_culprits, *paths, setup.threads)


def _race(
    outcome: Outcome, files: Mapping[str, Path], scratch: Path, setup: Setup, cpu_time: bool
) -> dict[str, dict[str, Measurement]]:
    with ExitStack() as stack:
        pairs: dict[str, list[Contestant]] = {}
        for form, source in files.items():
            with outcome.surviving(form):
                pairs[form] = [
                    stack.enter_context(Contestant(x, model, scratch / "feeds.npz", setup.threads))
                    for x, model in ((OURS, scratch / f"{form}.kiln"), (PEER, source))
                ]
        if not pairs:
            return {}
        contestants = {f"{form} {x.engine}": x for form, pair in pairs.items() for x in pair}
        request = "cpu_time" if cpu_time else "time"
        rounds = alternate(contestants, setup.rounds, setup.round_seconds, request)
        found = {}
        for form, pair in pairs.items():
            outputs = {x.engine: x.outputs(scratch) for x in pair}
            found[form] = {
                x.engine: Measurement(
                    tuple(rounds[f"{form} {x.engine}"]),
                    relative_error(outputs[x.engine], outputs[PEER]),
                    x.ask("peak"),
                    x.first_result_seconds,
                )
                for x in pair
            }
        return found
