"""ONNX's convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln.frontends.common.arguments import one_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.frontends.onnx.translation.windows import (
    AutoPad,
    explicit_windows,
    listed,
    taps_of,
    windows_over,
)
from graphkiln.ir import sizes
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.windows import spatial_shape


@converts("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    windows = windows_over(x, kernel_shape or taps_of(weights), strides, dilations, pads, auto_pad)
    return ops.conv(x, weights, bias, windows, group)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    one_of("auto_pad", auto_pad, AutoPad)
    pads = pads if auto_pad == "NOTSET" and not output_shape else ()
    windows = explicit_windows(kernel_shape or taps_of(weights), strides, dilations, pads)
    extras = listed("output_padding", output_padding, len(windows), 0)
    # Some exporters list the batch and the channels too.
    targets = listed("output_shape", output_shape[-len(windows) :], len(windows), 0)
    for axis, extent in enumerate(spatial_shape(x, windows)):
        window, extra = windows[axis], extras[axis]
        if output_shape or auto_pad.startswith("SAME"):
            target = targets[axis] if output_shape else extent * window.stride
            surplus = window.span(extent) + extra - target
            window = window.padded(sizes.maximum(surplus, 0), auto_pad != "SAME_UPPER")
            extra_after = extra + sizes.maximum(-surplus, 0)
        else:
            extra_after = extra
        windows[axis] = replace(window, after=window.after - extra_after)
    return ops.conv_transpose(x, weights, bias, windows, group)
