"""Convolutions of [batch, channels, *spatial] tensors, over the channels-last primitive."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.addressing import flatten, unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.norms import per_channel
from graphkiln.ops.precision import widened
from graphkiln.ops.windows import Window, spatial_shape


def _convolve(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """`filters` and the result have the primitive's layout."""
    return build.conv(
        widened(x).transpose([0, *range(2, x.rank), 1]),
        widened(filters),
        [window.stride for window in windows],
        [window.dilation for window in windows],
        [(window.before, window.after) for window in windows],
        groups,
    )


def _check(x: Tensor, weights: Tensor, windows: Sequence[Window]) -> None:
    spatial_shape(x, windows)
    taps = tuple(window.taps for window in windows)
    if spatial_shape(weights, windows) != taps:
        raise InputError(f"weights of shape {weights.shape} do not fit a window of {taps}")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + per_channel(bias, x)


def conv(
    x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """`weights` is [filters, channels / groups, *taps]."""
    _check(x, weights, windows)
    result = _convolve(x, weights.transpose([*range(2, x.rank), 1, 0]), windows, groups)
    return _biased(result.transpose([0, x.rank - 1, *range(1, x.rank - 1)]), bias).astype(x.dtype)


def _gathering(window: Window, extent: Size) -> tuple[Window, Size]:
    """The unit-stride window that computes a transposed one's results, a stride's worth at a time.

    Also gives where the wanted results start among those computed.
    """
    if window.stride == 1:
        taps, dilation = window.taps, window.dilation
    else:
        taps, dilation = sizes.ceildiv(window.reach, window.stride), 1
    assert isinstance(taps, int)
    lead = (taps - 1) * dilation
    first = sizes.minimum(window.before // window.stride, lead)
    last = (window.before + window.span(extent) - 1) // window.stride
    gathering = Window(taps, 1, dilation, lead - first, sizes.maximum(last + 1 - extent, 0))
    return gathering, window.before - first * window.stride


def conv_transpose(
    x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """The adjoint of `conv`: `weights` is [channels, filters / groups, *taps].

    Padding crops the result, and negative padding extends it. Each phase of the stride meets only
    some of the taps, so it is a filter of its own, and the phases are interleaved afterwards.
    """
    _check(x, weights, windows)
    channels, width = weights.shape[:2]
    if groups < 1 or channels % groups != 0:
        raise InputError(f"{channels} channels do not make {groups} groups")
    spatial = [window.span(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]
    for extent in spatial:
        scope.require_at_most(1, extent, "the padding leaves an axis of ", extent, " elements")
    gathering, starts = zip(*map(_gathering, windows, x.shape[2:]), strict=True)
    depth, layout = channels // groups, (groups, *(window.stride for window in windows), width)

    def weight(*at: Size) -> Expr:
        group, *phases, member = unflatten(at[-1], layout)
        taps, conditions = [], []
        for window, outer, tap, phase in zip(windows, gathering, at[:-2], phases, strict=True):
            offset = (outer.taps - 1 - tap) * outer.dilation * window.stride + phase
            taps.append(offset // window.dilation)
            conditions += [window.reach - 1 - offset, -(offset % window.dilation)]
        return expr.guarded(conditions, weights[group * depth + at[-2], member, *taps], 0)

    filters = tabulate([*(w.taps for w in gathering), depth, sizes.product(layout)], weight)
    phased = _convolve(x, filters, gathering, groups)

    def interleaved(batch: Size, channel: Size, *at: Size) -> Expr:
        places = [(i + start, w.stride) for i, start, w in zip(at, starts, windows, strict=True)]
        phases = (place % stride for place, stride in places)
        column = flatten((channel // width, *phases, channel % width), layout)
        return phased[batch, *(place // stride for place, stride in places), column]

    result = tabulate([x.shape[0], groups * width, *spatial], interleaved)
    return _biased(result, bias).astype(x.dtype)
