"""The rows of a profile as nvprof's tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphkiln.profiling.counters.device import MetricInfo
from graphkiln.profiling.presentation.rows import KernelProfile, Launch, Statistics
from graphkiln.profiling.presentation.text import (
    Cell,
    amount,
    csv_table,
    duration,
    figure,
    plural,
    printable,
    table,
    worker_noun,
)

_NVPROF = ("Time(%)", "Time", "Calls", "Avg", "Min", "Max", "Name")
_SUMMARY = (*_NVPROF, "GFLOP/s", "GB/s", "Roofline", "Bound", "Nodes")
_TRACE = ("Start", "Duration", "Stream", "Thread", "Tiles", "Name", "Nodes")
_METRICS = ("Invocations", "Metric Name", "Metric Description", "Min", "Max", "Avg", "Source")
_TEXT = {"Name", "Bound", "Nodes", "Metric Name", "Metric Description", "Source", "Formula"}
_TEXT |= {"Counter", "Made of"}
BASIS_NOTE = (
    "Times and the roofline are measured. Operations and bytes are computed from the graph."
)
# Perfetto takes track 0 for the idle task, and equal numbers in two processes for one thread.
_FIRST_THREAD = 10_000


def setting(
    target: str, threads: int, sizes: Mapping[str, int], generated: Sequence[str], seed: int
) -> str:
    at = "".join(f", {name}={size}" for name, size in sizes.items())
    inputs = f" Generated from seed {seed}: {', '.join(generated)}." if generated else ""
    return printable(f"For {target} on {plural(threads, worker_noun(target))}{at}.{inputs}")


def obstacles(offers: Iterable[MetricInfo]) -> list[str]:
    """A line for each reason why some metrics have no figures."""
    names = defaultdict(list)
    for offer in offers:
        if offer.obstacle:
            names[offer.obstacle].append(offer.name)
    return [f"{', '.join(metrics)}: {reason}" for reason, metrics in names.items()]


def offers_text(offers: Sequence[MetricInfo]) -> str:
    offered = [x for x in offers if x.source]
    rows = ([x.name, x.description, f"{x.basis}: {x.source}", x.formula or ""] for x in offered)
    counters = {x: text for offer in offered for x, text in offer.counters.items() if text != x}
    header = ("Metric Name", "Metric Description", "Source", "Formula")
    parts = [
        table(header, rows, _TEXT) if offered else "",
        table(("Counter", "Made of"), counters.items(), _TEXT) if counters else "",
        "\n".join(obstacles(offers)),
    ]
    return "\n\n".join(filter(None, parts))


def offers_csv(offers: Sequence[MetricInfo]) -> str:
    rows = ([x.name, x.description, x.basis, x.source, x.formula, x.obstacle] for x in offers)
    header = ("Metric Name", "Metric Description", "Basis", "Source", "Formula", "Obstacle")
    return csv_table(header, rows)


def _nodes(nodes: Sequence[str]) -> str:
    return ", ".join(nodes) if len(nodes) <= 2 else f"{nodes[0]} and {len(nodes) - 1} more"


def _summary(kernel: KernelProfile) -> list[Any]:
    """In the units of the header, and seconds."""

    def scaled(value: float | None, factor: float) -> float | None:
        return None if value is None else value * factor

    each = kernel.launch_seconds
    assert each is not None
    times = [kernel.seconds, kernel.calls, each.avg, each.min, each.max]
    rates = [scaled(kernel.flops_per_second, 1e-9), scaled(kernel.bytes_per_second, 1e-9)]
    roofline = [scaled(kernel.roofline, 100), kernel.bound]
    return [scaled(kernel.share, 100), *times, kernel.name, *rates, *roofline, kernel.nodes]


def summary_table(kernels: Sequence[KernelProfile]) -> str:
    formats: list[Any] = ["{:.2f}%".format, duration, str, duration, duration, duration, str]
    formats += ["{:.1f}".format, "{:.1f}".format, "{:.0f}%".format, str, _nodes]
    rows = (
        ["n/a" if x is None else text(x) for text, x in zip(formats, _summary(kernel), strict=True)]
        for kernel in kernels
    )
    return table(_SUMMARY, rows, _TEXT)


def _trace(launches: Sequence[Launch]) -> Iterator[list[Any]]:
    for x in launches:
        threads = " ".join(map(str, x.threads)) or None
        yield [x.start, x.duration, x.stream, threads, x.tiles, x.name, x.nodes]


def trace_table(launches: Sequence[Launch]) -> str:
    rows = (
        [*map(duration, x[:2]), *("n/a" if y is None else str(y) for y in x[2:6]), _nodes(x[6])]
        for x in _trace(launches)
    )
    return table(_TRACE, rows, _TEXT)


def _figures(statistics: Statistics | None) -> list[float | None]:
    return [statistics.min, statistics.max, statistics.avg] if statistics else [None] * 3


def _metric_text(value: float | None, unit: str) -> str:
    if value is None:
        return "n/a"
    if unit:
        return {"%": f"{value:.2f}%", "s": duration(value), "B/s": amount(value, unit)}[unit]
    return str(int(value)) if value.is_integer() else figure(value)


def metrics_table(kernels: Sequence[KernelProfile], metrics: Sequence[MetricInfo]) -> str:
    rows: list[Sequence[str] | str] = []
    for kernel in kernels:
        rows.append(f"  Kernel: {kernel.name} ({_nodes(kernel.nodes)})")
        for x in metrics:
            if x.basis:
                figures = (_metric_text(y, x.unit) for y in _figures(kernel.metrics[x.name]))
                rows.append([str(kernel.calls), x.name, x.description, *figures, x.basis])
    return table(_METRICS, rows, _TEXT)


def profile_csv(
    kernels: Sequence[KernelProfile], launches: Sequence[Launch], metrics: Sequence[MetricInfo]
) -> str:
    """One table: the metrics if there are any, else the trace if there is one, else the summary."""

    def metric_row(kernel: KernelProfile, x: MetricInfo) -> list[Cell]:
        figures, source = _figures(kernel.metrics.get(x.name)), x.basis or x.obstacle
        return [kernel.name, kernel.calls, x.name, x.description, *figures, source, x.unit]

    if metrics:
        rows = ([*metric_row(kernel, x), kernel.nodes] for kernel in kernels for x in metrics)
        return csv_table(("Kernel", *_METRICS, "Unit", "Nodes"), rows)
    if launches:
        return csv_table((*_TRACE, "Source"), ([*x, "measured"] for x in _trace(launches)))
    return csv_table((*_SUMMARY, "Source"), ([*_summary(x), BASIS_NOTE] for x in kernels))


def chrome_trace(launches: Sequence[Launch]) -> dict[str, Any]:
    """For Perfetto: a track for each stream's launches, and one for each thread's tiles."""
    streams, threads = 1, 2
    events: list[dict[str, Any]] = []

    def add(process: int, track: int, name: str, start: float, length: float, **args: Any) -> None:
        times = {"ts": round(start * 1e6, 3), "dur": round(length * 1e6, 3)}
        events.append(
            {"ph": "X", "pid": process, "tid": track, "name": name, **times, "args": args}
        )

    for x in launches:
        add(streams, x.stream + 1, x.name, x.start, x.duration, nodes=x.nodes, tiles=x.tiles)
        for span in x.spans:
            track = _FIRST_THREAD + span.thread
            add(threads, track, x.name, span.start, span.duration, tiles=span.tiles)
    names = [
        {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
        for process, name in ((streams, "Streams"), (threads, "Threads"))
    ]
    for process, track in sorted({(event["pid"], event["tid"]) for event in events}):
        name = f"stream {track - 1}" if process == streams else f"thread {track - _FIRST_THREAD}"
        names.append(
            {"ph": "M", "pid": process, "tid": track, "name": "thread_name", "args": {"name": name}}
        )
    return {"traceEvents": names + events, "displayTimeUnit": "ns"}
