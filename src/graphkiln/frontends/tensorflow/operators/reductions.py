"""Operators that combine or order the elements along some axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from graphkiln import ops
from graphkiln.frontends.common.arguments import ints_argument, size_argument
from graphkiln.frontends.common.contract import Matrix, Vectors
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import (
    DT_INT32,
    DT_INT64,
    axis_argument,
    real_dtype,
)
from graphkiln.ir import scope
from graphkiln.ir.dtypes import BOOL, INT32, is_float
from graphkiln.ir.expr import Combine
from graphkiln.ir.tensor import Tensor, apply

_Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _over(reduction: _Reduction) -> Callable[..., Tensor]:
    def convert(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        return reduction(x, ints_argument(axes, "reduction_indices"), keep_dims)

    return convert


converts("Sum", partwise=True)(_over(partial(ops.reduce, "add")))
converts("Mean", partwise=True)(_over(ops.mean))
converts("Prod")(_over(partial(ops.reduce, "mul")))
converts("Max", "Any")(_over(partial(ops.reduce, "max")))
converts("Min", "All")(_over(partial(ops.reduce, "min")))
converts("EuclideanNorm")(_over(lambda x, axes, keep: ops.norm(x, 2, axes, keep)))


def _position_of(which: Literal["max", "min"]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, output_type: int = DT_INT64) -> Tensor:
        if is_float(x.dtype):
            # TensorFlow passes over NaN.
            x = ops.where(apply("isnan", x), -math.inf if which == "max" else math.inf, x)
        return ops.arg_extreme(which, x, axis_argument(axis)).astype(real_dtype(output_type))

    return convert


def _running(combine: Combine) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        return ops.cumulative(combine, x, axis_argument(axis), exclusive, reverse)

    return convert


converts("ArgMax")(_position_of("max"))
converts("ArgMin")(_position_of("min"))
converts("Cumsum")(_running("add"))
converts("Cumprod")(_running("mul"))


@converts("L2Loss")
def half_sum_of_squares(x: Tensor) -> Tensor:
    return ops.sum_of_squares(x, range(x.rank)) / 2


@converts("Softmax")
def softmax(x: Tensor) -> Tensor:
    return ops.softmax(x, -1)


@converts("LogSoftmax")
def log_softmax(x: Tensor) -> Tensor:
    return ops.log_softmax(x, -1)


@converts("SoftmaxCrossEntropyWithLogits", outputs="loss backprop")
def cross_entropy(logits: Tensor, labels: Tensor) -> list[Tensor]:
    return [-ops.reduce("add", labels * log_softmax(logits), [1]), softmax(logits) - labels]


@converts("SparseSoftmaxCrossEntropyWithLogits", outputs="loss backprop")
def sparse_cross_entropy(logits: Matrix, labels: Tensor) -> list[Tensor]:
    chosen = apply(
        "eq", ops.unsqueeze(labels, [1]), ops.arange(0, logits.shape[1], 1, labels.dtype)
    )
    scope.require_equal(labels.size, logits.shape[0], "there must be one label for each row")
    own = ops.gather_elements(log_softmax(logits), ops.unsqueeze(labels, [1]), 1, from_end=False)
    return [-ops.squeeze(own, [1]), softmax(logits) - chosen.astype(logits.dtype)]


@converts("TopKV2", outputs="values indices")
def top_k(x: Tensor, k: Tensor, *, index_type: int = DT_INT32) -> list[Tensor]:
    """Unsorted results may come in any order, so they come sorted."""
    values, positions = ops.top_k(x, size_argument(k, "k"))
    return [values, positions.astype(real_dtype(index_type))]


@converts("TopK", outputs="values indices")
def top_k_with_attribute(x: Tensor, *, k: int) -> list[Tensor]:
    return top_k(x, ops.size_scalar(k))


@converts("NthElement")
def nth_element(x: Vectors, n: Tensor, *, reverse: bool = False) -> Tensor:
    return ops.gather(ops.top_k(x, x.shape[-1], largest=reverse)[0], n, -1, from_end=False)


@converts("InTopKV2")
def in_top_k(scores: Matrix, targets: Tensor, k: Tensor) -> Tensor:
    """A target that is no class is not among the best."""
    valid = apply("and", apply("le", 0, targets), apply("lt", targets, scores.shape[1]))
    own = ops.gather_elements(scores, ops.unsqueeze(ops.where(valid, targets, 0), [1]), 1)
    better = ops.reduce("add", apply("lt", own, scores).astype(k.dtype), [1])
    finite = ops.reduce("min", apply("eq", scores - scores, 0).astype(INT32), [1]).astype(BOOL)
    return apply("and", apply("and", valid, finite), apply("lt", better, k))


@converts("Unique", "UniqueV2", outputs="y idx")
@converts("UniqueWithCounts", "UniqueWithCountsV2", outputs="y idx count")
def unique(x: Tensor, axis: Tensor | None = None, *, out_idx: int = DT_INT32) -> list[Tensor]:
    along = 0 if axis is None or axis.size == 0 else axis_argument(axis)
    found, dtype = ops.unique(x, along, ascending=False), real_dtype(out_idx)
    return [found.values, found.inverse.astype(dtype), found.counts.astype(dtype)]


def _bound(before: str) -> Callable[..., Tensor]:
    def convert(rows: Tensor, values: Tensor, *, out_type: int = DT_INT32) -> Tensor:
        passed = apply(before, ops.unsqueeze(rows, [1]), ops.unsqueeze(values, [2]))
        return ops.reduce("add", passed.astype(real_dtype(out_type)), [2])

    return convert


converts("LowerBound")(_bound("lt"))
converts("UpperBound")(_bound("le"))
