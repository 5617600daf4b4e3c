"""Packing: a GEMM's right operand, cut into panels of columns that are each contiguous."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.backends.cpu.codegen import denormals
from graphkiln.ir import sizes
from graphkiln.ir.sizes import Size

# The columns of a strip: a whole number of vectors on every target, and a cache line of floats.
STRIP = 16


def strip_steps(depth: Size) -> Size:
    """A strip's stored length. Padding keeps long strips from aliasing in the cache's sets."""
    return depth + 5 if sizes.at_most(256, depth) and depth % 32 == 0 else depth


@dataclass(frozen=True)
class Strips:
    """A panel in the layout that all targets share: `count` strips, `apart` elements apart.

    `ends` is the C condition under which a slice is its panel's last.
    """

    count: int
    apart: Size
    ends: str


@dataclass(frozen=True)
class Slice:
    """Some steps of a panel, at an address in C.

    `stored` is the address of the weights behind them, if any, with `step_bytes` for each step.
    """

    address: str
    stored: str | None = None
    step_bytes: int = 0
    strips: Strips | None = None


@dataclass(frozen=True)
class Panels:
    """The last panel has only as many vectors as it needs, if the number of columns is known."""

    columns: Size
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> Size:
        return sizes.ceildiv(self.columns, self.width)

    @property
    def padded_columns(self) -> Size:
        return sizes.ceildiv(self.columns, self.lanes) * self.lanes

    def cases(self, panel: str) -> list[tuple[str, int, Size]]:
        """For the whole panels and for the last one: a C block's header, vectors and columns."""
        if not isinstance(self.columns, int):
            return [("", self.vectors, self.columns)]
        whole, rest = divmod(self.columns, self.width)
        full, last = (self.vectors, self.width), (-(-rest // self.lanes), rest)
        if whole and rest:
            return [(f"if ({panel} < {whole})", *full), ("else", *last)]
        return [("", *(last if rest else full))]

    def pack(
        self, matrices: np.ndarray[Any, Any], steps: int = 0, *, flush_denormals: bool = False
    ) -> np.ndarray[Any, Any]:
        """From [groups, *terms, columns] to [groups][panel][terms][the panel's columns].

        A panel has room for `steps` terms, if that is more.
        """
        groups, *terms, columns = matrices.shape
        depth, padded = int(np.prod(terms)), -(-columns // self.lanes) * self.lanes
        steps = max(steps, depth)
        packed = np.zeros((groups, steps * padded), matrices.dtype)
        for start in range(0, columns, self.width):
            part = matrices[..., start : start + self.width]
            width = min(self.width, padded - start)
            place = packed[:, steps * start : steps * start + depth * width]
            place.reshape(groups, *terms, width)[..., : part.shape[-1]] = part
            if flush_denormals:
                denormals.flush(place)
        return packed
