"""ONNX's convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln.frontends.common.arguments import one_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.frontends.onnx.translation.windows import (
    AutoPad,
    ConvAttributes,
    explicit_windows,
    listed,
)
from graphkiln.ir import sizes
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.windows import spatial_shape


@converts("Conv")
def conv(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, *, window: ConvAttributes
) -> Tensor:
    return ops.conv(x, weights, bias, window.over(x, window.taps(weights)), window.group)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    window: ConvAttributes,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    auto_pad = window.auto_pad
    one_of("auto_pad", auto_pad, AutoPad)
    pads = window.pads if auto_pad == "NOTSET" and not output_shape else ()
    windows = explicit_windows(window.taps(weights), window.strides, window.dilations, pads)
    extras = listed("output_padding", output_padding, len(windows), 0)
    # Some exporters list the batch and the channels too.
    targets = listed("output_shape", output_shape[-len(windows) :], len(windows), 0)
    for axis, extent in enumerate(spatial_shape(x, windows)):
        own, extra = windows[axis], extras[axis]
        if output_shape or auto_pad.startswith("SAME"):
            target = targets[axis] if output_shape else extent * own.stride
            surplus = own.span(extent) + extra - target
            own = own.padded(sizes.maximum(surplus, 0), auto_pad != "SAME_UPPER")
            extra_after = extra + sizes.maximum(-surplus, 0)
        else:
            extra_after = extra
        windows[axis] = replace(own, after=own.after - extra_after)
    return ops.conv_transpose(x, weights, bias, windows, window.group)
