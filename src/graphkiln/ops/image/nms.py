"""Non-maximum suppression."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.primitives import Nms
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.creation import full
from graphkiln.ops.elementwise import clip
from graphkiln.ops.indexing.gather_scatter import nonzero
from graphkiln.ops.precision import real_type
from graphkiln.ops.run_time import read_sizes


def box_corners(box: Sequence[Expr], centered: bool) -> tuple[Expr, ...]:
    """The two least coordinates of a box, then the two greatest."""
    pairs = list(zip(box[:2], box[2:], strict=True))
    if centered:
        return (*(a - b / 2 for a, b in pairs), *(a + b / 2 for a, b in pairs))
    return tuple(expr.call(extreme, a, b) for extreme in ("min", "max") for a, b in pairs)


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
    scope.require_equal(boxes.shape[2], 4, "a box must have four coordinates")
    count = scores.shape[2]
    scope.require_at_most(count, sizes.MAX_AXIS, "cannot choose among ", count, " boxes")
    if scores.size == 0:
        return full((0, 3), 0, INT64)
    real, scores = real_type(boxes.dtype), scores.astype(real_type(scores.dtype))
    image, _, box = scores.indices
    op = Nms(
        scores,
        box_corners([expr.cast(boxes[image, box, k], real) for k in range(4)], centered),
        expr.cast(most_overlap[()], real),
        None if least_score is None else expr.cast(least_score[()], scores.dtype),
    )
    (room,) = read_sizes(clip(most.astype(INT64), 0, sizes.MAX_AXIS))
    taken = Tensor(op, (*scores.shape[:2], sizes.minimum(room, count)), INT32)
    found = nonzero(apply("le", 0, taken))

    def entry(row: Size, column: Size) -> Expr:
        at = [build.clamped_index(found[k, row], n) for k, n in enumerate(taken.shape)]
        return expr.where(
            expr.call("lt", column, 2), found[column, row], expr.cast(taken[at], INT64)
        )

    return tabulate((found.shape[1], 3), entry)
