"""Soft non-maximum suppression: a box that is taken lowers the scores of those that it overlaps."""

import math
from collections.abc import Sequence

from graphkiln.ir import build, control, expr, scope
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.creation import arange, full
from graphkiln.ops.elementwise import where
from graphkiln.ops.image.nms import box_corners, box_iou
from graphkiln.ops.reductions import reduce


def soft_nms(
    boxes: Tensor, scores: Tensor, most: Tensor, least_score: Tensor, sigma: Tensor
) -> list[Tensor]:
    """The positions taken from [boxes, 4] and [boxes], and the score that each had by then."""
    count = scope.require_equal(scores.shape[0], boxes.shape[0], "every box needs a score")
    if count == 0:
        return [full([0], 0, INT64), scores]
    scope.require_equal(boxes.shape[1], 4, "a box must have four coordinates")

    def above(x: Tensor) -> Tensor:
        return where(apply("lt", least_score, x), x, -math.inf)

    def any_left(x: Tensor) -> Tensor:
        return apply("lt", -math.inf, reduce("max", x, [0]))

    def step(_: Tensor, carried: Sequence[Tensor]) -> control.Step:
        (left,) = carried
        top = reduce("max", left, [0])
        best = reduce("min", where(apply("eq", left, top), arange(0, count), count), [0])

        def lowered(n: Size) -> Expr:
            taken = build.clamped_index(best[()], count)
            pair = ([boxes[i, k] for k in range(4)] for i in (taken, n))
            overlap = box_iou(*(box_corners(box, centered=False) for box in pair))
            weight = expr.call("exp", overlap * overlap * (-0.5 / sigma[()]))
            score = expr.where(expr.call("lt", 0, overlap), left[n] * weight, left[n])
            return expr.where(expr.call("eq", best[()], n), -math.inf, score)

        left = above(tabulate([count], lowered))
        return any_left(left), [left], [best, top]

    return control.loop(most, any_left(above(scores)), [above(scores)], step)[1:]
