"""Reading an image at points that come from data.

Positions and weights are tensors of their own, without a channel axis, so that all channels can
share them.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import FLOAT64, INT64
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, elementwise, tabulate
from graphkiln.ops.elementwise import clip
from graphkiln.ops.image.resize import FILTER_RADIUS, Filter, Interpolation, filter_weight
from graphkiln.ops.nn.convolution import conv, require_fit
from graphkiln.ops.nn.windows import Window
from graphkiln.ops.precision import real_type, rounded_to, widened
from graphkiln.ops.views import narrow, require_shape

Border = Literal["zeros", "border", "reflection"]


@dataclass(frozen=True)
class Tap:
    """For every point, one of its neighbours along one axis."""

    position: Tensor
    weight: Tensor | None
    inside: Tensor | None
    """Where this is false, the neighbour counts as zero."""


def _reflected(at: Expr, extent: Size, align_corners: bool) -> Expr:
    """Mirror a coordinate at the outermost centres, or else edges, until it lies between them."""
    low = 0 if align_corners else -0.5
    period = 2 * (expr.size_value(extent, at.dtype) - int(align_corners))
    distance = call("abs", at - low)
    phase = distance - period * call("floor", distance / call("max", period, 1))
    return call("min", phase, period - phase) + low


def taps_around(
    at: Tensor, extent: Size, filter: Filter, border: Border, align_corners: bool = False
) -> list[Tap]:
    """The neighbours of coordinates that count elements from the centre of the first."""
    scope.require_at_most(1, extent, "an empty image cannot be sampled")

    def mirrored(x: Tensor) -> Tensor:
        return elementwise(lambda v: _reflected(v, extent, align_corners), x)

    def tap(position: Tensor) -> Tap:
        how = Interpolation(filter)
        weight = elementwise(lambda a, b: filter_weight(how, a - b), position, at)
        inside = apply("and", apply("le", 0, position), apply("lt", position, extent))
        position = mirrored(position) if (border, filter) == ("reflection", "cubic") else position
        return Tap(
            position.astype(INT64),
            None if filter == "nearest" else weight,
            inside if border == "zeros" else None,
        )

    if border != "zeros" and filter != "cubic":
        at = mirrored(at) if border == "reflection" else clip(at, 0, extent - 1)
    if filter == "nearest":
        return [tap(apply("round", at))]
    radius, floor = FILTER_RADIUS[filter], apply("floor", at)
    return [tap(floor + step) for step in range(1 - radius, radius + 1)]


def weighted_neighbours(
    x: Tensor, plane: Shape, axes: Sequence[Sequence[Tap]], points: Sequence[Shape]
) -> list[Expr]:
    """The terms of one sample of `x[*plane]`. `points` indexes the taps of each spatial axis."""

    def term(taps: Sequence[Tap]) -> Expr:
        chosen = list(zip(taps, points, strict=True))
        positions = (tap.position[at] for tap, at in chosen)
        value = x[*plane, *map(build.clamped_index, positions, x.shape[2:])]
        if weights := [tap.weight[at] for tap, at in chosen if tap.weight is not None]:
            value = value * expr.cast(functools.reduce(operator.mul, weights), value.dtype)
        if inside := [tap.inside[at] for tap, at in chosen if tap.inside is not None]:
            value = expr.where(functools.reduce(functools.partial(call, "and"), inside), value, 0)
        return value

    return [term(taps) for taps in itertools.product(*axes)]


def grid_sample(
    x: Tensor, grid: Tensor, filter: Filter, border: Border, align_corners: bool
) -> Tensor:
    """Read [N, C, *spatial] at the points [N, *result, rank], which list the last axis first."""
    spatial = x.shape[2:]
    if grid.rank != x.rank or x.rank < 3:
        raise InputError(f"a grid of shape {grid.shape} does not fit an image of shape {x.shape}")
    scope.require_equal(grid.shape[-1], len(spatial), "a point needs one coordinate for each axis")
    batch = scope.require_equal(x.shape[0], grid.shape[0], "there must be a grid for each image")
    values = x if filter == "nearest" else x.astype(real_type(x.dtype))
    points = grid.astype(FLOAT64 if values.dtype == FLOAT64 else real_type(grid.dtype))
    axes = []
    for axis, extent in enumerate(spatial):
        unit = narrow(points, x.rank - 1, len(spatial) - 1 - axis, 1) + 1
        at = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        axes.append(taps_around(at, extent, filter, border, align_corners))

    def sample(n: Size, channel: Size, *at: Size) -> Expr:
        terms = weighted_neighbours(values, (n, channel), axes, [(n, *at, 0)] * len(axes))
        return functools.reduce(operator.add, terms)

    return rounded_to(tabulate([batch, x.shape[1], *grid.shape[1:-1]], sample), x.dtype)


def affine_grid(matrices: Tensor, spatial: Sequence[Size], align_corners: bool) -> Tensor:
    """The points for `grid_sample` to which [N, rank, rank + 1] matrices move a regular grid."""
    rank, values = len(spatial), widened(matrices)
    if matrices.rank != 3:
        raise InputError(f"expected a batch of matrices, but the shape is {matrices.shape}")
    for found, wanted in zip(matrices.shape[1:], (rank, rank + 1), strict=True):
        scope.require_equal(found, wanted, f"{rank} axes need {rank} by {rank + 1} matrices")

    def point(n: Size, *at: Size) -> Expr:
        result = values[n, at[-1], rank]
        for axis, extent in enumerate(spatial):
            span = sizes.maximum(extent - 1, 1) if align_corners else extent
            coordinate = expr.size_value(2 * at[axis] + 1 - extent, values.dtype) / span
            result = result + values[n, at[-1], rank - 1 - axis] * coordinate
        return result

    shape = (matrices.shape[0], *require_shape(spatial), rank)
    return tabulate(shape, point).astype(matrices.dtype)


def _per_tap(name: str, x: Tensor, batch: Size, layout: Shape, counts: Shape) -> Tensor:
    """[batch, *layout, *counts], from a tensor whose channels run over `layout`."""
    shape = (batch, sizes.product(layout), *counts)
    if x.rank != len(shape):
        raise InputError(f"the {name} must have the shape {shape}, not {x.shape}")
    for found, wanted in zip(x.shape, shape, strict=True):
        scope.require_equal(found, wanted, f"the {name} do not fit the convolution")
    return widened(x).reshape((batch, *layout, *counts))


def deformable_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    factors: Tensor | None,
    windows: Sequence[Window],
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """A convolution whose taps are moved by `offsets`, and scaled by `factors`.

    The channels of `offsets` run over offset group, tap and axis; those of `factors` over the first
    two. The samples of all taps become the channels of a pointwise convolution.
    """
    require_fit(x, weights, windows)
    (batch, _, *spatial), rank = x.shape, len(windows)
    filters, depth, *window = weights.shape
    channels = scope.require_equal(x.shape[1], depth * groups, "the channels must agree")
    if offset_groups < 1 or channels % offset_groups != 0:
        raise InputError(f"{channels} channels do not make {offset_groups} offset groups")
    counts, taps = tuple(map(Window.count, windows, spatial)), sizes.product(window)
    moves = _per_tap("offsets", offsets, batch, (offset_groups, taps, rank), counts)
    scales = factors and _per_tap("factors", factors, batch, (offset_groups, taps), counts)

    def coordinate(axis: int, n: Size, group: Size, tap: Size, *at: Size) -> Expr:
        regular = windows[axis].position(at[axis], unflatten(tap, window)[axis])
        return moves[n, group, tap, axis, *at] + regular

    shape, values = (batch, offset_groups, taps, *counts), widened(x)
    axes = [
        taps_around(tabulate(shape, functools.partial(coordinate, axis)), extent, "linear", "zeros")
        for axis, extent in enumerate(spatial)
    ]

    def sample(n: Size, group: Size, tap: Size, member: Size, *at: Size) -> Expr:
        channel = group * depth + member
        point = (n, channel // (channels // offset_groups), tap, *at)
        terms = weighted_neighbours(values, (n, channel), axes, [point] * rank)
        return functools.reduce(operator.add, terms) * (1 if scales is None else scales[point])

    columns = tabulate((batch, groups, taps, depth, *counts), sample)
    columns = columns.reshape((batch, taps * channels, *counts))
    pointwise = weights.transpose([0, *range(2, x.rank), 1])
    pointwise = pointwise.reshape((filters, taps * depth, *[1] * rank))
    return conv(columns, pointwise, bias, [Window(1)] * rank, groups).astype(x.dtype)
