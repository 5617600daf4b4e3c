"""Weight-only quantisation: constant matrices stored in fewer bits than they are computed in."""

import math
from dataclasses import dataclass
from functools import cached_property

from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import indices_of
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.sizes import Shape, Size


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Each element is `body` at its indices. It loads only constants, which no pass sees."""

    body: Expr
    shape: tuple[int, int]

    def __repr__(self) -> str:
        kinds = ", ".join(str(load.dtype) for load in self.periods)
        return f"{self.shape[0]}x{self.shape[1]} from {kinds}"

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @property
    def indices(self) -> Shape:
        return indices_of(self.shape)

    @cached_property
    def periods(self) -> dict[Load, int]:
        """For each load, the length of the runs of rows that read the same elements."""
        row, height = self.indices[0], self.shape[0]
        return {
            load: math.gcd(*(_period(index, row) for index in load.indices)) or height
            for load in expr.loads(self.body)
        }

    @property
    def stored_bytes(self) -> int:
        height, width = self.shape
        return sum(-(-height // n) * width * x.dtype.itemsize for x, n in self.periods.items())


def _period(size: Size, variable: Size) -> int:
    """An `n` such that a size depends on `variable // n` alone, or 0 if it does not at all."""
    found = 0
    for atom in sizes.factors(size):
        if isinstance(atom, sizes.Div) and atom.a == variable and isinstance(atom.b, int):
            found = math.gcd(found, atom.b)
        elif atom == variable:
            return 1
        elif isinstance(atom, sizes.Binary):
            found = math.gcd(found, _period(atom.a, variable), _period(atom.b, variable))
    return found
