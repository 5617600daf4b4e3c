"""The normalisations. Their further results are the statistics that a gradient would need."""

from collections.abc import Sequence

import numpy as np

from graphkiln import ops
from graphkiln.frontends.torch.registry import converts
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.precision import widened


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    ones, zeros = (ops.full(x.shape[1:2], value, x.dtype) for value in (1, 0))
    return scale or ones, bias or zeros


def _statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    centre, variance = ops.moments(x, axes)
    return [centre, ops.power(variance + epsilon, -0.5)]


@converts("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Size], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    result = ops.layer_norm(x, scale, bias, -len(shape), epsilon)
    return [result, *_statistics(x, range(-len(shape), 0), epsilon)]


@converts("rms_norm")
def rms_norm(
    x: Tensor, shape: Sequence[Size], scale: Tensor | None, epsilon: float | None
) -> Tensor:
    usual = float(np.finfo(widened(x).dtype).eps)
    return ops.rms_norm(x, scale, -len(shape), usual if epsilon is None else epsilon)


@converts("native_group_norm")
def group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    plane: Size,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    grouped = x.reshape([batch, groups, channels // groups * plane])
    statistics = (part.reshape([batch, groups]) for part in _statistics(grouped, [2], epsilon))
    return [ops.group_norm(x, *_affine(x, scale, bias), groups, epsilon), *statistics]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    centre: Tensor,
    variance: Tensor,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    result = ops.batch_norm(x, *_affine(x, scale, bias), centre, variance, epsilon)
    return [result, *[ops.full([0], 0, x.dtype)] * 2]


@converts("_native_batch_norm_legit_functional")
def batch_norm_outside_training(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    centre: Tensor,
    variance: Tensor,
    _training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    return [*batch_norm(x, scale, bias, centre, variance, momentum, epsilon), centre, variance]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, _: bool, momentum: float, epsilon: float
) -> list[Tensor]:
    """Uses the batch's own statistics. PyTorch decomposes instance norms into this."""
    axes = [0, *range(2, x.rank)]
    if x.shape[0] == 1 and x.rank > 2:
        result = ops.instance_norm(x, *_affine(x, scale, bias), epsilon)
    else:
        result = batch_norm(x, scale, bias, *ops.moments(x, axes), momentum, epsilon)[0]
    return [result, *(part.reshape(x.shape[1:2]) for part in _statistics(x, axes, epsilon))]
