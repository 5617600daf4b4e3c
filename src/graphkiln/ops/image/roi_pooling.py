"""Pooling of boxes in [batch, channels, height, width] images, each into a fixed grid of bins."""

from collections.abc import Callable, Sequence
from typing import Literal

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope
from graphkiln.ir.addressing import indices_of
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.primitives import RoiPool
from graphkiln.ir.rewrite import FIRST_FOLD_VARIABLE
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, elementwise, tabulate
from graphkiln.ops.creation import full
from graphkiln.ops.elementwise import clip
from graphkiln.ops.precision import real_type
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
    for extent in x.shape[2:]:
        scope.require_at_most(1, extent, "an empty image cannot be pooled")
    return [narrow(boxes.astype(real_type(boxes.dtype)), 1, side, 1) for side in range(4)]


def _most(counts: Tensor) -> Size:
    return build.bind_sizes(clip(reduce("max", counts, [0, 1]), 0))[0]


def _pooled(
    combine: Literal["add", "max"],
    x: Tensor,
    images: Tensor,
    bins: Sequence[int],
    counts: Sequence[Tensor],
    limits: Sequence[Size],
    tap: Callable[[int, Size, Size, Expr], tuple[Expr, Expr]],
) -> Tensor:
    """`counts` says, for rows and for columns, how many taps each [box, bin] has, up to `limits`.

    `tap` takes the axis, the box, the bin and the tap's number. It gives a position and a weight.
    """
    image = x.astype(real_type(x.dtype)).transpose((0, 2, 3, 1))
    shape = (counts[0].shape[0], *bins, x.shape[1])
    (box, *own, _), taps = indices_of(shape), indices_of(limits, FIRST_FOLD_VARIABLE)
    owners = elementwise(lambda n: expr.size_value(build.checked_index(n, x.shape[0])), images)
    listed = [tap(k, box, own[k], expr.size_value(taps[k], INT32)) for k in range(2)]
    last = (expr.size_value(extent - 1, INT32) for extent in x.shape[2:])
    op = RoiPool(
        image,
        owners[box],
        taps,
        tuple(count[box, i] for count, i in zip(counts, own, strict=True)),
        tuple(
            call("min", expr.cast(at, INT32), n) for (at, _), n in zip(listed, last, strict=True)
        ),
        tuple(expr.cast(weight, image.dtype) for _, weight in listed),
        combine,
    )
    return Tensor(op, shape, image.dtype).transpose((0, 3, 1, 2)).astype(x.dtype)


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
    starts, steps, counts = sides[1::-1], [], []
    for axis, end in enumerate(sides[:1:-1]):
        steps.append(step := clip(end - starts[axis], None if half_pixel else 1) / bins[axis])
        # Each sample has two taps.
        spanned = clip((apply("ceil", step) * 2).astype(INT64), 0)
        counts.append(full(step.shape, 2 * points, INT64) if points else spanned)

    def tap(axis: int, box: Size, i: Size, number: Expr) -> tuple[Expr, Expr]:
        step, extent = steps[axis][box, 0], x.shape[2 + axis]
        samples = expr.cast(counts[axis][box, 0], step.dtype) / 2
        sample, side = (expr.cast(call(part, number, 1), step.dtype) for part in ("shr", "and"))
        at = starts[axis][box, 0] + step * i + (sample + 0.5) * step / samples
        # Points up to one element outside the image still read its border.
        near = call("and", call("le", -1, at), call("le", at, extent))
        at = call("min", call("max", at, 0), extent - 1)
        position = call("floor", at) + side
        weight = 1 - call("abs", position - at)
        return expr.where(near, position, -1), weight / samples if combine == "add" else weight

    limits = [2 * points or _most(count) for count in counts]
    return _pooled(combine, x, images, bins, counts, limits, tap)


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
        start, end = sides[1 - axis], sides[3 - axis]
        step = clip(end - start + 1, 1) / bins[axis]
        number = tabulate([bins[axis]], expr.size_value).astype(step.dtype)
        low, high = apply("floor", number * step), apply("ceil", (number + 1) * step)
        first, stop = (clip((start + edge).astype(INT64), 0, extent) for edge in (low, high))
        firsts.append(first)
        counts.append(clip(stop - first, 0))

    def tap(axis: int, box: Size, i: Size, number: Expr) -> tuple[Expr, Expr]:
        return expr.cast(firsts[axis][box, i], INT32) + number, expr.const(1, INT32)

    return _pooled("max", x, images, bins, counts, [_most(count) for count in counts], tap)
