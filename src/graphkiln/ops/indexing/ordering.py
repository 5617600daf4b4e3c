"""Operators that depend on the order along an axis: running totals, top-k and unique."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import build, control, expr, scope
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, constant, tabulate
from graphkiln.ops.creation import arange, full, size_scalar
from graphkiln.ops.indexing.gather_scatter import flat_nonzero, gather, scatter_elements
from graphkiln.ops.views import concat, flatten, flip, move_axis, narrow, normalize_axis, replaced


def cumulative(
    combine: Combine, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    axis = normalize_axis(axis, x.rank)

    def before(*at: Size) -> Expr:
        position = at[axis] + (1 if reverse else -1)
        inside = expr.inside([position], [x.shape[axis]])
        start = expr.identity_of(combine, x.dtype)
        return expr.guarded(inside, x[replaced(at, axis, position)], start)

    return build.scan(combine, tabulate(x.shape, before) if exclusive else x, axis, reverse)


def top_k(x: Tensor, k: Size, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values, in order, and their positions. Of equal values the earlier comes first."""
    axis = normalize_axis(axis, x.rank)
    scope.require_at_most(0, k, "cannot take the top ", k)
    scope.require_at_most(k, x.shape[axis], "cannot take the top ", k, " of ", x.shape[axis])
    positions = build.argsort(x, axis, descending=largest, count=k)

    def value(*at: Size) -> Expr:
        return x[replaced(at, axis, build.clamped_index(positions[at], x.shape[axis]))]

    return tabulate(positions.shape, value), positions


class Distinct(NamedTuple):
    values: Tensor
    first_positions: Tensor
    inverse: Tensor
    counts: Tensor


def _lexical_order(rows: Tensor) -> Tensor:
    """A stable sort by each column in turn, from the last, orders whole rows."""
    count, width = rows.shape
    if width == 1:
        return build.argsort(rows.reshape([count]), 0)

    def step(iteration: Tensor, carried: Sequence[Tensor]) -> control.Step:
        keys = gather(gather(flip(rows, 1), iteration, 1), carried[0])
        return constant(True), [gather(carried[0], build.argsort(keys, 0))], []

    return control.loop(size_scalar(width), constant(True), [arange(0, count)], step)[0]


def unique(x: Tensor, axis: int, ascending: bool = True) -> Distinct:
    """The distinct slices along an axis, sorted or in order of first appearance."""
    axis = normalize_axis(axis, x.rank)
    rows = flatten(move_axis(x, axis, 0), 1)
    count, width = rows.shape
    order = _lexical_order(rows)
    ranked = gather(rows, order)

    def differs(at: Sequence[Size], point: Sequence[Size]) -> Expr:
        (i,), (j,) = at, point
        change = expr.cast(expr.call("ne", ranked[i, j], ranked[i - 1, j]), INT64)
        return expr.guarded([i - 1], change, 1)

    is_first = build.reduce("add", [count], [width], differs).astype(BOOL)
    starts = flat_nonzero(is_first)
    ends = narrow(concat([starts, size_scalar(count).reshape([1])], 0), 0, 1, starts.shape[0])
    groups = build.scan("add", is_first.astype(INT64), 0) - 1
    inverse = scatter_elements(full([count], 0, INT64), order, groups)
    first, counts = gather(order, starts), ends - starts
    if not ascending:
        appearance = build.argsort(first, 0)
        first, counts = gather(first, appearance), gather(counts, appearance)
        inverse = gather(build.argsort(appearance, 0), inverse)
    return Distinct(gather(x, first, axis), first, inverse, counts)
