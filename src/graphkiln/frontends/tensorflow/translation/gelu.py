"""TensorFlow spells GELU as `x * erfc(-x / sqrt(2)) / 2`, and `erfc` in full is far slower."""

import math

from graphkiln import ops
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.expr import Call, Const, Load
from graphkiln.ir.primitives import Map
from graphkiln.ir.tensor import Tensor, elementwise
from graphkiln.ops import special


class Complement(Tensor):
    """The complementary error function of `argument`."""

    def __init__(self, argument: Tensor) -> None:
        result = elementwise(special.erf_complement, argument)
        super().__init__(result.op, result.shape, result.dtype)
        self.argument = argument


def _multiple(x: Tensor) -> tuple[Tensor, float]:
    """The earliest tensor of which `x` is a constant multiple, and the factor."""
    total = 1.0
    while isinstance(x.op, Map):
        match x.op.body:
            case Call("neg", (Load() as load,)):
                factor = -1.0
            case Call("mul", (Load() as load, Const(factor)) | (Const(factor), Load() as load)):
                pass
            case Call("div", (Load() as load, Const(divisor))) if divisor:
                factor = 1 / divisor
            case _:
                break
        if load.tensor.shape != x.shape or load.indices != x.indices:
            break
        x, total = load.tensor, total * factor
    return x, total


def product(a: Tensor, b: Tensor) -> Tensor | None:
    """`a * b`, if that is a multiple of a GELU with the gate in `b`."""
    gate, weight = _multiple(b)
    if not isinstance(gate, Complement) or gate.dtype == FLOAT64:
        return None
    (x, factor), (inner, slope) = _multiple(a), _multiple(gate.argument)
    tolerance = 2e-6 if gate.dtype == FLOAT32 else 4e-3
    if x is not inner or not math.isclose(slope, -math.sqrt(0.5), rel_tol=tolerance):
        return None
    return ops.gelu(x) * (2 * factor * weight)
