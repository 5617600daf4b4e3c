"""Data formats, and the windows that convolutions and pooling slide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from graphkiln.errors import FormatError, InputError
from graphkiln.frontends.onnx.arguments import choice
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.windows import Window

T = TypeVar("T")

_CHANNELS_FIRST = {
    **dict.fromkeys(("NHWC", "NDHWC", "CHANNELS_LAST"), False),
    **dict.fromkeys(("NCHW", "NCDHW", "CHANNELS_FIRST"), True),
}


@dataclass(frozen=True)
class Layout:
    """The operator library takes channels first. The transposes that this needs cancel later."""

    order: Sequence[int]

    @staticmethod
    def of(data_format: str, rank: int) -> "Layout":
        if rank < 3:
            raise InputError(f"an image needs at least 3 axes, but has {rank}")
        first = choice("data_format", data_format, _CHANNELS_FIRST)
        return Layout(range(rank) if first else (0, rank - 1, *range(1, rank - 1)))

    def enter(self, x: Tensor) -> Tensor:
        return x.transpose(self.order)

    def leave(self, x: Tensor) -> Tensor:
        return x.transpose([self.order.index(axis) for axis in range(x.rank)])

    def arranged(self, values: Sequence[T]) -> list[T]:
        """One value for each axis, in the library's order."""
        if len(values) != len(self.order):
            raise FormatError(f"{tuple(values)} does not give one value for each of the axes")
        return [values[axis] for axis in self.order]


def windows(
    extents: Sequence[Size],
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
    explicit: Sequence[int] = (),
) -> list[Window]:
    """One for every axis, batch and channels too."""
    plain = [Window(*x) for x in zip(taps, strides, dilations or [1] * len(taps), strict=True)]
    if choice("padding", padding, {"VALID": False, "SAME": False, "EXPLICIT": True}):
        amounts = zip(plain, explicit[::2], explicit[1::2], strict=True)
        return [replace(x, before=before, after=after) for x, before, after in amounts]
    if padding == "VALID":
        return plain
    return [x if x.taps == 1 else x.same(n) for x, n in zip(plain, extents, strict=True)]
