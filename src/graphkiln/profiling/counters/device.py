"""Which metrics a device's sources can give, and their values."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.errors import InputError, TargetError
from graphkiln.profiling.counters.ncu import ncu_source
from graphkiln.profiling.counters.perf import perf_source
from graphkiln.profiling.counters.simulator import AVX2_FLAG, beyond_valgrind, simulator_source
from graphkiln.profiling.counters.software import CLOCK, GRAPH
from graphkiln.profiling.counters.source import Basis, CounterSource
from graphkiln.profiling.counters.table import COUNTER, METRICS, counters_in
from graphkiln.profiling.runs import Figures, Run


@dataclass(frozen=True)
class MetricInfo:
    """A metric as one device has it. With an `obstacle` it gives no figures.

    `counters` says what each name in the `formula` is made of.
    """

    name: str
    description: str
    unit: str
    formula: str | None
    counters: Mapping[str, str]
    source: str | None = None
    basis: Basis | None = None
    obstacle: str | None = None
    nearest: str | None = None


def metric_names(asked: str | Iterable[str]) -> list[str]:
    """From a list, or from text with commas. `all` is every one."""
    if not isinstance(asked, Iterable):
        raise InputError(f"`metrics` takes names, such as ['ipc'], but it is {asked!r}.")
    names: list[str] = []
    for entry in [asked] if isinstance(asked, str) else asked:
        for name in filter(None, map(str.strip, str(entry).split(","))):
            if name != "all" and name not in METRICS:
                [nearest] = difflib.get_close_matches(name.lower(), METRICS, n=1, cutoff=0)
                raise InputError(
                    f"unknown metric {name!r}. Did you mean {nearest!r}? "
                    "`graphkiln profile --query-metrics` lists them all."
                )
            names += METRICS if name == "all" else [name]
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    sources: tuple[CounterSource, ...]

    @staticmethod
    def cpu(features: frozenset[str], simulate: bool) -> "Device":
        """For code that uses these features."""
        if simulate:
            return Device("cpu", (GRAPH, simulator_source()))
        build = f", for a build with {AVX2_FLAG}" if beyond_valgrind(features) else ""
        way_out = f"--simulate gives counts and hit rates without them{build}."
        return Device("cpu", (GRAPH, CLOCK, perf_source(way_out)))

    @staticmethod
    def gpu(simulate: bool) -> "Device":
        if simulate:
            raise TargetError(
                "--simulate runs code for a CPU, but this is for a GPU. Leave it out, and Nsight "
                "Compute counts the metrics."
            )
        return Device("cuda", (ncu_source(),))

    def offer(self, name: str) -> MetricInfo:
        metric = METRICS[name]
        head = name, metric.description, metric.unit
        if (formula := metric.cpu if self.kind == "cpu" else metric.cuda) is None:
            device = "a CPU" if self.kind == "cpu" else "this GPU"
            obstacle = f"no counterpart on {device}. The nearest is {metric.nearest}."
            return MetricInfo(*head, None, {}, obstacle=obstacle, nearest=metric.nearest)
        needed = counters_in(formula)
        obstacles = (x.obstacles[y] for y in needed for x in self.sources if y in x.obstacles)
        if reason := next(obstacles, None):
            return MetricInfo(*head, formula, {}, obstacle=reason)
        sources = [x for x in self.sources if not x.counters.keys().isdisjoint(needed)]
        [basis] = {source.basis for source in sources}
        made_of = {y: x.counters[y] for y in needed for x in sources if y in x.counters}
        return MetricInfo(*head, formula, made_of, " and ".join(x.name for x in sources), basis)

    def measure(self, run: Run, offers: Sequence[MetricInfo]) -> dict[str, Figures]:
        """Each metric's value for each launch, with NaN where it has none."""
        needed = dict.fromkeys(name for offer in offers for name in offer.counters)
        counters: dict[str, Figures] = {}
        for source in self.sources:
            if names := [name for name in needed if name in source.counters]:
                counters |= source.count(run, names)
        return {
            x.name: _value(x.formula, x.unit, counters) for x in offers if x.formula and x.source
        }


def _value(formula: str, unit: str, counters: Mapping[str, Figures]) -> Figures:
    """Formulas come from the table alone."""
    code = COUNTER.sub(lambda name: f"counters[{name[0]!r}]", formula)
    with np.errstate(all="ignore"):
        values = np.asarray(eval(code, {"__builtins__": {}, "counters": counters}), np.float64)
    values = np.where(np.isfinite(values), values, np.nan)
    # Counters from different passes, or that include prefetches, can put a rate out of bounds.
    return np.clip(values, 0, 100) if unit == "%" else values
