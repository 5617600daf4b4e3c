"""Non-maximum suppression, as a loop that takes one box for every image and class at a time."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, control, expr, scope
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.creation import arange, full
from graphkiln.ops.indexing.gather_scatter import gather_elements, gather_nd, nonzero
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import concat, narrow, split, unsqueeze


def box_corners(boxes: Tensor, centered: bool) -> Tensor:
    """The two least coordinates of each box, then the two greatest."""
    first, second = split(boxes, 2, (2, 2))
    if centered:
        return concat([first - second / 2, first + second / 2], 2)
    return concat([apply("min", first, second), apply("max", first, second)], 2)


def box_iou(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Intersection over union, which is NaN for two boxes without area."""
    height, width = (
        expr.call("max", expr.call("min", a[k + 2], b[k + 2]) - expr.call("max", a[k], b[k]), 0)
        for k in range(2)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None,
    centered: bool,
) -> Tensor:
    """Rows of (image, class, box), from [images, boxes, 4] and [images, classes, boxes]."""
    if (boxes.rank, scores.rank) != (3, 3):
        raise InputError(f"boxes and scores need rank 3, but are {boxes.shape} and {scores.shape}")
    for have, want in zip(boxes.shape[:2], scores.shape[::2], strict=True):
        scope.require_equal(have, want, "every box needs a score")
    count, corners = scores.shape[2], box_corners(boxes, centered)
    if scores.size == 0:
        return full((0, 3), 0, INT64)
    order = build.argsort(scores, 2, descending=True)
    ranked = tabulate(
        (4, *scores.shape),
        lambda k, b, c, n: corners[b, build.clamped_index(order[b, c, n], count), k],
    )

    def step(_: Tensor, carried: Sequence[Tensor]) -> control.Step:
        (candidates,) = carried
        places = apply("where", candidates, arange(0, count), count)
        best = reduce("min", places, axes=[2], keepdims=False)

        def stays(b: Size, c: Size, n: Size) -> Expr:
            taken = build.clamped_index(best[b, c], count)
            overlap = box_iou(*([ranked[k, b, c, i] for k in range(4)] for i in (taken, n)))
            apart = expr.call("not", expr.call("lt", most_overlap[()], overlap))
            later = expr.call("lt", best[b, c], n)
            return expr.call("and", candidates[b, c, n], expr.call("and", later, apart))

        left = tabulate(scores.shape, stays)
        return _any(left), [left], [best]

    candidates = full(scores.shape, True, BOOL)
    if least_score is not None:
        candidates = apply("lt", least_score, gather_elements(scores, order, 2))
    _, taken = control.loop(most, _any(candidates), [candidates], step)
    taken = taken.transpose((1, 2, 0))
    found = nonzero(apply("lt", taken, count)).transpose((1, 0))
    owners = narrow(found, 1, 0, 2)
    places = concat([owners, unsqueeze(gather_nd(taken, found), [1])], 1)
    return concat([owners, unsqueeze(gather_nd(order, places), [1])], 1)


def _any(x: Tensor) -> Tensor:
    return reduce("add", x.astype(INT64), axes=range(x.rank), keepdims=False).astype(BOOL)
