"""ONNX's pooling."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.frontends.onnx.registry import converts
from graphkiln.frontends.onnx.translation.windows import (
    WindowAttributes,
    explicit_windows,
)
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.windows import spatial_shape


@converts("MaxPool")
def max_pool(
    x: Tensor, *, window: WindowAttributes, ceil_mode: int = 0, storage_order: int = 0
) -> tuple[Tensor, Tensor]:
    windows = window.over(x, ceil_mode=ceil_mode)
    return ops.max_pool(x, windows), ops.max_pool_indices(x, windows, bool(storage_order))


@converts("AveragePool")
def average_pool(
    x: Tensor, *, window: WindowAttributes, ceil_mode: int = 0, count_include_pad: int = 0
) -> Tensor:
    windows = window.over(x, ceil_mode=ceil_mode)
    if count_include_pad and ceil_mode and max(window.dilations, default=1) > 1:
        # The standard's reference counts the overhang as padding. PyTorch does not, and its
        # exports rely on that; but it has no dilated average, so there the standard holds.
        axes = zip(windows, spatial_shape(x, windows), strict=True)
        windows = [each.padded_over_overhang(extent) for each, extent in axes]
    return ops.average_pool(x, windows, bool(count_include_pad))


@converts("LpPool")
def lp_pool(x: Tensor, *, window: WindowAttributes, ceil_mode: int = 0, p: int = 2) -> Tensor:
    windows = window.over(x, ceil_mode=ceil_mode)
    return ops.norm_pool(x, windows, p)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.reduce("max", x, range(2, x.rank), keepdims=True)


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.mean(x, range(2, x.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return ops.norm(x, p, range(2, x.rank), keepdims=True)


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    if output_shape is not None:
        return ops.max_unpool(x, indices, ops.read_sizes(output_shape))
    windows = explicit_windows(kernel_shape, strides, (), pads)
    axes = zip(windows, spatial_shape(x, windows), strict=True)
    return ops.max_unpool(x, indices, [*x.shape[:2], *(w.span(count) for w, count in axes)])
