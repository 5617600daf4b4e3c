"""ONNX's reductions, softmax and losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from graphkiln import ops
from graphkiln.frontends.common.arguments import ints_argument, one_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.reductions import LossReduction


def _reduction(operator: str, reduce: Callable[..., Tensor], axes_as_input: int = 18) -> None:
    @converts(operator)
    def with_attribute(x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
        return reduce(x, axes=axes or range(x.rank), keepdims=bool(keepdims))

    @converts(operator, since=axes_as_input)
    def with_input(
        x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = [] if axes is None else ints_argument(axes, "axes")
        chosen = listed if listed or noop_with_empty_axes else range(x.rank)
        return reduce(x, axes=chosen, keepdims=bool(keepdims))


_reduction("ReduceSum", partial(ops.reduce, "add"), axes_as_input=13)
_reduction("ReduceProd", partial(ops.reduce, "mul"))
_reduction("ReduceMax", partial(ops.reduce, "max"))
_reduction("ReduceMin", partial(ops.reduce, "min"))
_reduction("ReduceMean", ops.mean)
_reduction("ReduceL1", partial(ops.norm, order=1))
_reduction("ReduceL2", partial(ops.norm, order=2))
_reduction("ReduceSumSquare", ops.sum_of_squares)
_reduction("ReduceLogSum", ops.log_sum)
_reduction("ReduceLogSumExp", ops.log_sum_exp)


def _position(operator: str, which: Literal["max", "min"]) -> None:
    @converts(operator)
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        return ops.arg_extreme(which, x, axis, bool(keepdims), bool(select_last_index))


_position("ArgMax", "max")
_position("ArgMin", "min")


def _along_axis(operator: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(operator)
    def flattened(x: Tensor, *, axis: int = 1) -> Tensor:
        """Before opset 13, the operator covers every axis from `axis` on."""
        if axis in (-1, x.rank - 1):
            return function(x, axis)
        return function(ops.flatten(x, axis), 1).reshape(x.shape)

    @converts(operator, since=13)
    def single(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis)


_along_axis("Softmax", ops.softmax)
_along_axis("LogSoftmax", ops.log_softmax)
_along_axis("Hardmax", ops.hardmax)


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: LossReduction = "mean",
    ignore_index: int | None = None,
) -> Tensor:
    one_of("reduction", reduction, LossReduction)
    return ops.negative_log_likelihood(x, target, weight, reduction, ignore_index)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: LossReduction = "mean",
    ignore_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    logarithms = ops.log_softmax(scores, 1)
    loss = negative_log_likelihood(
        logarithms, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, logarithms
