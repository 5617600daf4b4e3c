"""A plan is a list of steps. The CPU back end prints them as C, and CUDA's as a program's records.

In a step, a tensor stands for the variable with its buffer's address, and a symbol for an integer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir.graph import Graph
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.model import Stage
from graphkiln.runtime.format.manifest import CheckText


@dataclass(frozen=True)
class Allocate:
    """Memory outside the arena, for a buffer that outlives a stage."""

    owner: Tensor


@dataclass(frozen=True)
class Release:
    buffer: Tensor | Append


@dataclass(frozen=True)
class Clone:
    """Allocates `target`, as a copy of `source`."""

    target: Tensor
    source: Tensor


@dataclass(frozen=True)
class Alias:
    """Each target gets its source's address."""

    targets: Sequence[Tensor]
    sources: Sequence[Tensor]


@dataclass(frozen=True)
class Move:
    """`target` takes over an allocation."""

    target: Tensor
    source: Tensor | Append


@dataclass(frozen=True)
class Grow:
    """`target` takes over the allocation of `source`, whose first elements are `kept`.

    If that has less room than `target` needs, both move to one with twice as much. `capacity` is
    the room in bytes, or 0 if nothing is known of it.
    """

    target: Tensor
    source: Tensor
    kept: Tensor
    capacity: Symbol


@dataclass(frozen=True)
class BindSeed:
    """Points a tensor at the run's `seed` or `run_number`."""

    tensor: Tensor
    name: str


@dataclass(frozen=True)
class Read:
    """Sets a symbol to the element at a flat position of an int64 or bool tensor."""

    symbol: Symbol
    tensor: Tensor
    position: int = 0


@dataclass(frozen=True)
class SetSizes:
    """Sets the symbols all at once, since a new value may depend on the old ones."""

    values: Mapping[Symbol, Size]


@dataclass(frozen=True)
class Require:
    """Ends the run unless each term is at most the next (or equal). `values` fill in the text."""

    terms: Sequence[Size]
    equal: bool
    text: CheckText
    values: Sequence[Size]


@dataclass(frozen=True)
class Branch:
    condition: Tensor
    then: Sequence[Step]
    otherwise: Sequence[Step]


@dataclass(frozen=True, eq=False)
class Append:
    """Adds `value` to a growing buffer that holds `count` values so far.

    Other steps refer to that buffer by this step.
    """

    value: Tensor
    count: Symbol


@dataclass(frozen=True)
class Repeat:
    """Takes `setup` once, and then `body` while `proceed` is set and `count` is below `limit`.

    `proceed` starts as `condition`, `count` as 0, and the buffers of the body's `appends` empty.
    Kernels read the count from the tensor `iteration`.
    """

    setup: Sequence[Step]
    body: Sequence[Step]
    proceed: Symbol
    condition: Tensor
    count: Symbol
    limit: Tensor
    iteration: Tensor
    appends: Sequence[Append]


Step: TypeAlias = (
    Stage | Allocate | Release | Clone | Alias | Move | Grow | Append
    | BindSeed | Read | SetSizes | Require | Branch | Repeat
)  # fmt: skip


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: Sequence[Step]

    def stages(self) -> list[Stage]:
        return [step for step in walk(self.steps) if isinstance(step, Stage)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, those inside branches and loops too."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk([*step.then, *step.otherwise])
        elif isinstance(step, Repeat):
            yield from walk([*step.setup, *step.body])
