"""What each instruction set buys on this machine: `python -m benchmarks.targets`."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import graphkiln
from benchmarks.race import Contestant, alternate, relative_error
from benchmarks.report import milliseconds
from benchmarks.results import MAX_ERROR, CaseResult, Machine, Measurement, speedup
from benchmarks.suite import CASES, SUITE, Workload, prepare
from graphkiln import host, targets


def runnable() -> list[str]:
    native = targets.resolve("native")
    levels = [x.name for x in targets.LEVELS if x.features <= native.features]
    portable = ["portable"] if native.arch == "x86_64" else []
    return [*levels, *portable, "native"]


def race_targets(workload: Workload, names: list[str], rounds: int, seconds: float) -> CaseResult:
    """The last target stands as the engine "graphkiln", and the others' errors are from it."""
    threads = host.usable_cores()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        np.savez(feeds := scratch / "feeds.npz", **workload.feeds)
        contestants = {}
        for name in names:
            settings = {"shapes": workload.shapes, "target": name, "use_banks": False}
            with graphkiln.compile(workload.path, **settings) as model:
                model.save(path := scratch / f"{name}.kiln")
            contestant = Contestant("graphkiln", path, feeds, threads, workload.case.decoded_tokens)
            contestants["graphkiln" if name == names[-1] else name] = stack.enter_context(
                contestant
            )
        times, expected = (
            alternate(contestants, rounds, seconds),
            contestants["graphkiln"].outputs(scratch),
        )
        measurements = {
            name: Measurement(
                tuple(times[name]),
                relative_error(each.outputs(scratch), expected),
                each.ask("peak"),
                each.first_result_seconds,
            )
            for name, each in contestants.items()
        }
    return CaseResult(workload.case.name, workload.case.in_suite, measurements, None)


def main(
    cases: Annotated[str, typer.Option(help=f"Of {', '.join(CASES)}.")] = ",".join(SUITE),
    only: Annotated[str, typer.Option(help="Targets; the last is the yardstick.")] = ",".join(
        runnable()
    ),
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    round_seconds: Annotated[float, typer.Option(min=0)] = 0.25,
) -> None:
    """Print a Markdown table of each target's time, over that of the last one."""
    if unknown := set(cases.split(",")) - set(CASES):
        raise typer.BadParameter(f"{min(unknown)!r} is not among {', '.join(CASES)}")
    *others, last = names = only.split(",")

    def row(title: str, results: list[CaseResult]) -> str:
        ratios = (speedup(results, name) for name in others)
        cells = [f"{x.value:.2f}x ({x.low:.2f}-{x.high:.2f})" for x in ratios]
        own = statistics.geometric_mean(each.engines["graphkiln"].seconds for each in results)
        return f"| {' | '.join([title, *cells, milliseconds(own)])} |"

    print(f"| Case | {' | '.join(others)} | {last}, ms |\n| --- |{' --: |' * len(names)}")
    results = []
    for name in cases.split(","):
        results.append(race_targets(prepare(name), names, rounds, round_seconds))
        print(row(name, results[-1:]), flush=True)
    machine = Machine.current(["graphkiln"])
    print(row("geometric mean", results))
    print(f"\n{machine.processor}; rounds: {rounds}; commit {machine.commit}.")
    for each in results:
        for name, measurement in each.engines.items():
            if measurement.error > MAX_ERROR:
                raise SystemExit(f"error: {each.name} on {name} is off by {measurement.error:.1e}")


if __name__ == "__main__":
    typer.run(main)
