"""Pooling of [batch, channels, *spatial] tensors to a given size, in windows that may overlap."""

from collections.abc import Callable, Sequence

from graphkiln.ir import build, expr, sizes
from graphkiln.ir.addressing import flatten
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.precision import widened
from graphkiln.ops.reductions import attains


def _window(i: Size, extent: Size, count: Size) -> tuple[Size, Size]:
    """The start and the length."""
    if (step := sizes.exact_quotient(extent, count)) is not None:
        return i * step, step
    start = i * extent // count
    return start, sizes.ceildiv((i + 1) * extent, count) - start


def _over_windows(
    combine: Combine, x: Tensor, counts: Sequence[Size], term: Callable[[Shape, Shape], Expr]
) -> Tensor:
    """Combine `term(result's indices, indices in x)`."""
    axes = list(zip(x.shape[2:], counts, strict=True))
    longest = [sizes.exact_quotient(n, count) or sizes.ceildiv(n, count) + 1 for n, count in axes]

    def at_tap(at: Shape, taps: Shape) -> Expr:
        starts, lengths = zip(*map(_window, at[2:], x.shape[2:], counts), strict=True)
        value = term(at, (*at[:2], *(start + tap for start, tap in zip(starts, taps, strict=True))))
        return expr.guarded(
            expr.inside(taps, lengths), value, expr.identity_of(combine, value.dtype)
        )

    return build.reduce(combine, (*x.shape[:2], *counts), longest, at_tap)


def adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Tensor:
    values = widened(x)
    total = _over_windows("add", x, counts, lambda _, source: values[source])

    def mean(*at: Size) -> Expr:
        return total[at] / sizes.product(n for _, n in map(_window, at[2:], x.shape[2:], counts))

    return tabulate(total.shape, mean).astype(x.dtype)


def adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """Also gives where each window's first maximum lies in the flattened spatial axes."""
    largest, spatial = _over_windows("max", x, counts, lambda _, source: x[source]), x.shape[2:]

    def offset(at: Shape, source: Shape) -> Expr:
        here = expr.size_value(flatten(source[2:], spatial))
        return expr.where(attains(x[source], largest[at]), here, sizes.product(spatial))

    return largest, _over_windows("min", x, counts, offset)
