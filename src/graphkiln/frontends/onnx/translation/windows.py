"""The attributes with which ONNX describes the windows of pooling and convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.arguments import one_of
from graphkiln.frontends.common.contract import AttributeGroup
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.windows import Window, spatial_shape

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def listed(name: str, values: Sequence[int], count: int, default: int) -> Sequence[int]:
    if values and len(values) != count:
        raise FormatError(f"'{name}' must hold {count} values, but holds {len(values)}")
    return values or [default] * count


def taps_of(weights: Tensor) -> list[int]:
    fixed = [extent for extent in weights.shape if isinstance(extent, int)]
    if len(fixed) != weights.rank:
        raise UnsupportedError(
            f"a convolution's weights need a fixed shape, not {weights.shape}. Fix it with `shapes`"
        )
    return fixed[2:]


def explicit_windows(
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    ceil_mode: int = 0,
) -> list[Window]:
    rank = len(kernel_shape)
    strides = listed("strides", strides, rank, 1)
    dilations = listed("dilations", dilations, rank, 1)
    pads = listed("pads", pads, 2 * rank, 0)
    if min(pads, default=0) < 0:
        raise FormatError(f"'pads' cannot be negative, but is {tuple(pads)}")
    return [
        Window(taps, strides[k], dilations[k], pads[k], pads[rank + k], bool(ceil_mode))
        for k, taps in enumerate(kernel_shape)
    ]


@dataclass(frozen=True, kw_only=True)
class WindowAttributes(AttributeGroup):
    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: AutoPad = "NOTSET"

    def over(self, x: Tensor, taps: Sequence[int] = (), ceil_mode: int = 0) -> list[Window]:
        """`taps` takes the place of `kernel_shape`."""
        one_of("auto_pad", self.auto_pad, AutoPad)
        taps = taps or self.kernel_shape
        if self.auto_pad in ("NOTSET", "VALID"):
            pads = self.pads if self.auto_pad == "NOTSET" else ()
            return explicit_windows(taps, self.strides, self.dilations, pads, ceil_mode)
        windows = explicit_windows(taps, self.strides, self.dilations, ())
        axes = zip(windows, spatial_shape(x, windows), strict=True)
        return [window.same(extent, self.auto_pad == "SAME_LOWER") for window, extent in axes]


@dataclass(frozen=True, kw_only=True)
class ConvAttributes(WindowAttributes):
    kernel_shape: Sequence[int] = ()
    group: int = 1

    def taps(self, weights: Tensor) -> Sequence[int]:
        return self.kernel_shape or taps_of(weights)
