"""ONNX's operators that read an image at points that come from data."""

from collections.abc import Sequence
from typing import Literal

from graphkiln import ops
from graphkiln.errors import FormatError
from graphkiln.frontends.common.arguments import choice, one_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.frontends.onnx.translation.windows import explicit_windows, taps_of
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.image.resize import Filter
from graphkiln.ops.image.sampling import Border

_FILTERS: dict[str, Filter] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_POOLINGS: dict[str, Literal["add", "max"]] = {"avg": "add", "max": "max"}


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: Border = "zeros",
    align_corners: int = 0,
) -> Tensor:
    one_of("padding_mode", padding_mode, Border)
    filter = choice("mode", mode, _FILTERS)
    return ops.grid_sample(x, grid, filter, padding_mode, bool(align_corners))


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    return ops.affine_grid(theta, ops.read_sizes(size)[2:], bool(align_corners))


@converts("DeformConv")
def deformable_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    group: int = 1,
    offset_group: int = 1,
) -> Tensor:
    windows = explicit_windows(kernel_shape or taps_of(weights), strides, dilations, pads)
    return ops.deformable_conv(
        x,
        weights,
        bias,
        offset,
        factors=mask,
        windows=windows,
        groups=group,
        offset_groups=offset_group,
    )


def _roi_align(since: int, usual_transformation: str) -> None:
    @converts("RoiAlign", since=since)
    def convert(
        x: Tensor,
        rois: Tensor,
        batch_indices: Tensor,
        *,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
        coordinate_transformation_mode: str = usual_transformation,
    ) -> Tensor:
        shifts = {"half_pixel": True, "output_half_pixel": False}
        shift = choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
        bins, combine = (output_height, output_width), choice("mode", mode, _POOLINGS)
        return ops.roi_align(
            x,
            rois,
            batch_indices,
            bins,
            combine,
            scale=spatial_scale,
            points=sampling_ratio,
            half_pixel=shift,
        )


_roi_align(10, "output_half_pixel")
_roi_align(16, "half_pixel")


@converts("MaxRoiPool")
def roi_max_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    if rois.rank != 2:
        raise FormatError(f"'rois' must be a matrix, but has the shape {rois.shape}")
    images, boxes = ops.split(rois, 1, [1, 4])
    images = images.reshape(rois.shape[:1]).astype(INT64)
    return ops.roi_max_pool(x, boxes, images, pooled_shape, spatial_scale)
