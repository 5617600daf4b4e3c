"""Results as tables, for the terminal or the manual, and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.results import CaseResult, Results, speedup

LABELS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    rows: list[list[str]]


def label(engine: str) -> str:
    return LABELS.get(engine, engine)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def provenance(results: Results) -> str:
    setup, machine = results.setup, results.machine
    method = [f"threads: {setup.threads}", f"batch: {setup.batch}", f"rounds: {setup.rounds}"]
    if setup.open_axes:
        method.append("graphkiln compiled with open axes")
    method += [f"{name}={value}" for name, value in setup.options.items()]
    versions = ", ".join(f"{label(name)} {version}" for name, version in machine.versions.items())
    return f"{machine.processor}; {', '.join(method)}; {versions}; commit {machine.commit}."


def _ratios(cases: Sequence[CaseResult], results: Results) -> list[str]:
    ratios = (speedup(cases, rival) for rival in results.rivals)
    return [f"{ratio.value:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})" for ratio in ratios]


def _speed(results: Results) -> Sheet:
    engines = results.setup.engines

    def row(case: CaseResult) -> list[str]:
        times = [milliseconds(case.engines[engine].seconds) for engine in engines]
        return [case.name, *times, *_ratios([case], results)]

    rows = [row(case) for case in results.suite]
    if len(results.suite) > 1 and results.rivals:
        rows.append(["geometric mean", *[""] * len(engines), *_ratios(results.suite, results)])
    rows += [row(case) for case in results.cases if not case.in_suite]
    return Sheet(
        "Median time in ms, and graphkiln's speed-up with its 95% interval",
        ["Case", *map(label, engines), *(f"over {label(rival)}" for rival in results.rivals)],
        rows,
    )


def _footprint(results: Results) -> Sheet:
    engines = results.setup.engines
    rows = [
        [
            case.name,
            *(f"{case.engines[engine].peak_resident_bytes / 1e6:.0f}" for engine in engines),
            *(f"{case.engines[engine].first_result_seconds:.2f}" for engine in engines),
        ]
        for case in results.cases
    ]
    return Sheet(
        "Peak resident memory, and the median time from process start to the first result",
        ["Case", *(f"{label(engine)}, {unit}" for unit in ("MB", "s") for engine in engines)],
        rows,
    )


def _accuracy(results: Results) -> Sheet:
    engines = [engine for engine in results.setup.engines if engine != "onnxruntime"]
    compiled = "graphkiln" in engines
    cache = "the usual" if results.setup.warm_cache else "an empty"
    rows = [
        [case.name, *(f"{case.engines[engine].error:.1e}" for engine in engines)]
        + ([f"{case.compile_seconds:.1f}"] if compiled else [])
        for case in results.cases
    ]
    return Sheet(
        "Relative L2 error against ONNX Runtime"
        + (f", and graphkiln's compile time with {cache} cache" if compiled else ""),
        ["Case", *map(label, engines)] + (["compile, s"] if compiled else []),
        rows,
    )


def sheets(results: Results) -> list[Sheet]:
    return [_speed(results), _footprint(results), _accuracy(results)]


def print_tables(results: Results, console: Console) -> None:
    for sheet in sheets(results):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for index, heading in enumerate(sheet.header):
            table.add_column(heading, justify="right" if index else "left", overflow="fold")
        for row in sheet.rows:
            table.add_row(*row)
        console.print(sheet.title, style="bold")
        console.print(table)
    console.print(provenance(results), style="dim")


def as_markdown(results: Results) -> str:
    blocks = []
    for sheet in sheets(results):
        rule = ["---", *["--:"] * (len(sheet.header) - 1)]
        lines = (f"| {' | '.join(row)} |" for row in (sheet.header, rule, *sheet.rows))
        blocks += [f"{sheet.title}:", "\n".join(lines)]
    return "\n\n".join([*blocks, provenance(results)]) + "\n"


def as_json(results: Results) -> str:
    def speedups(cases: Sequence[CaseResult]) -> dict[str, dict[str, float]]:
        rivals = results.rivals if cases else []
        return {rival: dataclasses.asdict(speedup(cases, rival)) for rival in rivals}

    data = dataclasses.asdict(results)
    for case, entry in zip(results.cases, data["cases"], strict=True):
        entry["speedup"] = speedups([case])
        for engine, measurement in case.engines.items():
            entry["engines"][engine]["seconds"] = measurement.seconds
    return json.dumps(data | {"suite_speedup": speedups(results.suite)}, indent=2) + "\n"
