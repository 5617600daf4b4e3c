"""Reading an axis at positions that lie between its elements.

Positions are given as float32 tensors, so that a front end can round them exactly as its framework
does. Where sizes are fixed, positions and weights fold to small tables.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from graphkiln.ir import build, expr, scope
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, elementwise, tabulate
from graphkiln.ops.creation import arange
from graphkiln.ops.elementwise import clip, where
from graphkiln.ops.image.resize import Interpolation, filter_weight
from graphkiln.ops.reductions import reduce
from graphkiln.ops.run_time import read_sizes
from graphkiln.ops.views import replaced, split, unsqueeze


@dataclass(frozen=True)
class Filter:
    radius: float
    weight: Callable[[Expr], Expr]
    """At a distance from 0 to the radius."""


def _lanczos(radius: int, d: Expr) -> Expr:
    angle = d * math.pi
    ripple = call("sin", angle) * call("sin", angle / radius) * radius / (angle * angle)
    return expr.where(call("le", d, 1e-3), 1, ripple)


def _mitchell(d: Expr) -> Expr:
    near = (d * (7 / 6) - 2) * d * d + 8 / 9
    return expr.where(call("lt", d, 1), near, ((d * (-7 / 18) + 2) * d - 10 / 3) * d + 16 / 9)


KERNELS = {
    **{f"lanczos{radius}": Filter(radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": Filter(1.5, lambda d: expr.where(call("lt", d, 1.5), call("exp", d * d * -2), 0)),
    "box": Filter(1, lambda d: (call("sign", 0.5 - d) + 1) / 2),
    "triangle": Filter(1, partial(filter_weight, Interpolation("linear"))),
    "keyscubic": Filter(2, partial(filter_weight, Interpolation("cubic", cubic_slope=-0.5))),
    "mitchellcubic": Filter(2, _mitchell),
}


def round_half_up(x: Tensor) -> Tensor:
    whole = apply("floor", x)
    return where(apply("lt", x - whole, 0.5), whole, whole + 1)


def _at(x: Tensor, at: Shape, axis: int, position: Expr) -> Expr:
    """Positions outside the axis read its ends."""
    return x[replaced(at, axis, build.clamped_index(position, x.shape[axis]))]


def pick(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    shape = replaced(x.shape, axis, positions.size)
    return tabulate(shape, lambda *at: _at(x, at, axis, positions[at[axis]]))


def _mix(a: Expr, b: Expr, share: Expr) -> Expr:
    return a + (b - a) * share


def _neighbours(positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The elements before and after each position, and the later one's share."""
    before = apply("floor", positions)
    return before.astype(INT64), apply("ceil", positions).astype(INT64), positions - before


