"""How a window slides along one axis, for pooling and convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln.errors import InputError
from graphkiln.ir import scope, sizes
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor

_FEW_TAPS = 32


@dataclass(frozen=True)
class Window:
    taps: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    overhang: bool = False
    """Whether a last window that runs past the padding is kept, as in "ceil mode"."""

    def __post_init__(self) -> None:
        if min(self.taps, self.stride, self.dilation) < 1:
            raise InputError(
                "a window's size, stride and dilation must be positive, "
                f"not {self.taps}, {self.stride} and {self.dilation}"
            )

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded(self, total: Size, extra_first: bool) -> "Window":
        """With padding shared between the two ends."""
        less, more = total // 2, total - total // 2
        before, after = (more, less) if extra_first else (less, more)
        return replace(self, before=before, after=after)

    def same(self, extent: Size, extra_first: bool = False) -> "Window":
        """Padded so that there is one window for each stride that starts inside the axis."""
        covered = (sizes.ceildiv(extent, self.stride) - 1) * self.stride + self.reach
        return self.padded(sizes.maximum(covered - extent, 0), extra_first)

    def padded_over_overhang(self, extent: Size) -> "Window":
        """The same windows, with padding for the last one to lie in."""
        after = self.after + self.span(self.count(extent)) - extent
        return replace(self, after=after, overhang=False)

    def count(self, extent: Size) -> Size:
        """How many windows an axis has."""
        padded = extent + self.before + self.after
        room = padded + (self.stride - 1 if self.overhang else 0)
        message = ("a window of ", self.reach, " does not fit in ", padded)
        scope.require_at_most(self.reach, room, *message)
        count = (room - self.reach) // self.stride + 1
        if self.overhang:
            count = sizes.minimum(count, sizes.ceildiv(extent + self.before, self.stride))
        return sizes.maximum(count, 0)

    def span(self, count: Size) -> Size:
        """The extent that `count` windows cover, less the padding."""
        return (count - 1) * self.stride + self.reach - self.before - self.after

    def position(self, window: Size, tap: Size) -> Size:
        """Where a tap lies on the axis. Padding lies outside it."""
        return window * self.stride + tap * self.dilation - self.before

    def taps_inside(self, extent: Size, count: Size) -> tuple[Size, Size]:
        """The first tap that any of `count` windows has inside the axis, and the number from there.

        A window that has few taps to lose keeps them all, rather than get an open number of them.
        """
        first = sizes.maximum(sizes.ceildiv(-self.position(count - 1, 0), self.dilation), 0)
        stop = sizes.minimum(sizes.ceildiv(extent + self.before, self.dilation), self.taps)
        outside = self.before + self.after + (self.stride - 1 if self.overhang else 0)
        if sizes.free_of(first, stop) and sizes.at_most(
            sizes.minimum(outside, self.taps), _FEW_TAPS
        ):
            return 0, self.taps
        return first, sizes.maximum(stop - first, 0)


def spatial_shape(x: Tensor, windows: Sequence[object]) -> Shape:
    """The axes after batch and channels, of which there must be one for each window."""
    if x.rank != len(windows) + 2:
        raise InputError(
            f"a {len(windows)}-dimensional window needs a tensor of rank {len(windows) + 2}, "
            f"but the shape is {x.shape}"
        )
    return x.shape[2:]
