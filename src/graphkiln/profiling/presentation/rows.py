"""The rows of a profile: its kernels and their launches. Times are seconds."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """Over the launches of a kernel."""

    min: float
    max: float
    avg: float


@dataclass(frozen=True)
class KernelProfile:
    """Equal kernels together. `calls`, `seconds`, `flops` and `bytes` are those of one run.

    `positions` are their places among the summary's kernels. `roofline` is the least time that the
    machine could take over the time taken, and `bound` is what sets that: "arithmetic" or "memory".
    """

    name: str
    nodes: tuple[str, ...]
    positions: tuple[int, ...]
    unfused: tuple[str, ...]
    calls: int
    flops: int | None
    bytes: int | None
    metrics: Mapping[str, Statistics | None]
    seconds: float | None = None
    share: float | None = None
    launch_seconds: Statistics | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    roofline: float | None = None
    bound: str | None = None


@dataclass(frozen=True)
class Span:
    """Some tiles that one thread ran without a pause. Thread 0 is the caller."""

    thread: int
    tiles: int
    start: float
    duration: float


@dataclass(frozen=True)
class Launch:
    """On a GPU there are no `spans`, and `tiles` are blocks of threads."""

    name: str
    nodes: tuple[str, ...]
    position: int
    stream: int
    start: float
    duration: float
    tiles: int | None
    spans: tuple[Span, ...]

    @property
    def threads(self) -> list[int]:
        return sorted({span.thread for span in self.spans})
