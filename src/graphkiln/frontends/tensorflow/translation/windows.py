"""Data formats, and the windows that convolutions and pooling slide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import choice, counted
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.windows import Window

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
    rank = len(extents)
    taps, strides = counted("ksize", taps, rank), counted("strides", strides, rank)
    plain = list(map(Window, taps, strides, counted("dilations", dilations or [1] * rank, rank)))
    if choice("padding", padding, {"VALID": False, "SAME": False, "EXPLICIT": True}):
        explicit = counted("explicit_paddings", explicit, 2 * rank)
        amounts = zip(plain, explicit[::2], explicit[1::2], strict=True)
        return [replace(x, before=before, after=after) for x, before, after in amounts]
    if padding == "VALID":
        return plain
    return [x if x.taps == 1 else x.same(n) for x, n in zip(plain, extents, strict=True)]
