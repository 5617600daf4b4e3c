"""Pooling of boxes in [batch, channels, height, width] images, each into a fixed grid of bins."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.elementwise import clip
from graphkiln.ops.image.sampling import Tap, taps_around, weighted_neighbours
from graphkiln.ops.precision import widened
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import narrow


def _sides(x: Tensor, boxes: Tensor, images: Tensor, bins: Sequence[int]) -> list[Tensor]:
    """Left, top, right and bottom, each of the shape [boxes, 1]."""
    if (x.rank, boxes.rank, images.rank) != (4, 2, 1):
        raise InputError(
            "images, boxes and their image numbers need the ranks 4, 2 and 1, "
            f"but have the shapes {x.shape}, {boxes.shape} and {images.shape}"
        )
    if len(bins) != 2 or min(bins) < 1:
        raise InputError(f"the bins need a positive height and width, not {tuple(bins)}")
    scope.require_equal(boxes.shape[1], 4, "a box must have four coordinates")
    scope.require_equal(boxes.shape[0], images.shape[0], "each box must have one image number")
    return [narrow(widened(boxes), 1, side, 1) for side in range(4)]


def _most(counts: Tensor) -> Size:
    return build.bind_sizes(clip(reduce("max", counts, [0, 1]), 0))[0]


def _over_bins(
    combine: Literal["add", "max"],
    shape: Shape,
    counts: Sequence[Tensor],
    limits: Sequence[Size],
    term: Callable[[Shape, Shape], Expr],
) -> Tensor:
    """Combine the points of each bin. An empty bin gives zero.

    `counts` says, for rows and for columns, how many points each [box, bin] has, up to `limits`.
    """

    def at_point(at: Shape, point: Shape) -> Expr:
        axes = zip(counts, limits, at[2:], point, strict=True)
        left = [build.clamped_index(n[at[0], i], most + 1) - 1 - k for n, most, i, k in axes]
        value = term(at, point)
        return expr.guarded(left, value, expr.identity_of(combine, value.dtype))

    def finished(box: Size, channel: Size, row: Size, column: Size) -> Expr:
        count, value = (
            counts[0][box, row] * counts[1][box, column],
            total[box, channel, row, column],
        )
        value = value / expr.cast(count, value.dtype) if combine == "add" else value
        return expr.where(call("eq", count, 0), 0, value)

    total = build.reduce(combine, shape, limits, at_point)
    return tabulate(shape, finished)


def _spread(
    start: Tensor, step: Tensor, count: Tensor, bins: int, limit: Size, extent: Size
) -> list[Tap]:
    """The neighbours of evenly spread points, [boxes, bins, limit]."""

    def coordinate(box: Size, i: Size, k: Size) -> Expr:
        centre = expr.size_value(k, step.dtype) + 0.5
        inner = centre * step[box, 0] / expr.cast(count[box, 0], step.dtype)
        return start[box, 0] + step[box, 0] * i + inner

    at = tabulate((start.shape[0], bins, limit), coordinate)
    # Points up to one element outside the image still read its border.
    near = apply("and", apply("le", -1, at), apply("le", at, extent))
    return [replace(tap, inside=near) for tap in taps_around(at, extent, "linear", "border")]


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    bins: Sequence[int],
    combine: Literal["add", "max"],
    scale: float = 1.0,
    points: int = 0,
    half_pixel: bool = True,
) -> Tensor:
    """The mean of bilinear samples in each bin, or the largest of their weighted neighbours.

    A bin has `points` samples along each axis or, for 0, one for each element that it spans.
    """
    sides = [side * scale - half_pixel / 2 for side in _sides(x, boxes, images, bins)]
    if points < 0:
        raise InputError(f"a bin cannot have {points} sampling points")
    counts, limits, axes, values = [], [], [], widened(x)
    for axis, extent in enumerate(x.shape[2:]):
        start, end = sides[1 - axis], sides[3 - axis]
        step = clip(end - start, None if half_pixel else 1) / bins[axis]
        fixed = tabulate(step.shape, lambda *_: expr.const(points, INT64))
        counts.append(fixed if points else clip(apply("ceil", step).astype(INT64), 0))
        limits.append(points or _most(counts[axis]))
        axes.append(_spread(start, step, counts[axis], bins[axis], limits[axis], extent))

    def sample(at: Shape, point: Shape) -> Expr:
        plane = (build.checked_index(images[at[0]], x.shape[0]), at[1])
        indices = [(at[0], i, k) for i, k in zip(at[2:], point, strict=True)]
        terms = weighted_neighbours(values, plane, axes, indices)
        return functools.reduce(functools.partial(call, combine), terms)

    shape = (boxes.shape[0], x.shape[1], *bins)
    return _over_bins(combine, shape, counts, limits, sample).astype(x.dtype)


def _nearest_whole(x: Tensor) -> Tensor:
    """Halves round away from zero."""
    return apply("trunc", x + apply("sign", x) * 0.5)


def roi_max_pool(
    x: Tensor, boxes: Tensor, images: Tensor, bins: Sequence[int], scale: float = 1.0
) -> Tensor:
    """The largest element that each bin touches. Boxes are rounded, and include both ends."""
    sides = [_nearest_whole(side * scale) for side in _sides(x, boxes, images, bins)]
    firsts, counts = [], []
    for axis, extent in enumerate(x.shape[2:]):
        scope.require_at_most(1, extent, "an empty image cannot be pooled")
        start, end = sides[1 - axis], sides[3 - axis]
        step = clip(end - start + 1, 1) / bins[axis]
        number = tabulate([bins[axis]], expr.size_value).astype(step.dtype)
        low, high = apply("floor", number * step), apply("ceil", (number + 1) * step)
        first, stop = (clip((start + edge).astype(INT64), 0, extent) for edge in (low, high))
        firsts.append(first)
        counts.append(clip(stop - first, 0))

    def element(at: Shape, point: Shape) -> Expr:
        axes = zip(firsts, at[2:], point, x.shape[2:], strict=True)
        position = (build.clamped_index(first[at[0], i] + k, n) for first, i, k, n in axes)
        return x[build.checked_index(images[at[0]], x.shape[0]), at[1], *position]

    shape = (boxes.shape[0], x.shape[1], *bins)
    return _over_bins("max", shape, counts, [_most(count) for count in counts], element)
