"""ONNX's resizing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

from graphkiln import ops
from graphkiln.errors import FormatError
from graphkiln.frontends.common.arguments import choice, counted, one_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.ops.image.resize import Alignment, Filter, Interpolation, Rounding, Stretch
from graphkiln.ops.views import narrow, normalize_axes, require_shape

_FILTERS: dict[str, Filter] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_ROUNDINGS: dict[str, Rounding] = {
    name: name for name in get_args(Rounding) if name != "ceil_if_shrinking"
}
_POLICIES: dict[str, Literal["min", "max"] | None] = {
    "stretch": None,
    "not_larger": "min",
    "not_smaller": "max",
}


def _scalars(name: str, values: Tensor, count: int) -> list[Tensor]:
    if values.shape != (count,):
        raise FormatError(f"'{name}' must hold {count} values, but has the shape {values.shape}")
    return [narrow(values, 0, k, 1).reshape(()) for k in range(count)]


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    pairs = zip(axes, _scalars("scales", scales, len(axes)), strict=True)
    return [ops.stretch_by(x, axis, scale) for axis, scale in pairs]


def _to_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> list[Stretch]:
    wanted = counted("sizes", require_shape(ops.read_sizes(sizes)), len(axes))
    if pick := choice("keep_aspect_ratio_policy", policy, _POLICIES):
        return ops.stretch_evenly(x, axes, wanted, pick)
    return list(map(Stretch, axes, wanted))


@converts("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: Alignment = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, Alignment)
    axes = normalize_axes(axes or range(x.rank), x.rank)
    # Opset 11 cannot omit an input that another follows, so an empty tensor stands for none.
    roi, scales, sizes = (
        y if y is not None and y.size != 0 else None for y in (roi, scales, sizes)
    )
    if scales is not None and sizes is None:
        stretches = _by_scales(x, axes, scales)
    elif sizes is not None and scales is None:
        stretches = _to_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    else:
        raise FormatError("exactly one of 'scales' and 'sizes' must be given")
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None:
            raise FormatError("'tf_crop_and_resize' needs the input 'roi'")
        ends = _scalars("roi", roi, 2 * len(axes))
        stretches = [
            replace(s, crop=(ends[k], ends[len(axes) + k])) for k, s in enumerate(stretches)
        ]
    how = Interpolation(
        choice("mode", mode, _FILTERS),
        coordinate_transformation_mode,
        choice("nearest_mode", nearest_mode, _ROUNDINGS),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    return ops.interpolate(x, stretches, how)


@converts("Resize", since=10)
@converts("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """These versions leave the rounding open. ONNX Runtime rounds up only where an axis shrinks."""
    filter = choice("mode", "linear" if mode == "bilinear" else mode, _FILTERS)
    how = Interpolation(filter, "asymmetric", "ceil_if_shrinking")
    return ops.interpolate(x, _by_scales(x, range(x.rank), scales), how)


@converts("Upsample")
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return upsample(x, constant(scales, FLOAT32), mode=mode)
