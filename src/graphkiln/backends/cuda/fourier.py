"""Fourier transforms as maps: a kernel for each stage of Stockham's algorithm."""

import math

import numpy as np

from graphkiln.ir import build, expr, sizes
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.primitives import Fourier
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate

# A stage costs its radix in products for each element, and one pass over memory.
_LARGEST_RADIX = 8

# The real and the imaginary part.
_Parts = tuple[Tensor, Tensor]


def stockham(tensor: Tensor, op: Fourier) -> Expr:
    """An element of the transform, read from its last stage."""
    x, axis = op.operand, op.axis
    length, others = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 : -1]

    def given(which: int) -> Tensor:
        def element(_: Size, n: Size, *at: Size) -> Expr:
            value = expr.cast(x[(*at[:axis], n, *at[axis:], which)], FLOAT64)
            return expr.guarded([x.shape[-1] - 1 - which], value, 0)

        return tabulate((1, length, *others), element)

    parts, roots, radices = (given(0), given(1)), _roots(length, op.inverse), _radices(length)
    for done, radix in enumerate(radices, 1):
        parts = _stage(parts, roots, radix, left=sizes.product(radices[done:]))
    *at, which = tensor.indices
    source = (at[axis], 0, *at[:axis], *at[axis + 1 :])
    value = expr.guarded([-which], parts[0][source], parts[1][source])
    if op.inverse:
        value /= expr.size_value(length, FLOAT64)
    return expr.cast(value, tensor.dtype)


def _roots(length: Size, inverse: bool) -> _Parts:
    turn = math.tau if inverse else -math.tau
    if isinstance(length, int):
        fixed = np.arange(length) / length * turn
        return constant(np.cos(fixed)), constant(np.sin(fixed))
    whole = expr.size_value(length, FLOAT64)
    angles = tabulate((length,), lambda k: expr.size_value(k, FLOAT64) / whole * turn)
    return apply("cos", angles), apply("sin", angles)


def _radices(length: Size) -> list[Size]:
    """Factors of a fixed length. An open length is transformed in one quadratic stage."""
    if not isinstance(length, int) or length <= _LARGEST_RADIX:
        return [length]
    candidates = (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX, math.isqrt(length) + 1))
    radix = next((n for n in candidates if length % n == 0), None)
    return [length] if radix is None else [radix, *_radices(length // radix)]


def _stage(parts: _Parts, roots: _Parts, radix: Size, left: Size) -> _Parts:
    """Join `radix` interleaved transforms into one. The parts are [bins, transforms, *signals]."""
    (real, imaginary), (cosine, sine) = parts, roots
    bins, _, *signals = real.shape

    def part(first: Tensor, second: Tensor, sign: int) -> Tensor:
        def term(at: Shape, point: Shape) -> Expr:
            (k, m, *signal), (j,) = at, point
            source, turn = (k % bins, m + j * left, *signal), k * j * left % cosine.size
            return first[source] * cosine[turn] + second[source] * sine[turn] * sign

        return build.reduce("add", (bins * radix, left, *signals), [radix], term)

    return part(real, imaginary, -1), part(imaginary, real, 1)
