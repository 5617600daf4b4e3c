"""The instruction at the heart of a register tile, and the operands that it takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import expr
from graphkiln.ir.dtypes import INT8, INT16, INT32, UINT8, UINT16, UINT32, DType, short_name
from graphkiln.ir.expr import Expr
from graphkiln.targets import Target


@dataclass(frozen=True)
class Multiplier:
    """One step adds `terms` products to each lane of a sum.

    An element of a panel holds that many weights. The left operand's terms must be adjacent, of the
    type `left`, and `shift` lower than in the graph. With more than one term, `name` is that of the
    functions in "dots.h".
    """

    name: str
    left: DType
    panel: DType
    sums: DType
    terms: int = 1
    shift: int = 0
    # In units of an FMA.
    cost: float = 1
    spare_registers: int = 0
    extension: str | None = None

    @staticmethod
    def of(dtype: DType) -> "Multiplier":
        return Multiplier(short_name(dtype), dtype, dtype, dtype)

    def broadcast(self, address: str) -> str:
        return f"broadcast_{self.name if self.terms == 1 else 'word'}({address})"

    def load(self, address: str) -> str:
        kind = self.name if self.terms == 1 else "pairs" if self.terms == 2 else "quads"
        return f"load_{kind}({address})"

    def step(self, left: str, right: str, total: str) -> str:
        return f"fma_{self.name}({left}, {right}, {total})"

    def staged(self, element: Expr) -> Expr:
        """An element of the graph's left operand as the tile reads it."""
        if self.shift:
            element = expr.call("xor", element, self.shift)
        return expr.cast(element, self.left)

    def grouped(self, weights: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """From [..., terms, columns] to [..., steps, columns]. Zeros fill up the last step."""
        *outer, count, columns = weights.shape
        steps = -(-count // self.terms)
        result = np.zeros((*outer, steps, columns, self.terms), weights.dtype)
        for k in range(self.terms):
            part = weights[..., k :: self.terms, :]
            result[..., : part.shape[-2], :, k] = part
        return result.view(self.panel)[..., 0]


_VNNI = Multiplier("vnni", UINT8, UINT32, INT32, 4, extension="avx512_vnni")
_AVX_VNNI = Multiplier("avx_vnni", UINT8, UINT32, INT32, 4, extension="avx_vnni")
# Both of its operands are signed.
_ARM_DOT = Multiplier("sdot", INT8, UINT32, INT32, 4, shift=128, extension="asimddp")
# x86's older product of bytes saturates at 16 bits, so bytes are widened first.
_PAIRS = Multiplier("pairs", INT16, UINT16, INT32, 2, cost=1.5, spare_registers=1)


def multiplier_for(left: DType, target: Target) -> Multiplier:
    """For a product whose left operand has this type."""
    if left != UINT8:
        return Multiplier.of(left)
    fitting = {64: _VNNI, 32: _AVX_VNNI, 16: _ARM_DOT}[target.vector_bytes]
    return fitting if fitting.extension in target.extensions else _PAIRS
