"""Pooling and normalisation."""

from collections.abc import Callable, Sequence

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.common.arguments import ints_argument
from graphkiln.frontends.common.contract import Rank4
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import DT_INT64, real_dtype
from graphkiln.frontends.tensorflow.translation.windows import Layout, windows
from graphkiln.ir import sizes
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.nn.windows import Window


def _pooling(pool: Callable[[Tensor, Sequence[Window]], Tensor]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor,
        *,
        ksize: Sequence[int],
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        data_format: str = "NHWC",
    ) -> Tensor:
        layout = Layout.of(data_format, x.rank)
        sliding = windows(x.shape, ksize, strides, (), padding, explicit_paddings)
        if (arranged := layout.arranged(sliding))[:2] == [Window(1)] * 2:
            return layout.leave(pool(layout.enter(x), arranged[2:]))
        return ops.squeeze(pool(ops.unsqueeze(x, [0, 1]), sliding), [0, 1])

    return convert


_max_pool = converts("MaxPool", "MaxPool3D")(_pooling(ops.max_pool))
converts("AvgPool", "AvgPool3D")(_pooling(ops.average_pool))


@converts("MaxPoolV2")
def max_pool_with_inputs(
    x: Tensor, taps: Tensor, strides: Tensor, *, padding: str, data_format: str = "NHWC"
) -> Tensor:
    ksize, steps = ints_argument(taps, "ksize"), ints_argument(strides, "strides")
    return _max_pool(x, ksize=ksize, strides=steps, padding=padding, data_format=data_format)


@converts("MaxPoolWithArgmax", outputs="output argmax")
def max_pool_with_positions(
    x: Rank4,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool = False,
    Targmax: int = DT_INT64,
) -> list[Tensor]:
    sliding = windows(x.shape, ksize, strides, (), padding)
    if sliding[0] != Window(1):
        raise UnsupportedError("a window cannot reach along the batch")
    images = ops.unsqueeze(x, [1])
    largest, places = (pool(images, sliding[1:]) for pool in (ops.max_pool, ops.max_pool_indices))
    if not include_batch_in_index:
        places = apply("mod", places, sizes.product(x.shape[1:]))
    return [ops.squeeze(largest, [1]), ops.squeeze(places, [1]).astype(real_dtype(Targmax))]


_STATISTICS = "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", outputs=_STATISTICS)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Tensor]:
    """With `is_training` it uses the batch's own statistics, as layer and instance norms do."""
    layout = Layout.of(data_format, x.rank)
    x = layout.enter(x)
    used = given = [mean, variance]
    if is_training:
        axes = [0, *range(2, x.rank)]
        used = [moment.reshape(scale.shape) for moment in ops.moments(x, axes)]
        count = ops.size_scalar(sizes.product(x.shape[axis] for axis in axes), used[1].dtype)
        found, share = (
            [used[0], used[1] * (count / apply("max", count - 1, 1))],
            exponential_avg_factor,
        )
        pairs = zip(given, found, strict=True)
        given = found if share == 1 else [old * (1 - share) + new * share for old, new in pairs]
    return [layout.leave(ops.batch_norm(x, scale, offset, used[0], used[1], epsilon)), *given]


@converts("BatchNormWithGlobalNormalization")
def oldest_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor,
    scale: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    scale = scale if scale_after_normalization else ops.full(mean.shape, 1, mean.dtype)
    return batch_norm(
        x, scale, offset, mean, variance, epsilon=variance_epsilon, is_training=False
    )[0]


@converts("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    layout, size = Layout.of("NHWC", x.rank), 2 * depth_radius + 1
    return layout.leave(ops.local_response_norm(layout.enter(x), size, alpha * size, beta, bias))
