"""Colour spaces. The last axis holds the three components, and a hue is a fraction of a turn."""

from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops.elementwise import clip, combine_all, where
from graphkiln.ops.views import concat, split


def to_hsv(rgb: Tensor) -> Tensor:
    red, green, blue = parts = split(rgb, -1, [1] * 3)
    value = combine_all("max", parts)
    span = value - combine_all("min", parts)
    sixths = where(apply("eq", green, value), (blue - red) / span + 2, (red - green) / span + 4)
    sixths = where(apply("eq", red, value), (green - blue) / span, sixths)
    hue = where(apply("lt", 0, span), sixths / 6, 0)
    saturation = where(apply("lt", 0, value), span / value, 0)
    return concat([where(apply("lt", hue, 0), hue + 1, hue), saturation, value], -1)


def from_hsv(hsv: Tensor) -> Tensor:
    hue, saturation, value = split(hsv, -1, [1] * 3)
    turns = hue + constant([0, 2 / 3, 1 / 3], hsv.dtype)
    pure = clip(apply("abs", (turns - apply("floor", turns)) * 6 - 3) - 1, 0, 1)
    return (1 - saturation + saturation * pure) * value
