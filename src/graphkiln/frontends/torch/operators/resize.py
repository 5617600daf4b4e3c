"""Interpolation and sampling."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln.frontends.torch.operators import byte_resize
from graphkiln.frontends.torch.registry import Call, converts
from graphkiln.frontends.torch.tensors import formula_of, memory_order
from graphkiln.frontends.torch.translation import scalars
from graphkiln.frontends.torch.translation.values import as_tensor
from graphkiln.ir import build, expr, sizes
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, constant, tabulate
from graphkiln.ops.image.resize import Filter, Interpolation, Stretch
from graphkiln.ops.image.sampling import Border
from graphkiln.ops.views import replaced

_FILTERS: tuple[Filter, ...] = ("linear", "nearest", "cubic")
_BORDERS: tuple[Border, ...] = ("zeros", "border", "reflection")
_LEAST_CHANNELS = 4
_SMALL_SIDES = 128

Sizes = Sequence[Size] | None
Scales = Sequence[float | None] | None


def _scaled(extent: Size, scale: float) -> Size:
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= 64:
        return extent * numerator // denominator
    product = scalars.FUNCTIONS[operator.mul](extent, scale)
    return scalars.as_size(scalars.FUNCTIONS[math.floor](product))


def _axes(x: Tensor, shape: Sizes, scales: Scales) -> list[tuple[int, Size, float | None]]:
    """Each spatial axis with its new size, and the scale that PyTorch uses in place of theirs."""
    scales = scales or [None] * (x.rank - 2)
    shape = shape or [_scaled(n, scale or 1) for n, scale in zip(x.shape[2:], scales, strict=True)]
    return list(zip(range(2, x.rank), shape, scales, strict=True))


def _nearest_along(
    x: Tensor, axis: int, size: Size, scale: float | None, shift: float, snaps: Size
) -> Tensor:
    """PyTorch multiplies by a rounded step, which can pick another neighbour than dividing."""
    extent = x.shape[axis]
    factor = sizes.exact_quotient(size, extent)
    # The step is exact for these factors.
    if factor in (1, 2, 4, 8, 16) and scale in (None, factor):
        return tabulate(
            replaced(x.shape, axis, size), lambda *at: x[replaced(at, axis, at[axis] // factor)]
        )
    step = expr.const(1 / scale, FLOAT32) if scale else expr.size_value(extent, FLOAT32) / size
    for whole in (1, 2) if scale and snaps != 0 else ():
        fits = snaps * scalars.as_size(scalars.FUNCTIONS[operator.eq](size, extent * whole))
        step = expr.where(expr.size_value(fits, BOOL), expr.const(1 / whole, FLOAT32), step)
    sources = tabulate(
        [size], lambda i: expr.cast((expr.size_value(i, FLOAT32) + shift) * step, INT64)
    )

    def element(*at: Size) -> Expr:
        return x[replaced(at, axis, build.clamped_index(sources[at[axis]], extent))]

    return tabulate(replaced(x.shape, axis, size), element)


def _snaps(traced: Any, shape: Sequence[Size]) -> Size:
    """Whether PyTorch's kernel ignores the scale of an axis whose size is kept or doubled.

    That is the CPU's kernel for channels-last, which small images go through too.
    """
    if not traced.is_cpu or len(shape) == 1:
        return 0
    channels, order = formula_of(traced.shape[1]), memory_order(traced)
    spread = [k for k in order[1:] if k == 1 or formula_of(traced.shape[k]) != 1]
    if spread[-1] == 1 and not (isinstance(channels, int) and channels < _LEAST_CHANNELS):
        return 1
    return ops.is_negative(sizes.total(shape) - (_SMALL_SIDES + 1)) if len(shape) == 2 else 0


def _nearest(shift: float, x: Tensor, shape: Sizes, scales: Scales, *, call: Call) -> Tensor:
    axes = _axes(x, shape, scales)
    snaps = 0 if shift else _snaps(call.traced(), [size for _, size, _ in axes])
    for axis, size, scale in axes:
        x = _nearest_along(x, axis, size, scale, shift, snaps)
    return x


def _blend(
    kind: Filter, smooth: bool, x: Tensor, shape: Sizes, corners: bool, scales: Scales
) -> Tensor:
    if x.dtype == UINT8 and x.rank == 4:
        for axis, size, scale in reversed(_axes(x, shape, scales)):
            if size != x.shape[axis]:
                x = byte_resize.resize_axis(x, axis, size, scale, kind == "cubic", smooth, corners)
        return x
    how = Interpolation(
        kind,
        "align_corners" if corners and not smooth else "half_pixel",
        cubic_slope=-0.5 if smooth else -0.75,
        antialias=smooth,
        exclude_outside=smooth,
    )

    def ratio(axis: int, size: Size, scale: float | None) -> Tensor | None:
        if corners and smooth:
            # With smoothing, aligned corners change only the scale.
            return as_tensor(size - 1, FLOAT64) / sizes.maximum(x.shape[axis] - 1, 1)
        return constant(scale, FLOAT64) if scale and not corners else None

    stretches = [
        Stretch(axis, size, ratio(axis, size, scale))
        for axis, size, scale in _axes(x, shape, scales)
        if size != x.shape[axis] or (kind == "cubic" and not smooth)
    ]
    return ops.interpolate(x, stretches, how)


def _register_nearest(name: str, shift: float) -> None:
    converts(f"{name}.vec")(partial(_nearest, shift))
    converts(name)(lambda x, shape, *scales, call: _nearest(shift, x, shape, scales, call=call))


def _register_blend(name: str, kind: Filter, smooth: bool = False) -> None:
    converts(f"{name}.vec")(partial(_blend, kind, smooth))
    converts(name)(lambda x, shape, corners, *s: _blend(kind, smooth, x, shape, corners, s))


for _rank in "123":
    _register_nearest(f"upsample_nearest{_rank}d", 0)
    _register_nearest(f"_upsample_nearest_exact{_rank}d", 0.5)
for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    _register_blend(f"upsample_{_name}", "linear")
_register_blend("upsample_bicubic2d", "cubic")
_register_blend("_upsample_bilinear2d_aa", "linear", smooth=True)
_register_blend("_upsample_bicubic2d_aa", "cubic", smooth=True)


@converts("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, kind: int, border: int, corners: bool) -> Tensor:
    return ops.grid_sample(x, grid, _FILTERS[kind], _BORDERS[border], corners)


@converts("affine_grid_generator")
def affine_grid(matrices: Tensor, shape: Sequence[Size], corners: bool) -> Tensor:
    return ops.affine_grid(matrices, shape[2:], corners)
