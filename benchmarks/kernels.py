"""Each kernel's time against its roofline, largest loss first: `python -m benchmarks.kernels`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import graphkiln
from benchmarks.roofline import Roofline
from benchmarks.suite import CASES, prepare
from graphkiln import targets
from graphkiln.runtime.timing import kernel_seconds


@dataclass(frozen=True)
class Row:
    """All the launches of one kind of kernel."""

    name: str
    calls: int
    seconds: float
    computing_seconds: float
    reading_seconds: float

    @property
    def floor(self) -> float:
        return max(self.computing_seconds, self.reading_seconds)

    @property
    def loss(self) -> float:
        return self.seconds - self.floor


def rows_of(
    kernels: Sequence[Mapping[str, Any]], seconds: Sequence[float], flops: float, bandwidth: float
) -> list[Row]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for kernel, time in zip(kernels, seconds, strict=True):
        totals[kernel["name"]] += (1, time, kernel["flops"] / flops, kernel["bytes"] / bandwidth)
    rows = (Row(name, int(total[0]), *total[1:]) for name, total in totals.items())
    return sorted(rows, key=lambda row: -row.loss)


def main(
    case: Annotated[str, typer.Argument(help=f"One of {', '.join(CASES)}.")],
    threads: Annotated[int | None, typer.Option(min=1, show_default="the usable cores")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 1,
    runs: Annotated[int, typer.Option(min=1)] = 30,
) -> None:
    """Time the kernels within whole runs, on one stream, so that weights come from memory."""
    if case not in CASES:
        raise typer.BadParameter(f"{case!r} is not among {', '.join(CASES)}")
    workload, threads = prepare(case, batch), threads or targets.usable_cores()
    model = graphkiln.compile(
        workload.path, shapes=workload.shapes, threads=threads, streams=1, use_banks=False
    )
    summary, roofline = model.summary(), Roofline(targets.resolve("native"), threads)
    flops = roofline.flops_per_second()
    bandwidth = roofline.bytes_per_second(summary["weight_bytes"] + summary["arena_bytes"])
    seconds = np.median([kernel_seconds(model, workload.feeds) for _ in range(runs)], axis=0)

    table = Table(Column("Kernel", no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Calls", "ms", "Floor", "Loss", "Share", "Bound"):
        table.add_column(heading, justify="right")
    for row in rows_of(summary["kernels"], seconds, flops, bandwidth):
        figures = (f"{x * 1e3:.3f}" for x in (row.seconds, row.floor, row.loss))
        bound = "FMA" if row.computing_seconds >= row.reading_seconds else "memory"
        share = f"{row.floor / max(row.seconds, 1e-9):.0%}"
        table.add_row(row.name.replace("+", "\n+"), str(row.calls), *figures, share, bound)
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(
        f"{seconds.sum() * 1e3:.2f} ms in all. The roofline is {flops / 1e9:.0f} GFLOP/s and "
        f"{bandwidth / 1e9:.0f} GB/s on {threads} threads; data that is still in a core's cache "
        "can pass 100%."
    )


if __name__ == "__main__":
    typer.run(main)
