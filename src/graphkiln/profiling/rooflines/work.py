"""The manifest's formulas at the sizes of one run: each kernel's counts, and the arena's map."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from graphkiln.runtime.format.container import ALIGNMENT
from graphkiln.runtime.format.formulas import evaluate
from graphkiln.runtime.format.manifest import Variant, Work


@dataclass(frozen=True)
class Counts:
    """Of one launch. `operations` are by dtype."""

    operations: Mapping[str, int]
    bytes: int
    weight_bytes: int

    @property
    def tensor_bytes(self) -> int:
        return self.bytes - self.weight_bytes


@dataclass(frozen=True)
class Buffer:
    """Where a tensor lies in its stage's arena, and the first and last kernels that touch it."""

    offset: int
    bytes: int
    first: int
    last: int


def counts_of(work: Work, sizes: Mapping[str, int]) -> Counts | None:
    """None if they depend on data."""
    formulas = (work.bytes, work.weight_bytes, *work.operations.values())
    values = [x for formula in formulas if (x := evaluate(formula, sizes)) is not None]
    if len(values) < len(formulas):
        return None
    return Counts(dict(zip(work.operations, values[2:], strict=True)), values[0], values[1])


def working_set(kernels: Iterable[Counts | None]) -> int:
    """About the bytes that a run goes through: all the weights, and the widest kernel's tensors."""
    known = [x for x in kernels if x is not None]
    return sum(x.weight_bytes for x in known) + max((x.tensor_bytes for x in known), default=0)


def buffers_of(variant: Variant, sizes: Mapping[str, int], launched: Set[int]) -> Iterator[Buffer]:
    """Placed as the driver places them. A stage whose sizes depend on data is left out."""
    for arena in variant.arenas:
        counts = [x for slot in arena if (x := evaluate(slot.bytes, sizes)) is not None]
        ends: list[int] = []
        for slot, count in zip(arena, counts, strict=True) if len(counts) == len(arena) else ():
            offset = max((ends[k] for k in slot.above), default=0)
            ends.append(offset + -(-count // ALIGNMENT) * ALIGNMENT)
            yield from (Buffer(offset, count, *x) for x in slot.tenants if {*x} <= launched)
