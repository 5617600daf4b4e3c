"""Resizing, one axis at a time.

Coordinates and weights are tensors of their own, one row for each result along the axis, so they
fold to small tables where the sizes are fixed. Where a coordinate is a ratio of integers, its
nearest neighbour is found in integers. Otherwise it is found in float32, whose rounding undoes that
of a scale such as 1/3.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.dtypes import FLOAT32, INT64, UINT64, DType
from graphkiln.ir.eval import known
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.elementwise import where
from graphkiln.ops.precision import real_type, rounded_to
from graphkiln.ops.reductions import reduce
from graphkiln.ops.run_time import require_all
from graphkiln.ops.views import replaced

Filter = Literal["nearest", "linear", "cubic"]
Alignment = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "ceil_if_shrinking"]

# An int64 numerator and denominator.
Ratio = tuple[Expr, Expr]

FILTER_RADIUS = {"linear": 1, "cubic": 2}
# A scale with a larger denominator is a rounded one, whose product with a size must round too.
_EXACT_DENOMINATOR = 64


@dataclass(frozen=True)
class Interpolation:
    filter: Filter = "nearest"
    alignment: Alignment = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    cubic_slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    """Whether taps outside the axis are dropped; otherwise they repeat its ends."""
    fill: float = 0.0
    """The value of points at which a crop leaves the image."""


@dataclass(frozen=True)
class Stretch:
    """What becomes of one axis. Its tensors are scalars."""

    axis: int
    size: Size
    scale: Tensor | None = None
    """By default, the ratio of the new size to the old."""
    crop: tuple[Tensor, Tensor] | None = None
    """The start and the end for "tf_crop_and_resize", as fractions of the axis."""
    ratio: Ratio | None = None
    """The `scale` as a ratio of integers, if it is one."""


def _size_of(value: Expr) -> Size:
    """A computed number as a size, rounded down."""
    tensor = tabulate((), lambda: expr.cast(value, INT64))
    return (known.known_sizes(tensor) or build.bind_sizes(tensor))[0]


def _exact(scale: Tensor) -> Fraction | None:
    value = known.known_array(scale)
    if value is not None and not 0 < value.item() < math.inf:
        raise InputError(f"a scale must be positive, not {value.item()}")
    return None if value is None else Fraction(value.item())


def _ratio(numerator: Size, denominator: Size) -> Ratio:
    return expr.size_value(numerator), expr.size_value(denominator)


def stretch_by(x: Tensor, axis: int, scale: Tensor) -> Stretch:
    scale, extent = scale.astype(FLOAT32), x.shape[axis]
    ratio = _exact(scale)
    if ratio is None:
        require_all(apply("lt", 0, scale), "a scale must be positive")
    elif ratio.denominator <= _EXACT_DENOMINATOR:
        size = extent * ratio.numerator // ratio.denominator
        return Stretch(axis, size, scale, ratio=_ratio(ratio.numerator, ratio.denominator))
    return Stretch(axis, _size_of(scale[()] * extent), scale)


def stretch_evenly(
    x: Tensor, axes: Sequence[int], bounds: Sequence[Size], pick: Literal["min", "max"]
) -> list[Stretch]:
    """One scale for all axes: the largest that stays within the bounds, or the least to cover."""

    def picked(a: Ratio, b: Ratio) -> Ratio:
        less = call("lt", a[0] * b[1], b[0] * a[1])
        a, b = (a, b) if pick == "min" else (b, a)
        return expr.where(less, a[0], b[0]), expr.where(less, a[1], b[1])

    p, q = functools.reduce(picked, map(_ratio, bounds, (x.shape[axis] for axis in axes)))
    scale = tabulate((), lambda: expr.cast(p, FLOAT32) / expr.cast(q, FLOAT32))
    rounded = ((2 * p * x.shape[axis] + q) / (2 * q) for axis in axes)
    pairs = zip(axes, map(_size_of, rounded), strict=True)
    return [Stretch(axis, size, scale, ratio=(p, q)) for axis, size in pairs]


def _scale(stretch: Stretch, extent: Size, dtype: DType) -> Expr:
    if stretch.scale is None:
        return expr.size_value(stretch.size, dtype) / extent
    return expr.cast(stretch.scale[()], dtype)


def _coordinate(alignment: Alignment, stretch: Stretch, extent: Size, i: Expr) -> Expr:
    """The source coordinate of output element `i`."""
    scale = _scale(stretch, extent, i.dtype)
    old, new = (expr.size_value(size, i.dtype) for size in (extent, stretch.size))
    several, centred = call("lt", 1, new), (i + 0.5) / scale
    match alignment:
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return centred
        case "pytorch_half_pixel":
            return expr.where(several, centred - 0.5, 0)
        case "half_pixel_symmetric" if stretch.scale is not None:
            return (old - 1) / 2 + (i - (new - 1) / 2) / scale
        case "half_pixel" | "half_pixel_symmetric":
            return centred - 0.5
        case "align_corners":
            return expr.where(several, i * (old - 1) / (new - 1), 0)
        case "tf_crop_and_resize":
            assert stretch.crop is not None
            start, end = (expr.cast(bound[()], i.dtype) for bound in stretch.crop)
            spread = start * (old - 1) + i * (end - start) * (old - 1) / (new - 1)
            return expr.where(several, spread, (start + end) * 0.5 * (old - 1))


def _coordinates(alignment: Alignment, stretch: Stretch, extent: Size, dtype: DType) -> Tensor:
    return tabulate(
        [stretch.size], lambda i: _coordinate(alignment, stretch, extent, expr.size_value(i, dtype))
    )


def _whole_factor(stretch: Stretch, extent: Size) -> int | None:
    factor = sizes.exact_quotient(stretch.size, extent)
    agrees = stretch.scale is None or _exact(stretch.scale) == factor
    return factor if isinstance(factor, int) and factor > 0 and agrees else None


def _repeat_offset(how: Interpolation, factor: int) -> int | None:
    """The number for which result `i` is the element `(i + offset) // factor`, if there is one."""
    if how.alignment in ("align_corners", "tf_crop_and_resize"):
        return None
    shift = {"asymmetric": 0, "tf_half_pixel_for_nn": 0.5}.get(how.alignment, (1 - factor) / 2)
    half = factor / 2 if how.rounding.startswith("round") else 0
    if how.rounding in ("floor", "round_prefer_ceil", "ceil_if_shrinking"):
        return math.floor(shift + half)
    return math.ceil(shift - half) + factor - 1


def _exact_position(how: Interpolation, scale: Ratio, old: Size, new: Size, i: Expr) -> Expr:
    """`_coordinate`, rounded. It is `twice / (2 * p)`, or 0 where that is negative."""
    p, q = scale
    shrinks = call("lt", p, q)
    match how.alignment:
        case "asymmetric":
            twice = 2 * i * q
        case "tf_half_pixel_for_nn":
            twice = (2 * i + 1) * q
        case "half_pixel_symmetric":
            twice = p * (old - 1) + (2 * i - (new - 1)) * q
        case "align_corners":
            twice, p = 2 * i * (old - 1), expr.size_value(sizes.maximum(new - 1, 1))
        case "pytorch_half_pixel":
            twice = expr.where(call("lt", 1, new), (2 * i + 1) * q - p, 0)
        case _:
            twice = (2 * i + 1) * q - p
    carry = {
        "floor": expr.size_value(0),
        "ceil": 2 * p - 1,
        "round_prefer_floor": p - 1,
        "round_prefer_ceil": p,
        "ceil_if_shrinking": expr.where(shrinks, 2 * p - 1, 0),
    }
    # Fusion takes size arithmetic to cost nothing, and would repeat this division per element.
    dividend = expr.cast(call("max", twice + carry[how.rounding], 0), UINT64)
    return expr.cast(dividend / expr.cast(2 * p, UINT64), INT64)


def _nearest_positions(how: Interpolation, stretch: Stretch, extent: Size) -> Tensor:
    by_sizes = stretch.scale is None or how.alignment == "align_corners"
    scale = _ratio(stretch.size, extent) if by_sizes else stretch.ratio
    if scale is not None and stretch.crop is None:
        position = functools.partial(_exact_position, how, scale, extent, stretch.size)
        return tabulate([stretch.size], lambda i: position(expr.size_value(i)))
    at = _coordinates(how.alignment, stretch, extent, FLOAT32)
    half = 0.5 if how.rounding.startswith("round") else 0
    down, up = apply("floor", at + half), apply("ceil", at - half)
    if how.rounding == "ceil_if_shrinking":
        shrinks = call("lt", _scale(stretch, extent, FLOAT32), 1)
        return tabulate(at.shape, lambda i: expr.where(shrinks, up[i], down[i])).astype(INT64)
    return (down if how.rounding in ("floor", "round_prefer_ceil") else up).astype(INT64)


def _nearest(x: Tensor, stretch: Stretch, how: Interpolation) -> Tensor:
    axis, extent = stretch.axis, x.shape[stretch.axis]
    factor = _whole_factor(stretch, extent)
    offset = None if factor is None else _repeat_offset(how, factor)

    def source(i: Size) -> Size:
        if factor is None or offset is None:
            return build.clamped_index(_nearest_positions(how, stretch, extent)[i], extent)
        if offset == 0:
            return i // factor
        return sizes.minimum(sizes.maximum((i + offset) // factor, 0), extent - 1)

    shape = replaced(x.shape, axis, stretch.size)
    return tabulate(shape, lambda *at: x[replaced(at, axis, source(at[axis]))])


def filter_weight(how: Interpolation, offset: Expr) -> Expr:
    d, a = call("abs", offset), how.cubic_slope
    if how.filter == "linear":
        return call("max", 1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return expr.where(call("le", d, 1), near, expr.where(call("lt", d, 2), far, 0))


def _taps(how: Interpolation, stretch: Stretch, extent: Size, real: DType) -> tuple[Tensor, Tensor]:
    """For each result, the position of its first tap and the weights of all its taps."""
    at = _coordinates(how.alignment, stretch, extent, real)
    squeeze = (
        call("min", _scale(stretch, extent, real), 1) if how.antialias else expr.const(1, real)
    )
    radius = FILTER_RADIUS[how.filter] / squeeze
    count = _size_of(expr.where(call("lt", 0, squeeze), call("ceil", 2 * radius), 0))
    first = tabulate(at.shape, lambda i: expr.cast(call("floor", at[i] - radius) + 1, INT64))

    def weight(i: Size, tap: Size) -> Expr:
        position = first[i] + tap
        value = filter_weight(how, (expr.cast(position, real) - at[i]) * squeeze)
        inside = call("and", call("le", 0, position), call("lt", position, extent))
        return expr.where(inside, value, 0) if how.exclude_outside else value

    weights = tabulate([stretch.size, count], weight)
    if how.antialias or how.exclude_outside:
        total = reduce("add", weights, [1], keepdims=True)
        weights = weights / where(apply("eq", total, 0), 1, total)
    return first, weights


def _filtered(x: Tensor, stretch: Stretch, how: Interpolation) -> Tensor:
    axis, extent = stretch.axis, x.shape[stretch.axis]
    first, weights = _taps(how, stretch, extent, x.dtype)

    def term(at: Shape, tap: Size) -> Expr:
        source = build.clamped_index(first[at[axis]] + tap, extent)
        return x[replaced(at, axis, source)] * weights[at[axis], tap]

    shape, count = replaced(x.shape, axis, stretch.size), weights.shape[1]
    if how.antialias or not isinstance(count, int):
        return build.reduce("add", shape, [count], lambda at, point: term(at, point[0]))
    return tabulate(shape, lambda *at: sum((term(at, k) for k in range(1, count)), term(at, 0)))


def _filled_outside(x: Tensor, stretch: Stretch, extent: Size, how: Interpolation) -> Tensor:
    at = _coordinates(how.alignment, stretch, extent, FLOAT32)
    outside = apply("or", apply("lt", at, 0), apply("lt", extent - 1, at))
    return where(outside.reshape([at.size, *[1] * (x.rank - 1 - stretch.axis)]), how.fill, x)


def interpolate(x: Tensor, stretches: Sequence[Stretch], how: Interpolation) -> Tensor:
    """Resize some axes. Results are rounded if `x` holds integers."""
    changed = [s for s in stretches if s.crop or _whole_factor(s, x.shape[s.axis]) != 1]
    blends = bool(changed) and how.filter != "nearest"
    result = x.astype(real_type(x.dtype)) if blends else x
    for stretch in changed:
        needed = sizes.minimum(stretch.size, 1)
        scope.require_at_most(needed, x.shape[stretch.axis], "an empty axis cannot be enlarged")
        result = (_filtered if blends else _nearest)(result, stretch, how)
    for stretch in (s for s in changed if s.crop):
        result = _filled_outside(result, stretch, x.shape[stretch.axis], how)
    return rounded_to(result, x.dtype)