def linear(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    *ends, share = _neighbours(positions)

    def element(*at: Size) -> Expr:
        a, b = (_at(x, at, axis, end[at[axis]]) for end in ends)
        return _mix(a, b, share[at[axis]])

    return tabulate(replaced(x.shape, axis, positions.size), element)


def _taps(first: Tensor, count: Size) -> Tensor:
    """[results, count]: the positions that each result reads, as floats."""
    return unsqueeze(first, [1]) + arange(0, count, 1, FLOAT32)


def _blend(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    places = taps.astype(INT64)

    def term(at: Shape, tap: Shape) -> Expr:
        weight = weights[at[axis], tap[0]]
        value = _at(x, at, axis, places[at[axis], tap[0]]) * weight
        # A tap that does not count must not spread an infinity.
        return expr.where(call("eq", weight, 0), 0, value)

    return build.reduce("add", replaced(x.shape, axis, taps.shape[0]), taps.shape[1:], term)


def _shared_inside(weights: Tensor, taps: Tensor, extent: Size) -> Tensor:
    """Taps outside the axis give their weight to those inside it."""
    weights = where(apply("and", apply("le", 0, taps), apply("lt", taps, extent)), weights, 0)
    total = reduce("add", weights, [1], keepdims=True)
    return where(apply("eq", total, 0), 0, weights / total)


def cubic(x: Tensor, axis: int, positions: Tensor, slope: float, exclude_outside: bool) -> Tensor:
    taps, how = _taps(apply("floor", positions) - 1, 4), Interpolation("cubic", cubic_slope=slope)
    weights = elementwise(partial(filter_weight, how), taps - unsqueeze(positions, [1]))
    weights = _shared_inside(weights, taps, x.shape[axis]) if exclude_outside else weights
    return _blend(x, axis, taps, weights)


def by_area(x: Tensor, axis: int, length: Size, step: Tensor) -> Tensor:
    """Each result is the mean over a stretch of `step` elements."""
    start, end = (arange(k, length + k, 1, FLOAT32) * step for k in range(2))
    taps = _taps(apply("floor", start), read_sizes(apply("ceil", step) + 1)[0])
    covered = clip(unsqueeze(end, [1]) - taps, 0, 1) - clip(unsqueeze(start, [1]) - taps, 0, 1)
    return _blend(x, axis, taps, covered / step)


def filtered(x: Tensor, axis: int, centres: Tensor, kernel: Filter, spread: Tensor) -> Tensor:
    """Here element i covers i to i + 1. A centre outside the axis gives 0."""
    extent, reach = x.shape[axis], spread * kernel.radius
    count = read_sizes(apply("ceil", reach) * 2 + 1)[0]
    taps, centres = _taps(apply("ceil", centres - reach - 0.5), count), unsqueeze(centres, [1])
    distance = apply("abs", (taps + 0.5 - centres) * (1 / spread))
    weights = where(apply("le", distance, kernel.radius), elementwise(kernel.weight, distance), 0)
    inside = apply("and", apply("le", 0, centres), apply("le", centres, extent))
    return _blend(x, axis, taps, where(inside, _shared_inside(weights, taps, extent), 0))


def _crop_positions(start: Tensor, end: Tensor, extent: Size, length: Size) -> Tensor:
    """[boxes, length], from the ends of each box as fractions of the axis."""
    step = (end - start) * (extent - 1) / (length - 1)
    spread = start * (extent - 1) + arange(0, length, 1, FLOAT32) * step
    several = apply("lt", 1, tabulate((), lambda: expr.size_value(length)))
    return where(several, spread, (start + end) * 0.5 * (extent - 1))


def crops(
    images: Tensor, boxes: Tensor, owners: Tensor, size: tuple[Size, Size], blend: bool, fill: float
) -> Tensor:
    """Boxes (top, left, bottom, right) of [images, height, width, channels], at one size."""
    count, height, width, channels = images.shape
    scope.require_equal(owners.size, boxes.shape[0], "every box must name its image")
    top, left, bottom, right = split(boxes, 1, [1] * 4)
    ys, xs = (
        _crop_positions(top, bottom, height, size[0]),
        _crop_positions(left, right, width, size[1]),
    )
    (*rows, down), (*columns, across) = (
        _neighbours(p if blend else round_half_up(p)) for p in (ys, xs)
    )
    visible = [
        apply("and", apply("le", 0, p), apply("le", p, n - 1))
        for p, n in ((ys, height), (xs, width))
    ]

    def element(box: Size, i: Size, j: Size, channel: Size) -> Expr:
        image = build.checked_index(owners[box], count, from_end=False)

        def line(row: Tensor) -> Expr:
            y = build.clamped_index(row[box, i], height)
            a, b = (_at(images, (image, y, 0, channel), 2, column[box, j]) for column in columns)
            return _mix(a, b, across[box, j]) if blend else a

        value = _mix(line(rows[0]), line(rows[1]), down[box, i]) if blend else line(rows[0])
        return expr.where(call("and", visible[0][box, i], visible[1][box, j]), value, fill)

    return tabulate((boxes.shape[0], *size, channels), element)
