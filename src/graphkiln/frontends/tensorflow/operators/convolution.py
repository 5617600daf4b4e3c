"""Convolutions. Weights are [*taps, channels / groups, filters]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln import ops
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.common.contract import AttributeGroup, Images, Rank3, Rank4
from graphkiln.frontends.tensorflow.operators.images import resize_bilinear
from graphkiln.frontends.tensorflow.operators.views import mirror_pad
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.windows import Layout, windows
from graphkiln.ir import build, expr, scope
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.nn.windows import Window


def _fixed(shape: Sequence[Size]) -> list[int]:
    for size in shape:
        if not isinstance(size, int):
            raise undecided(f"its weights need a fixed shape, not {tuple(shape)}", size)
    return [size for size in shape if isinstance(size, int)]


def _spatial(
    layout: Layout,
    shape: Sequence[Size],
    taps: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
    explicit: Sequence[int] = (),
) -> list[Window]:
    if not len(shape) == len(taps) + 2 == len(layout.order):
        raise InputError(
            f"a window of shape {tuple(taps)} does not fit an image of shape {tuple(shape)}"
        )
    arranged = [1, 1, *_fixed(taps)]
    given = [arranged[layout.order.index(axis)] for axis in range(len(shape))]
    found = layout.arranged(windows(shape, given, strides, dilations, padding, explicit))
    if found[:2] != [Window(1)] * 2:
        raise UnsupportedError("a window cannot stride or pad along the batch or the channels")
    return found[2:]


@dataclass(frozen=True, kw_only=True)
class _ConvAttributes(AttributeGroup):
    strides: Sequence[int]
    padding: str
    explicit_paddings: Sequence[int] = ()
    data_format: str = "NHWC"
    dilations: Sequence[int] = ()

    def over(self, layout: Layout, shape: Sequence[Size], taps: Sequence[int]) -> list[Window]:
        return _spatial(
            layout, shape, taps, self.strides, self.dilations, self.padding, self.explicit_paddings
        )


def _groups(channels: Size, depth: int) -> int:
    return max(channels // depth, 1) if isinstance(channels, int) and depth else 1


def _filters_first(weights: Tensor) -> Tensor:
    return weights.transpose([weights.rank - 1, weights.rank - 2, *range(weights.rank - 2)])


@converts("Conv2D", "Conv3D")
def conv(x: Tensor, weights: Images, *, window: _ConvAttributes) -> Tensor:
    layout = Layout.of(window.data_format, x.rank)
    *taps, depth, _ = _fixed(weights.shape)
    sliding = window.over(layout, x.shape, taps)
    x = layout.enter(x)
    groups = _groups(x.shape[1], depth)
    return layout.leave(ops.conv(x, _filters_first(weights), None, sliding, groups))


@converts("FusedPadConv2D")
def pad_and_conv(
    x: Tensor, amounts: Tensor, weights: Rank4, *, mode: str, strides: Sequence[int], padding: str
) -> Tensor:
    window = _ConvAttributes(strides=strides, padding=padding)
    return conv(mirror_pad(x, amounts, mode=mode), weights, window=window)


@converts("FusedResizeAndPadConv2D")
def resize_pad_and_conv(
    x: Tensor,
    size: Tensor,
    amounts: Tensor,
    weights: Rank4,
    *,
    mode: str,
    strides: Sequence[int],
    padding: str,
    resize_align_corners: bool = False,
) -> Tensor:
    x = resize_bilinear(x, size, align_corners=resize_align_corners).astype(x.dtype)
    return pad_and_conv(x, amounts, weights, mode=mode, strides=strides, padding=padding)


def _as_groups(weights: Tensor) -> Tensor:
    """[*taps, channels, multiplier] as the weights of one group for each channel."""
    *taps, channels, multiplier = weights.shape
    return weights.reshape([*taps, 1, channels * multiplier])


@converts("DepthwiseConv2dNative")
def depthwise_conv(x: Tensor, weights: Rank4, *, window: _ConvAttributes) -> Tensor:
    layout = Layout.of(window.data_format, x.rank)
    *taps, channels, _ = _fixed(weights.shape)
    sliding = window.over(layout, x.shape, taps)
    filters = _filters_first(_as_groups(weights))
    return layout.leave(ops.conv(layout.enter(x), filters, None, sliding, channels))


@converts("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(sizes: Tensor, weights: Images, x: Tensor, *, window: _ConvAttributes) -> Tensor:
    """The adjoint of the convolution that takes an image of these sizes to the shape of `x`."""
    layout, shape = Layout.of(window.data_format, x.rank), ops.read_sizes(sizes)
    *taps, depth, _ = _fixed(weights.shape)
    x = layout.enter(x)
    if len(shape) == len(taps):
        arranged = [x.shape[0], depth, *shape]
        shape = [arranged[layout.order.index(axis)] for axis in range(x.rank)]
    sliding = window.over(layout, shape, taps)
    _, channels, *extents = layout.arranged(shape)
    for axis, (own, extent) in enumerate(zip(sliding, extents, strict=True)):
        count = x.shape[2 + axis]
        scope.require_equal(own.count(extent), count, "the result's shape must fit the input")
        sliding[axis] = replace(own, after=own.after + own.span(count) - extent)
    groups = _groups(channels, depth)
    return layout.leave(ops.conv_transpose(x, _filters_first(weights), None, sliding, groups))


@converts("ExtractImagePatches")
def patches(
    x: Rank4, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> Tensor:
    down, across = _spatial(Layout.of("NHWC", 4), x.shape, ksizes[1:3], strides, rates, padding)
    batch, height, width, channels = x.shape

    def element(image: Size, row: Size, column: Size, i: Size, j: Size, channel: Size) -> Expr:
        source = (image, down.position(row, i), across.position(column, j), channel)
        return expr.guarded(expr.inside(source, x.shape), x[source], 0)

    grid = (batch, down.count(height), across.count(width))
    found = tabulate((*grid, down.taps, across.taps, channels), element)
    return found.reshape((*grid, down.taps * across.taps * channels))


@converts("Dilation2D")
def dilate(
    x: Rank4, weights: Rank3, *, strides: Sequence[int], rates: Sequence[int], padding: str
) -> Tensor:
    down, across = _spatial(
        Layout.of("NHWC", 4), x.shape, weights.shape[:2], strides, rates, padding
    )
    batch, height, width, channels = x.shape
    scope.require_equal(weights.shape[2], channels, "the channels must agree")

    def term(at: Shape, tap: Shape) -> Expr:
        source = (at[0], down.position(at[1], tap[0]), across.position(at[2], tap[1]), at[3])
        value = x[source] + weights[*tap, at[3]]
        return expr.guarded(expr.inside(source, x.shape), value, expr.identity_of("max", x.dtype))

    shape = (batch, down.count(height), across.count(width), channels)
    return build.reduce("max", shape, weights.shape[:2], term)
