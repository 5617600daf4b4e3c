"""Non-max suppression. A box is two opposite corners."""

import math

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import size_argument
from graphkiln.frontends.common.contract import Matrix, Rank3, Rank4, Vector
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.control import choose
from graphkiln.frontends.tensorflow.translation.values import Value, tensors
from graphkiln.ir import scope, sizes
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops.image.soft_nms import soft_nms
from graphkiln.ops.precision import widened


def _real(threshold: Tensor) -> Tensor:
    return ops.as_scalar(threshold, "a threshold").astype(FLOAT32)


@converts("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor | None = None
) -> Tensor:
    if (boxes.rank, scores.rank) != (2, 1):
        raise InputError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    found = ops.non_max_suppression(
        ops.unsqueeze(widened(boxes), [0]),
        ops.unsqueeze(widened(scores), [0, 1]),
        ops.as_scalar(most, "max_output_size"),
        _real(overlap),
        _real(least or constant(-math.inf)),
        centered=False,
    )
    return ops.gather(found, constant(2), 1).astype(INT32)


@converts("NonMaxSuppression")
def suppress_with_attribute(
    boxes: Tensor, scores: Tensor, most: Tensor, *, iou_threshold: float = 0.5
) -> Tensor:
    return suppress(boxes, scores, most, constant(iou_threshold))


def _filled_up(x: Tensor, length: Size, axis: int = 0) -> Tensor:
    padding = [(0, length - n if k == axis else 0) for k, n in enumerate(x.shape)]
    return ops.narrow(ops.pad(x, padding), axis, 0, length)


def _counted(results: list[Tensor], most: Tensor, padded: bool) -> list[Tensor]:
    count = ops.size_scalar(results[0].shape[0], INT32)
    if padded:
        results = [_filled_up(x, size_argument(most, "max_output_size")) for x in results]
    return [*results, count]


@converts("NonMaxSuppressionV4", outputs="selected_indices valid_outputs")
def suppress_padded(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor,
    least: Tensor,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    return _counted([suppress(boxes, scores, most, overlap, least)], most, pad_to_max_output_size)


@converts("NonMaxSuppressionV5", outputs="selected_indices selected_scores valid_outputs")
def suppress_with_scores(
    boxes: Matrix,
    scores: Vector,
    most: Tensor,
    overlap: Tensor,
    least: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    def hard() -> list[Value]:
        chosen = suppress(boxes, scores, most, overlap, least)
        return [chosen, ops.gather(scores, chosen)]

    def soft() -> list[Value]:
        settings = (most, _real(least), _real(sigma))
        chosen, lowered = soft_nms(widened(boxes), widened(scores), *settings)
        return [chosen.astype(INT32), lowered.astype(scores.dtype)]

    chosen, kept = tensors(choose(apply("lt", 0, _real(sigma)), soft, hard))
    kept = ops.narrow(kept, 0, 0, chosen.shape[0])
    return _counted([chosen, kept], most, pad_to_max_output_size)


@converts(
    "CombinedNonMaxSuppression",
    outputs="nmsed_boxes nmsed_scores nmsed_classes valid_detections",
)
def suppress_by_class(
    boxes: Rank4,
    scores: Rank3,
    most_each: Tensor,
    most: Tensor,
    overlap: Tensor,
    least: Tensor,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Tensor]:
    """From [images, boxes, classes or 1, 4] and [images, boxes, classes], each image's best."""
    images, count, classes = scores.shape
    boxes, scores = boxes.transpose((0, 2, 1, 3)), scores.transpose((0, 2, 1))
    if (sets := boxes.shape[1]) != 1:
        scope.require_equal(sets, classes, "there must be one box for all classes, or one for each")
    flat = scores.reshape((images * sets, classes if sets == 1 else 1, count))
    settings = (
        ops.as_scalar(most_each, "max_output_size_per_class"),
        _real(overlap),
        _real(least),
    )
    found = ops.non_max_suppression(
        ops.reshape(boxes, (images * sets, count, 4)), flat, *settings, False
    )
    kept = ops.scatter_nd(
        ops.full(flat.shape, -math.inf, FLOAT32), found, ops.gather_nd(flat, found)
    )

    room = size_argument(most, "max_total_size")
    if pad_per_class:
        room = sizes.minimum(room, size_argument(most_each, "max_output_size_per_class") * classes)
    best, places = ops.top_k(
        kept.reshape((images, classes * count)), sizes.minimum(room, classes * count)
    )
    valid = apply("lt", -math.inf, best)
    own = apply("mod", places, count) if sets == 1 else places
    corners = ops.gather_nd(boxes.reshape((images, sets * count, 4)), ops.unsqueeze(own, [2]), 1)
    results = [
        ops.where(ops.unsqueeze(valid, [2]), ops.clip(corners, 0, 1) if clip_boxes else corners, 0),
        ops.where(valid, best, 0),
        ops.where(valid, (places / count).astype(FLOAT32), 0),
    ]
    return [*(_filled_up(x, room, 1) for x in results), ops.reduce("add", valid.astype(INT32), [1])]
