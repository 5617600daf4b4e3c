"""Fourier transforms and mel filters. A last axis of 2 holds real and imaginary parts."""

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.creation import arange
from graphkiln.ops.views import normalize_axis, replaced


def dft(x: Tensor, axis: int, length: Size | None, inverse: bool, one_sided: bool) -> Tensor:
    """One-sided, the spectrum is the first half of a real signal's, in either direction.

    The sums are in float64, so that a quiet bin keeps its digits beside loud ones.
    """
    axis = normalize_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise InputError("the last axis holds the numbers' parts, and cannot be transformed")
    message = ("the last axis holds a real part and at most an imaginary one, not ", x.shape[-1])
    scope.require_at_most(1, x.shape[-1], *message)
    scope.require_at_most(x.shape[-1], 2, *message)
    mirrored, given = inverse and one_sided, x.shape[axis]
    size = (2 * (given - 1) if mirrored else given) if length is None else length
    scope.require_at_most(1, size, "a Fourier transform cannot have the length ", size)
    size = sizes.maximum(size, 0)

    def element(*at: Size) -> Expr:
        n, part = at[axis], at[-1]
        source = sizes.minimum(n, size - n) if mirrored else n
        value = x[replaced(at, axis, source)]
        if mirrored:
            value = expr.guarded([2 * n - size - 1, part - 1], -value, value)
        return expr.guarded([given - 1 - source], value, 0)

    signals = tabulate(replaced(x.shape, axis, size), element) if mirrored or size != given else x
    signals = signals.astype(FLOAT32 if x.dtype == FLOAT32 else FLOAT64)
    bins = size // 2 + 1 if one_sided and not inverse else size
    return build.fourier(signals, axis, inverse, bins, parts=1 if mirrored else 2).astype(x.dtype)


def frames(x: Tensor, length: Size, step: Size) -> Tensor:
    """[batch, time, parts] to [batch, frames, length, parts]."""
    batch, time, parts = x.shape
    scope.require_at_most(1, step, "frames cannot be ", step, " samples apart")
    scope.require_at_most(length, time, "a frame of ", length, " samples does not fit in ", time)
    count = sizes.maximum((time - length) // step + 1, 0)
    return tabulate((batch, count, length, parts), lambda b, f, n, c: x[b, f * step + n, c])


def mel_filters(bands: Size, length: Size, rate: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Triangles over the one-sided bins of a transform, evenly spaced in pitch: [bins, bands]."""
    first, last = (apply("log1p", hertz.astype(FLOAT64) / 700) for hertz in (low, high))
    pitch = first + arange(0, bands + 2, dtype=FLOAT64) * ((last - first) / (bands + 2))
    corners = apply("floor", apply("expm1", pitch) * 700 * (length + 1) / rate.astype(FLOAT64))

    def weight(position: Size, band: Size) -> Expr:
        left, peak, right = (corners[band + k] for k in range(3))
        here = expr.size_value(position, FLOAT64)
        rising, falling = (here - left) / (peak - left), (right - here) / (right - peak)
        slope = expr.where(expr.call("lt", here, peak), rising, falling)
        return expr.where(expr.call("eq", here, peak), 1, expr.call("max", slope, 0))

    return tabulate((length // 2 + 1, bands), weight)
