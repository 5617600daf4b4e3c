"""Operators that depend on the order along an axis."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.frontends.common.arguments import ints_argument, size_argument
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor, constant


@converts("CumSum", since=11)
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = ints_argument(ops.as_scalar(axis, "axis"), "axis")
    return ops.cumulative("add", x, along, bool(exclusive), bool(reverse))


@converts("CumProd", since=26)
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = ints_argument(ops.as_scalar(axis, "axis"), "axis")
    return ops.cumulative("mul", x, along, bool(exclusive), bool(reverse))


@converts("TopK")
def top_k_with_attribute(x: Tensor, *, k: int, axis: int = -1) -> Sequence[Tensor]:
    return ops.top_k(x, k, axis)


@converts("TopK", since=10)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Tensor]:
    """Unsorted results may come in any order, so they come sorted."""
    return ops.top_k(x, size_argument(k, "K"), axis, bool(largest))


@converts("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Sequence[Tensor]:
    return ops.unique(x.reshape([x.size]) if axis is None else x, axis or 0, bool(sorted))


@converts("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    return ops.non_max_suppression(
        boxes,
        scores,
        ops.as_scalar(most or constant(0), "max_output_boxes_per_class"),
        ops.as_scalar(most_overlap or constant(0, boxes.dtype), "iou_threshold"),
        least_score and ops.as_scalar(least_score, "score_threshold"),
        bool(center_point_box),
    )
