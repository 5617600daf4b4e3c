"""A plan, as data that any back end can read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir.graph import Check, Graph
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Kernel:
    """What the planner needs to know of a back end's kernel."""

    result: Tensor
    reads: tuple[Tensor, ...]
    overwritable: tuple[Tensor, ...]
    symbols: frozenset[Symbol]
    scratch_bytes: Size
    # Whether it has enough work to keep every thread busy, so that overlapping it gains nothing.
    fills_pool: bool


@dataclass(frozen=True)
class Task:
    kernel: Kernel
    stream: int
    predecessors: tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """Bytes of the arena that hold these buffers, each written over the one before.

    It starts where the highest of the earlier slots `above` ends, whatever their sizes.
    """

    owners: tuple[Tensor, ...]
    above: tuple[int, ...]


@dataclass(frozen=True)
class Stage:
    """Tasks whose sizes are all known, and the arena of the buffers that only they use."""

    tasks: tuple[Task, ...]
    slots: tuple[Slot, ...]
    arena_bytes: int
    live_peak_bytes: int
    unshared_bytes: int


@dataclass(frozen=True)
class Allocate:
    """Memory of its own, for a buffer that outlives a stage."""

    owner: Tensor


@dataclass(frozen=True)
class Release:
    owner: Tensor


@dataclass(frozen=True)
class Bind:
    """Read a size from the element of a tensor that the graph's bindings name."""

    symbol: Symbol


@dataclass(frozen=True)
class Control:
    """An `If` or a `Loop`. It allocates its results, and binds the sizes in their shapes."""

    tensor: Tensor
    results: tuple[Tensor, ...]
    bodies: tuple[Plan, ...]


Step: TypeAlias = Stage | Allocate | Release | Bind | Check | Control


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]

    def allocations(self) -> Iterator[Tensor]:
        for step in self.steps:
            if isinstance(step, Allocate):
                yield step.owner
            elif isinstance(step, Control):
                for body in step.bodies:
                    yield from body.allocations()

    def stages(self) -> Iterator[Stage]:
        """Every stage, those in the bodies of control flow too."""
        for step in self.steps:
            if isinstance(step, Stage):
                yield step
            elif isinstance(step, Control):
                for body in step.bodies:
                    yield from body.stages()
