"""Convolutions of [batch, channels, *spatial] tensors, over the channels-last primitive."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.addressing import flatten, unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.nn.norms import per_channel
from graphkiln.ops.nn.windows import Window, spatial_shape
from graphkiln.ops.precision import as_factor

_SMALL_MULTIPLIERS = (2, 3, 4)


def _convolve(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """`filters` and the result have the primitive's layout."""
    return build.conv(
        as_factor(x).transpose([0, *range(2, x.rank), 1]),
        as_factor(filters),
        [window.stride for window in windows],
        [window.dilation for window in windows],
        [(window.before, window.after) for window in windows],
        groups,
    )


def require_fit(x: Tensor, weights: Tensor, windows: Sequence[Window]) -> None:
    spatial_shape(x, windows)
    taps = tuple(window.taps for window in windows)
    if spatial_shape(weights, windows) != taps:
        raise InputError(f"weights of shape {weights.shape} do not fit a window of {taps}")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + per_channel(bias, x)


def _repeated(x: Tensor, times: Size) -> Tensor:
    shape = (x.shape[0], x.shape[1] * times, *x.shape[2:])
    return tabulate(shape, lambda image, channel, *at: x[image, channel // times, *at])


def conv(
    x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """`weights` is [filters, channels / groups, *taps]."""
    require_fit(x, weights, windows)
    filters, depth = weights.shape[:2]
    if (
        depth == 1
        and x.shape[1] == groups > 1
        and filters in [groups * n for n in _SMALL_MULTIPLIERS]
    ):
        # Each channel is repeated for its few filters, which would otherwise leave lanes idle.
        x, groups = _repeated(x, filters // groups), filters
    result = _convolve(x, weights.transpose([*range(2, x.rank), 1, 0]), windows, groups)
    return _biased(result.transpose([0, x.rank - 1, *range(1, x.rank - 1)]), bias).astype(x.dtype)


def _gathering(window: Window, extent: Size) -> tuple[Window, Size]:
    """The unit-stride window that computes a transposed one's results, a stride's worth at a time.

    Also gives where the wanted results start among those computed.
    """
    taps = window.taps // window.stride
    lead = (taps - 1) * window.dilation
    first = sizes.minimum(window.before // window.stride, lead)
    last = (window.before + window.span(extent) - 1) // window.stride
    gathering = Window(taps, 1, window.dilation, lead - first, sizes.maximum(last + 1 - extent, 0))
    return gathering, window.before - first * window.stride


def _by_phases(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int, shape: Shape
) -> Tensor:
    """Sub-pixel convolution: each offset within the stride is a filter over its own taps."""
    gathering, starts = zip(*map(_gathering, windows, x.shape[2:]), strict=True)
    depth, width = weights.shape[0] // groups, weights.shape[1]
    layout = (groups, *(window.stride for window in windows), width)

    def weight(*at: Size) -> Expr:
        group, *phases, member = unflatten(at[-1], layout)
        axes = zip(windows, at[:-2], phases, strict=True)
        taps = (w.taps - (tap + 1) * w.stride + phase for w, tap, phase in axes)
        return weights[group * depth + at[-2], member, *taps]

    filters = tabulate([*(w.taps for w in gathering), depth, sizes.product(layout)], weight)
    phased = _convolve(x, filters, gathering, groups)

    def interleaved(batch: Size, channel: Size, *at: Size) -> Expr:
        places = [(i + start, w.stride) for i, start, w in zip(at, starts, windows, strict=True)]
        phases = (place % stride for place, stride in places)
        column = flatten((channel // width, *phases, channel % width), layout)
        return phased[batch, *(place // stride for place, stride in places), column]

    return tabulate(shape, interleaved)


def _by_overlap(
    x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int, shape: Shape
) -> Tensor:
    """GEMM and col2im: multiply every element by every tap, then add up what overlaps."""
    depth, width = weights.shape[0] // groups, weights.shape[1]
    values, layout = as_factor(x), (groups, *weights.shape[2:], width)

    def weight(*at: Size) -> Expr:
        group, *taps, member = unflatten(at[-1], layout)
        return weights[group * depth + at[-2], member, *taps]

    filters = tabulate([*[1] * len(windows), depth, sizes.product(layout)], weight)
    products = _convolve(x, filters, [Window(1)] * len(windows), groups)
    by_tap = as_factor(weights).transpose([*range(2, x.rank), 0, 1])

    def term(at: Shape, point: Shape) -> Expr:
        taps, source, conditions = [], [], []
        for window, i, k in zip(windows, at[2:], point, strict=True):
            place, stride = i + window.before, window.stride
            if window.dilation == 1:
                taps.append(place % stride + k * stride)
                source.append(place // stride - k)
                conditions.append(window.taps - 1 - taps[-1])
            else:
                taps.append(k)
                source.append((place - k * window.dilation) // stride)
                conditions.append(-((place - k * window.dilation) % stride))
        group, member = at[1] // width, at[1] % width
        if depth == 1:
            # With nothing to add up across channels, storing the products would gain nothing.
            value = values[at[0], group, *source] * by_tap[*taps, group, member]
        else:
            value = products[at[0], *source, flatten((group, *taps, member), layout)]
        return expr.guarded([*conditions, *expr.inside(source, x.shape[2:])], value, 0)

    steps = [sizes.ceildiv(w.taps, w.stride) if w.dilation == 1 else w.taps for w in windows]
    return build.reduce("add", shape, steps, term)


def conv_transpose(
    x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """The adjoint of `conv`: `weights` is [channels, filters / groups, *taps].

    Padding crops the result, and negative padding extends it.
    """
    require_fit(x, weights, windows)
    channels, width = weights.shape[:2]
    if groups < 1 or channels % groups != 0:
        raise InputError(f"{channels} channels do not make {groups} groups")
    spatial = [window.span(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]
    for extent in spatial:
        scope.require_at_most(1, extent, "the padding leaves an axis of ", extent, " elements")
    shape = (x.shape[0], groups * width, *(sizes.maximum(extent, 0) for extent in spatial))
    # Phases with unequal numbers of taps would have to be filled up with zeros.
    equal = all(w.stride == 1 or (w.dilation == 1 and w.taps % w.stride == 0) for w in windows)
    depthwise = channels == groups and width == 1
    method = _by_phases if equal and not depthwise else _by_overlap
    return _biased(method(x, weights, windows, groups, shape), bias).astype(x.dtype)
