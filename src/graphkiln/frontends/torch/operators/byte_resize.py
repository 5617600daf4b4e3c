"""Bilinear and bicubic resizing of uint8, which PyTorch does in fixed point, an axis at a time."""

import math

from graphkiln import ops
from graphkiln.ir import build, expr, sizes
from graphkiln.ir.dtypes import FLOAT64, INT32, INT64, UINT8
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops.views import replaced

_MOST_BITS = 22


def resize_axis(
    x: Tensor, axis: int, size: Size, scale: float | None, cubic: bool, smooth: bool, corners: bool
) -> Tensor:
    extent, reach = x.shape[axis], 2 if cubic else 1
    old, new = (extent - 1, sizes.maximum(size - 1, 1)) if corners else (extent, size)
    taps: Size
    if scale and not corners:
        step, taps = constant(1 / scale, FLOAT64), math.ceil(reach * max(1 / scale, 1))
    else:
        old = old * sizes.minimum(size - 1, 1) if corners else old
        step = ops.size_scalar(old, FLOAT64) / ops.size_scalar(new, FLOAT64)
        taps = sizes.maximum(sizes.ceildiv(old * reach, new), reach)
    places = ops.unsqueeze(ops.arange(0, size, dtype=FLOAT64), [1])
    if smooth:
        first, weights = _smoothing((places + 0.5) * step, step, extent, reach, 2 * taps + 1)
    else:
        centres = places * step if corners else (places + 0.5) * step - 0.5
        first, weights = _nearby(centres if cubic else apply("max", centres, 0), extent, reach)
    whole, bits = _in_fixed_point(weights)
    first = first.astype(INT64)

    def term(at: Shape, tap: Shape) -> Expr:
        source = build.clamped_index(first[at[axis], 0] + tap[0], extent)
        return expr.cast(x[replaced(at, axis, source)], INT32) * whole[at[axis], tap[0]]

    sums = build.reduce("add", replaced(x.shape, axis, size), whole.shape[1:], term)
    half = apply("shl", constant(1, INT32), bits - 1)
    return ops.clip(apply("shr", sums + half, bits), 0, 255).astype(UINT8)


def _filter(distance: Tensor, reach: int, slope: float) -> Tensor:
    x = apply("abs", distance)
    if reach == 1:
        return apply("max", 1 - x, 0)
    near = ((slope + 2) * x - (slope + 3)) * x * x + 1
    far = ((slope * x - 5 * slope) * x + 8 * slope) * x - 4 * slope
    return ops.where(apply("lt", x, 1), near, ops.where(apply("lt", x, 2), far, 0))


def _nearby(centres: Tensor, extent: Size, reach: int) -> tuple[Tensor, Tensor]:
    """Each result's first source and its weights. Those beyond an edge are added to the edge's."""
    last = ops.size_scalar(extent - 1, FLOAT64)
    below = apply("min", apply("floor", centres), last)
    fraction, first = ops.clip(centres - below, 0, 1), apply("max", below + (1 - reach), 0)
    sources = first + ops.arange(0, 2 * reach, dtype=FLOAT64)
    shares = [
        ops.where(
            apply("eq", ops.clip(below + k, 0, last), sources),
            _filter(k - fraction, reach, -0.75),
            0,
        )
        for k in range(1 - reach, 1 + reach)
    ]
    return first, ops.combine_all("add", shares)


def _smoothing(
    centres: Tensor, step: Tensor, extent: Size, reach: int, taps: Size
) -> tuple[Tensor, Tensor]:
    width = apply("max", step, 1)
    first = apply("max", apply("trunc", centres - width * reach + 0.5), 0)
    end = apply(
        "min", apply("trunc", centres + width * reach + 0.5), ops.size_scalar(extent, FLOAT64)
    )
    sources = first + ops.arange(0, taps, dtype=FLOAT64)
    shares = _filter((sources - centres + 0.5) * (1 / width), reach, -0.5)
    shares = ops.where(apply("lt", sources, end), shares, 0)
    total = ops.reduce("add", shares, [1], keepdims=True)
    return first, shares / ops.where(apply("eq", total, 0), 1, total)


def _in_fixed_point(weights: Tensor) -> tuple[Tensor, Tensor]:
    """With as many bits after the point as leave the largest weight within int16."""
    largest = ops.reduce("max", weights, [0, 1])
    powers = constant([2.0**k for k in range(1, _MOST_BITS + 1)], FLOAT64)
    bits = ops.reduce("add", apply("lt", largest * powers + 0.5, 2**15).astype(INT32), [0])
    scaled = weights * apply("shl", constant(1, INT32), bits).astype(FLOAT64)
    return (scaled + ops.where(apply("lt", scaled, 0), constant(-0.5, FLOAT64), 0.5)).astype(
        INT32
    ), bits
