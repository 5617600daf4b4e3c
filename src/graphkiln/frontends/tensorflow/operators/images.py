"""Resizing, cropping and colour. Images are [batch, height, width, channels]."""

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import choice
from graphkiln.frontends.common.contract import Matrix, Vector
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.ir import expr, scope, sizes
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops.image import colours, resampling
from graphkiln.ops.image.resize import Interpolation, Stretch

# TensorFlow looks cubic weights up in a table with this many entries for each pixel.
_CUBIC_STEPS = 1024


def _targets(x: Tensor, size: Tensor) -> list[tuple[int, Size]]:
    if x.rank != 4 or size.shape != (2,):
        raise InputError(
            f"it takes a batch of images and two sizes, not {x.shape} and {size.shape}"
        )
    targets = list(enumerate(ops.read_sizes(size), 1))
    for axis, length in targets:
        least = sizes.minimum(length, x.shape[axis])
        scope.require_at_most(1, least, "cannot resize ", x.shape[axis], " pixels to ", length)
    return targets


def _step(old: Size, new: Size, align_corners: bool) -> Tensor:
    """How many pixels of the original lie between two results."""
    before, after = (expr.size_value(n, FLOAT32) for n in (old, new))
    several = expr.call("and", expr.call("lt", 1, after), align_corners)
    return tabulate((), lambda: expr.where(several, (before - 1) / (after - 1), before / after))


def _centres(old: Size, new: Size, align_corners: bool, half_pixel: bool) -> Tensor:
    return (ops.arange(0, new, 1, FLOAT32) + 0.5 * half_pixel) * _step(old, new, align_corners)


@converts("ResizeNearestNeighbor")
def resize_nearest(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    for axis, new in _targets(x, size):
        old = x.shape[axis]
        factor = sizes.exact_quotient(new, old)
        # Only for these is the step exact, so that rounding cannot choose another neighbour.
        if isinstance(factor, int) and factor.bit_count() == 1 and not align_corners:
            x = ops.interpolate(
                x, [Stretch(axis, new)], Interpolation("nearest", "asymmetric", "floor")
            )
        else:
            at = _centres(old, new, align_corners, half_pixel_centers)
            at = resampling.round_half_up(at) if align_corners else apply("floor", at)
            x = resampling.pick(x, axis, at.astype(INT64))
    return x


@converts("ResizeBilinear")
def resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    result = x.astype(FLOAT32)
    for axis, new in _targets(x, size):
        if new != x.shape[axis]:
            at = _centres(x.shape[axis], new, align_corners, half_pixel_centers)
            result = resampling.linear(result, axis, at - 0.5 * half_pixel_centers)
    return result


@converts("ResizeBicubic")
def resize_bicubic(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    result = x.astype(FLOAT32)
    for axis, new in _targets(x, size):
        at = _centres(x.shape[axis], new, align_corners, half_pixel_centers)
        at = apply("round", (at - 0.5 * half_pixel_centers) * _CUBIC_STEPS) / _CUBIC_STEPS
        slope = -0.5 if half_pixel_centers else -0.75
        result = resampling.cubic(result, axis, at, slope, exclude_outside=half_pixel_centers)
    return result


@converts("ResizeArea")
def resize_area(x: Tensor, size: Tensor, *, align_corners: bool = False) -> Tensor:
    result = x.astype(FLOAT32)
    for axis, new in _targets(x, size):
        result = resampling.by_area(result, axis, new, _step(x.shape[axis], new, align_corners))
    return result


@converts("ScaleAndTranslate")
def scale_and_translate(
    x: Tensor,
    size: Tensor,
    scales: Tensor,
    shifts: Tensor,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    result, kernel = x.astype(FLOAT32), choice("kernel_type", kernel_type, resampling.KERNELS)
    for axis, new in _targets(x, size):
        scale, shift = (ops.gather(pair, constant(axis - 1)) for pair in (scales, shifts))
        step = 1 / scale
        centres = (ops.arange(0, new, 1, FLOAT32) + 0.5) * step - step * shift
        spread = apply("max", step, 1) if antialias else constant(1, FLOAT32)
        result = resampling.filtered(result, axis, centres, kernel, spread)
    return result


@converts("CropAndResize")
def crop_and_resize(
    images: Tensor,
    boxes: Matrix,
    owners: Vector,
    size: Tensor,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    blend = choice("method", method, {"bilinear": True, "nearest": False})
    (_, height), (_, width) = _targets(images, size)
    pixels = images.astype(FLOAT32)
    return resampling.crops(pixels, boxes, owners, (height, width), blend, extrapolation_value)


converts("RGBToHSV")(colours.to_hsv)
converts("HSVToRGB")(colours.from_hsv)


@converts("AdjustContrastv2")
def adjust_contrast(x: Tensor, factor: Tensor) -> Tensor:
    mean = ops.mean(x, [-3, -2], keepdims=True)
    return (x - mean) * ops.as_scalar(factor, "contrast_factor").astype(x.dtype) + mean


@converts("AdjustSaturation")
def adjust_saturation(x: Tensor, factor: Tensor) -> Tensor:
    hue, saturation, value = ops.split(colours.to_hsv(x), -1, [1] * 3)
    saturation = ops.clip(saturation * factor.astype(x.dtype), 0, 1)
    return colours.from_hsv(ops.concat([hue, saturation, value], -1))


@converts("AdjustHue")
def adjust_hue(x: Tensor, turn: Tensor) -> Tensor:
    hue, rest = ops.split(colours.to_hsv(x), -1, [1, 2])
    return colours.from_hsv(ops.concat([hue + turn.astype(x.dtype), rest], -1))
