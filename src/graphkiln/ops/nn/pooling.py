"""Pooling of [batch, channels, *spatial] tensors."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.errors import InputError
from graphkiln.ir import build, dtypes, expr, scope, sizes
from graphkiln.ir.addressing import address, dense_strides, flatten
from graphkiln.ir.dtypes import INT32, INT64, DType
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.elementwise import power
from graphkiln.ops.nn.windows import Window, spatial_shape
from graphkiln.ops.precision import widened
from graphkiln.ops.reductions import attains, require_order
from graphkiln.ops.views import require_shape

# From the result's indices, a tap's place in its window, and the element there.
_Term: TypeAlias = Callable[[Shape, Shape, Expr], Expr]


def _slide(combine: Combine, x: Tensor, windows: Sequence[Window], term: _Term) -> Tensor:
    """Combine a term over each window, leaving out the padding."""
    spatial = spatial_shape(x, windows)
    counts = [window.count(extent) for window, extent in zip(windows, spatial, strict=True)]
    reached = list(map(Window.taps_inside, windows, spatial, counts))

    def at_tap(at: Shape, point: Shape) -> Expr:
        taps = tuple(first + k for (first, _), k in zip(reached, point, strict=True))
        source = list(map(Window.position, windows, at[2:], taps))
        value = term(at, taps, x[*at[:2], *source])
        nothing = expr.identity_of(combine, value.dtype)
        return expr.guarded(expr.inside(source, spatial), value, nothing)

    return build.reduce(combine, (*x.shape[:2], *counts), [taps for _, taps in reached], at_tap)


def _pool(combine: Combine, x: Tensor, windows: Sequence[Window]) -> Tensor:
    return _slide(combine, x, windows, lambda at, taps, element: element)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return _pool("max", x, windows)


def max_pool_indices(x: Tensor, windows: Sequence[Window], column_major: bool = False) -> Tensor:
    """Where each window's first maximum lies in the flattened `x`.

    With `column_major`, the spatial axes are flattened in reverse order.
    """
    largest, spatial = max_pool(x, windows), x.shape[2:]
    plane, extents = sizes.product(spatial), [window.taps for window in windows]
    # Taps are numbered within their window, so the numbers are small, and alike in all windows.
    dtype = INT32 if math.prod(extents) <= dtypes.highest(INT32) else INT64

    def number(at: Shape, taps: Shape, element: Expr) -> Expr:
        here = expr.size_value(flatten(taps, extents), dtype)
        return expr.where(attains(element, largest[at]), here, dtypes.highest(dtype))

    first = _slide("min", x, windows, number)
    steps = dense_strides(spatial[::-1])[::-1] if column_major else dense_strides(spatial)

    def index(*at: Size) -> Expr:
        offset = expr.size_value(
            address([w.position(i, 0) for w, i in zip(windows, at[2:], strict=True)], steps)
        )
        for window, inner, step in zip(windows, dense_strides(extents), steps, strict=True):
            tap = expr.call("fmod", first[at] / inner, window.taps)
            offset = offset + expr.cast(tap, INT64) * (window.dilation * step)
        # A dilated window may hold nothing but padding.
        inside = expr.call("max", expr.call("min", offset, plane - 1), 0)
        return inside + flatten(at[:2], x.shape[:2]) * plane

    return tabulate(first.shape, index)


def _taps_counted(window: Window, extent: Size, count_padding: bool, dtype: DType) -> Tensor:
    """For each window of an axis, the taps that its mean counts."""
    start, stop = (-window.before, extent + window.after) if count_padding else (0, extent)
    whole = not window.overhang and (count_padding or window.before == window.after == 0)

    def count(i: Size) -> Expr:
        # Clipped as floats, which vectorise. Distances too large to be exact are clipped away.
        skipped, reached = (
            expr.size_value(sizes.ceildiv(end - window.position(i, 0), window.dilation), dtype)
            for end in (start, stop)
        )
        return expr.call("min", reached, window.taps) - expr.call("max", skipped, 0)

    return tabulate(
        [window.count(extent)], lambda i: expr.const(window.taps, dtype) if whole else count(i)
    )


def average_pool(x: Tensor, windows: Sequence[Window], count_padding: bool = False) -> Tensor:
    total = _pool("add", widened(x), windows)
    axes = zip(windows, x.shape[2:], strict=True)
    counts = [_taps_counted(window, extent, count_padding, total.dtype) for window, extent in axes]

    def mean(*at: Size) -> Expr:
        factors = (count[i] for count, i in zip(counts, at[2:], strict=True))
        return total[at] / math.prod(factors, start=expr.const(1, total.dtype))

    return tabulate(total.shape, mean).astype(x.dtype)


def norm_pool(x: Tensor, windows: Sequence[Window], order: float) -> Tensor:
    require_order(order)
    total = _pool("add", power(apply("abs", widened(x)), order), windows)
    return power(total, 1 / order).astype(x.dtype)


def max_unpool(x: Tensor, indices: Tensor, shape: Sequence[Size]) -> Tensor:
    """Zeros, but for the elements of `x` at their `indices` in the flattened result."""
    if indices.rank != x.rank:
        raise InputError(f"indices of shape {indices.shape} do not fit values of shape {x.shape}")
    for ours, theirs in zip(x.shape, indices.shape, strict=True):
        scope.require_equal(ours, theirs, "there must be one index for each value")
    shape = require_shape(shape)
    count = sizes.product(shape)
    zeros = tabulate([count], lambda _: expr.const(0, x.dtype))
    filled = build.scatter(
        zeros, x.shape, lambda *at: [build.checked_index(indices[at], count)], lambda *at: x[at]
    )
    return filled.reshape(shape)
