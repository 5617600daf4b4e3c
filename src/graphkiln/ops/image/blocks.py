"""Operators that move blocks of an image between its channels and its spatial axes."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.addressing import flatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.views import require_shape


def _divided(extent: Size, parts: Size) -> Size:
    message = ("an axis of size ", extent, " does not divide into blocks of ", parts)
    scope.require_at_most(1, parts, *message)
    scope.require_at_most(extent % parts, 0, *message)
    return extent // parts


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """[N, C * block * block, H, W] to [N, C, H * block, W * block].

    With `channels_first`, C is the slowest part of the input's channel axis, else the fastest.
    """
    batch, depth, height, width = x.shape
    channels = _divided(depth, block * abs(block))
    if channels_first:
        parts = x.reshape((batch, channels, block, block, height, width))
        parts = parts.transpose((0, 1, 4, 2, 5, 3))
    else:
        parts = x.reshape((batch, block, block, channels, height, width))
        parts = parts.transpose((0, 3, 4, 1, 5, 2))
    return parts.reshape((batch, channels, height * block, width * block))


def space_to_depth(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = x.shape
    rows, columns = _divided(height, block), _divided(width, block)
    parts = x.reshape((batch, channels, rows, block, columns, block))
    parts = parts.transpose((0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return parts.reshape((batch, channels * block * block, rows, columns))


def col2im(
    x: Tensor,
    image: Sequence[Size],
    window: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Tensor:
    """Add up [N, C * window, places] sliding windows into an [N, C, *image] tensor."""
    if min((*strides, *dilations), default=1) < 1:
        raise InputError("strides and dilations must be positive")
    batch, depth, count = x.shape
    image, window = require_shape(image), require_shape(window)
    channels = _divided(depth, sizes.product(window))
    axes = list(zip(image, window, strides, dilations, padding, strict=True))
    places = require_shape([(n + sum(p) - d * (k - 1) - 1) // s + 1 for n, k, s, d, p in axes])
    scope.require_equal(sizes.product(places), count, "the windows must cover the image")

    def term(at: Shape, tap: Shape) -> Expr:
        starts = [at[2 + k] + padding[k][0] - tap[k] * dilations[k] for k in range(len(axes))]
        place = [start // stride for start, stride in zip(starts, strides, strict=True)]
        aligned = [-(start % stride) for start, stride in zip(starts, strides, strict=True)]
        value = x[at[0], flatten((at[1], *tap), (channels, *window)), flatten(place, places)]
        return expr.guarded([*expr.inside(place, places), *aligned], value, 0)

    return build.reduce("add", (batch, channels, *image), window, term)
