"""What `profile` returns. Times are seconds, and None is a figure that is not known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from graphkiln.profiling.counters.device import MetricInfo
from graphkiln.profiling.counters.source import Basis
from graphkiln.profiling.presentation import tables
from graphkiln.profiling.presentation.rows import KernelProfile, Launch
from graphkiln.profiling.presentation.text import duration, listed
from graphkiln.profiling.rooflines.roofline import Roofline


@dataclass(frozen=True)
class Profile:
    """`seconds` is a run without the profiler, and `launches` are those of the median run.

    `generated` names the inputs that were made up. `basis` says where each kind of figure is from.
    On a GPU, `threads` are its multiprocessors.
    """

    target: str
    threads: int
    sizes: Mapping[str, int]
    generated: tuple[str, ...]
    seed: int
    runs: int
    seconds: float | None
    roofline: Roofline | None
    kernels: tuple[KernelProfile, ...]
    launches: tuple[Launch, ...]
    metrics: tuple[MetricInfo, ...]
    basis: Mapping[str, Basis]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        parts = [tables.setting(self.target, self.threads, self.sizes, self.generated, self.seed)]
        if self.launches:
            parts.append(tables.trace_table(self.launches))
        if self.seconds is not None:
            parts += [tables.summary_table(self.kernels), "\n".join(totals(self))]
        if any(metric.source for metric in self.metrics):
            parts.append(tables.metrics_table(self.kernels, self.metrics))
        parts.append("\n".join([*tables.obstacles(self.metrics), *self.notes]))
        return "\n\n".join(filter(None, parts))


def totals(profile: Profile) -> Iterator[str]:
    if profile.seconds is None:
        return
    together = sum(kernel.seconds or 0 for kernel in profile.kernels)
    yield (
        f"Time and Calls are those of one run, of {profile.runs} observed. The kernels add up to "
        f"{duration(together)}, and a run without the profiler takes {duration(profile.seconds)}."
    )
    if roofline := profile.roofline:
        peaks = (f"{x / 1e9:.0f} GFLOP/s in {dtype}" for dtype, x in roofline.peaks.items())
        levels = (
            f"{x.bytes_per_second / 1e9:.0f} GB/s from {x.level}" for x in roofline.bandwidths
        )
        yield f"The roofline is {listed([*peaks, *levels])}."
    yield tables.BASIS_NOTE
