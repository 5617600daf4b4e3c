"""Fourier transforms and mel filters. A last axis of 2 holds real and imaginary parts."""

import math

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.creation import arange, size_scalar
from graphkiln.ops.views import move_axis, narrow, normalize_axis, replaced, stack

# A stage costs its radix in products for each element, and one pass over memory.
_LARGEST_RADIX = 8


def _radices(length: Size) -> list[Size]:
    """Factors of a fixed length. An open length is transformed in one quadratic stage."""
    if not isinstance(length, int) or length <= _LARGEST_RADIX:
        return [length]
    candidates = (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX, math.isqrt(length) + 1))
    radix = next((n for n in candidates if length % n == 0), None)
    return [length] if radix is None else [radix, *_radices(length // radix)]


def _stage(
    real: Tensor, imaginary: Tensor, cosine: Tensor, sine: Tensor, radix: Size, left: Size
) -> tuple[Tensor, Tensor]:
    """Join `radix` interleaved transforms into one. The parts are [bins, transforms, signals]."""
    bins, _, signals = real.shape

    def part(first: Tensor, second: Tensor, sign: int) -> Tensor:
        def term(at: Shape, point: Shape) -> Expr:
            (k, m, signal), (j,) = at, point
            source, turn = (k % bins, m + j * left, signal), k * j * left % cosine.size
            return first[source] * cosine[turn] + second[source] * sine[turn] * sign

        return build.reduce("add", (bins * radix, left, signals), [radix], term)

    return part(real, imaginary, -1), part(imaginary, real, 1)


def _transform(real: Tensor, imaginary: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """Stockham's fast transform along the first axis of [length, signals] parts."""
    length, signals = real.shape
    turns = arange(0, length, dtype=FLOAT64) / size_scalar(length, FLOAT64)
    angles = turns * (math.tau if inverse else -math.tau)
    cosine, sine = apply("cos", angles), apply("sin", angles)
    real, imaginary = (x.reshape((1, length, signals)) for x in (real, imaginary))
    radices = _radices(length)
    for done, radix in enumerate(radices, 1):
        left = sizes.product(radices[done:])
        real, imaginary = _stage(real, imaginary, cosine, sine, radix, left)
    return real.reshape((length, signals)), imaginary.reshape((length, signals))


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
    mirrored, given, others = inverse and one_sided, x.shape[axis], replaced(x.shape[:-1], axis)
    size = (2 * (given - 1) if mirrored else given) if length is None else length
    scope.require_at_most(1, size, "a Fourier transform cannot have the length ", size)
    size = sizes.maximum(size, 0)

    def part(which: int) -> Tensor:
        def element(n: Size, *at: Size) -> Expr:
            source = sizes.minimum(n, size - n) if mirrored else n
            value = expr.cast(x[(*at[:axis], source, *at[axis:], which)], FLOAT64)
            value = expr.guarded([size - 2 * n], value, -value) if mirrored and which else value
            return expr.guarded([given - 1 - source, x.shape[-1] - 1 - which], value, 0)

        return tabulate((size, *others), element).reshape((size, sizes.product(others)))

    parts = _transform(part(0), part(1), inverse)
    result = stack(parts[:1] if mirrored else parts, -1)
    if inverse:
        result = result / size_scalar(size, FLOAT64)
    elif one_sided:
        result = narrow(result, 0, 0, size // 2 + 1)
    result = result.astype(x.dtype).reshape((result.shape[0], *others, result.shape[-1]))
    return move_axis(result, 0, axis)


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
