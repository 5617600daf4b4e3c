"""Pooling, and the operators that move windows between an image and columns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from graphkiln import ops
from graphkiln.frontends.torch.registry import converts
from graphkiln.ir import sizes
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.nn.adaptive_pooling import adaptive_average_pool, adaptive_max_pool
from graphkiln.ops.nn.windows import Window
from graphkiln.ops.precision import widened

T = TypeVar("T")


def per_axis(setting: Sequence[T], rank: int) -> list[T]:
    """One number stands for every axis."""
    return list(setting) * (rank if len(setting) == 1 else 1)


def _batched(rank: int, x: Tensor, pool: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """The batch axis is optional."""
    if x.rank == rank + 2:
        return list(pool(x))
    return [ops.squeeze(result, [0]) for result in pool(ops.unsqueeze(x, [0]))]


def _windows(
    rank: int,
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    overhang: bool,
) -> list[Window]:
    settings = [per_axis(x, rank) for x in (taps, strides or taps, dilations, padding, padding)]
    return [Window(n, s, d, a, b, overhang) for n, s, d, a, b in zip(*settings, strict=True)]


def _max_pool(
    rank: int,
    x: Tensor,
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    overhang: bool,
) -> list[Tensor]:
    windows = _windows(rank, taps, strides, padding, dilations, overhang)

    def pool(images: Tensor) -> list[Tensor]:
        within = apply(
            "mod", ops.max_pool_indices(images, windows), sizes.product(images.shape[2:])
        )
        return [ops.max_pool(images, windows), within]

    return _batched(rank, x, pool)


def _average_pool(
    rank: int,
    x: Tensor,
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    overhang: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    windows = _windows(rank, taps, strides, padding, [1], overhang)
    if divisor is None:
        return _batched(rank, x, lambda images: [ops.average_pool(images, windows, count_padding)])[
            0
        ]
    # The mean of multiples of the window's size is the sum, and exact for integers.
    whole = list(map(Window.padded_over_overhang, windows, x.shape[-rank:]))
    multiples = widened(x) * sizes.product(window.taps for window in windows)
    return (
        _batched(rank, multiples, lambda images: [ops.average_pool(images, whole, True)])[0]
        / divisor
    )


def _adaptive_average_pool(rank: int, x: Tensor, counts: Sequence[Size]) -> Tensor:
    return _batched(rank, x, lambda y: [adaptive_average_pool(y, per_axis(counts, rank))])[0]


def _adaptive_max_pool(rank: int, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    return _batched(rank, x, lambda y: adaptive_max_pool(y, per_axis(counts, rank)))


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    converts(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))


@converts("col2im")
def col2im(
    x: Tensor,
    image: Sequence[Size],
    taps: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    both_ends = [(n, n) for n in padding]
    return _batched(1, x, lambda y: [ops.col2im(y, image, taps, strides, dilations, both_ends)])[0]
