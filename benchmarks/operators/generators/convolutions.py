"""Convolutions and their transposes, in one to three dimensions."""

import math

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import Shape, feature_map

# Small enough for a dense 3x3 convolution to take a few milliseconds.
_MAPS = ((1, 64, 56, 56), (1, 128, 28, 28), (1, 256, 14, 14), (1, 512, 7, 7), (1, 32, 80, 120))


def _conv(
    draw: Draw,
    x: str,
    channels: Shape,
    window: Shape,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> str:
    """With the padding that keeps the size, unless the windows do not overlap."""
    (inputs, outputs), rank = channels, len(window)
    depth = inputs // groups
    filters = draw.weights(outputs, depth, *window, fan_in=depth * math.prod(window))
    pads = [0 if n == stride else n // 2 * dilation for n in window] * 2
    steps = {"strides": [stride] * rank, "dilations": [dilation] * rank}
    return draw.node("Conv", x, filters, draw.weights(outputs), pads=pads, group=groups, **steps)


def _on_image(draw: Draw, shape: Shape, window: Shape, **how: int) -> str:
    channels = shape[1]
    y = _conv(draw, draw.image(*shape), (channels, channels), window, **how)
    return draw.after_image(y, channels)


@draws(4)
def dense(draw: Draw) -> str:
    window, stride = draw.pick(((1, 1), 1), ((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((1, 7), 1))
    return _on_image(draw, feature_map(draw, *_MAPS), window, stride=stride)


@draws(2)
def few_channels(draw: Draw) -> str:
    """A network's first layer or its last."""
    channels, side, window, stride = draw.pick(
        ((3, 64), 224, 7, 2),
        ((3, 32), 320, 3, 2),
        ((3, 384), 224, 16, 16),
        ((1, 32), 160, 3, 1),
        ((64, 3), 128, 3, 1),
        ((32, 1), 256, 1, 1),
    )
    x = draw.input(*feature_map(draw, (1, channels[0], side, side)))
    return _conv(draw, x, channels, (window, window), stride)


@draws(2)
def dilated(draw: Draw) -> str:
    shape = feature_map(draw, (1, 256, 28, 28), (1, 128, 33, 33))
    return _on_image(
        draw, shape, (3, 3), dilation=draw.pick(draw.pick(2, 6, 12), draw.pick(24, 36))
    )


@draws(2)
def grouped(draw: Draw) -> str:
    shape = feature_map(draw, (1, 128, 56, 56), (1, 256, 28, 28), (1, 512, 14, 14))
    return _on_image(draw, shape, (3, 3), groups=draw.pick(2, 4, 8, 32))


@draws(3)
def depthwise(draw: Draw) -> str:
    shape, (window, stride) = feature_map(draw), draw.pick((3, 1), (3, 2), (5, 1), (7, 1))
    return _on_image(draw, shape, (window, window), stride=stride, groups=shape[1])


@draws(3)
def audio(draw: Draw) -> str:
    channels, length, window, how = draw.pick(
        ((80, 384), 1500, 3, {}),
        ((1, 512), 16_000, 10, {"stride": 5}),
        ((64, 64), 8192, 7, {"dilation": 3}),
        ((256, 256), 500, 31, {"groups": 256}),
        ((1536, 1536), 256, 4, {"groups": 1536}),
        ((32, 1), 40_000, 7, {}),
    )
    x = draw.input(Axis("batch", 1), channels[0], Axis("length", length))
    return _conv(draw, x, channels, (window,), **how)


@draws(2)
def video(draw: Draw) -> str:
    channels, frames, side = draw.pick((32, 8, 28), (64, 4, 28), (16, 24, 24))
    window, groups = draw.pick(
        ((3, 3, 3), 1), ((1, 3, 3), 1), ((3, 1, 1), 1), ((3, 3, 3), channels)
    )
    extents = Axis("frames", frames), Axis("height", side), Axis("width", side)
    x = draw.input(Axis("batch", 1), channels, *extents)
    return _conv(draw, x, (channels, channels), window, groups=groups)


@draws(4)
def transposed(draw: Draw) -> str:
    """Learnt upsampling: dense, or one filter for each channel."""
    _, channels, _, _ = shape = feature_map(draw, *_MAPS[:3])
    groups, (window, stride) = draw.pick(1, channels), draw.pick((2, 2), (4, 2), (3, 2), (8, 4))
    outputs = channels // 4 if groups == 1 else channels
    filters = draw.weights(channels, outputs // groups, window, window, fan_in=channels // groups)
    steps = {"strides": [stride] * 2, "pads": [(window - stride) // 2] * 4}
    y = draw.node("ConvTranspose", draw.image(*shape), filters, group=groups, **steps)
    return draw.after_image(y, outputs)


@draws(1)
def vocoder(draw: Draw) -> str:
    channels, length, stride = draw.pick((256, 200, 8), (128, 1600, 4), (64, 8000, 2))
    x = draw.input(Axis("batch", 1), channels, Axis("length", length))
    filters = draw.weights(channels, channels // 2, 2 * stride, fan_in=channels)
    return draw.node("ConvTranspose", x, filters, strides=[stride], pads=[stride // 2] * 2)


@draws(1)
def of_constants(draw: Draw) -> str:
    """A learnt position map, convolved before it is added to the image."""
    _, channels, height, width = draw.pick(*_MAPS[:3])
    positions = _conv(draw, draw.weights(1, channels, height, width), (channels, channels), (3, 3))
    return draw.node("Add", draw.input(Axis("batch", 1), channels, height, width), positions)
