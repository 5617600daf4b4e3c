"""ONNX's normalisations."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.reading.element_types import dtype_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.views import normalize_axis


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """The statistics are never less precise than float32 or `x`, so only float64 adds anything."""
    return x.astype(FLOAT64) if dtype_of(stash_type) == FLOAT64 else x


@converts("BatchNormalization")
def batch_norm_for_inference(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int,
) -> Tensor:
    if output_count > 1:
        raise UnsupportedError("training mode needs opset 14. Export the model for inference")
    channelled = x if spatial and x.rank > 1 else ops.flatten(x, 1)
    return ops.batch_norm(channelled, scale, bias, mean, variance, epsilon).reshape(x.shape)


@converts("BatchNormalization", since=14)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    channelled = x if x.rank > 1 else ops.flatten(x, 1)
    statistics, running = (mean, variance), []
    if training_mode:
        statistics = ops.moments(channelled, [0, *range(2, x.rank)])
        for old, new in zip((mean, variance), statistics, strict=True):
            fresh = ops.reshape(new, old.shape).astype(old.dtype)
            running.append(old * momentum + fresh * (1 - momentum))
    result = ops.batch_norm(channelled, scale, bias, *statistics, epsilon)
    return [result.reshape(x.shape), *running]


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    values, stash = _stashed(x, stash_type), dtype_of(stash_type)
    mean, variance = ops.moments(values, range(normalize_axis(axis, x.rank), x.rank))
    result = ops.layer_norm(values, scale, bias, axis, epsilon).astype(x.dtype)
    return [result, mean.astype(stash), ops.power(variance + epsilon, -0.5).astype(stash)]


@converts("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return ops.rms_norm(_stashed(x, stash_type), scale, axis, epsilon).astype(scale.dtype)


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return ops.instance_norm(x, scale, bias, epsilon)


@converts("GroupNormalization")
def group_norm_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """Before opset 21, the scale and the bias have one value for each group."""
    members = x.shape[1] // max(num_groups, 1)
    scale, bias = (ops.expand(y.reshape([y.size, 1]), [y.size, members]) for y in (scale, bias))
    return ops.group_norm(x, scale, bias, num_groups, epsilon)


@converts("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return ops.group_norm(_stashed(x, stash_type), scale, bias, num_groups, epsilon).astype(x.dtype)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return ops.unit_norm(x, p, axis)


@converts("MeanVarianceNormalization")
def standardize(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    return ops.standardize(x, axes or range(x.rank), epsilon)


@converts("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    return ops.local_response_norm(x, size, alpha, beta, bias)
