"""Operators whose positions come from data. An index out of range is an error at run time.

A negative index counts from the end or, with `from_end=False`, is out of range.
"""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import build, dtypes, expr, scope, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import BOOL, INT32, INT64
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.primitives import NonZero
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, elementwise, tabulate
from graphkiln.ops.creation import full
from graphkiln.ops.views import normalize_axes, normalize_axis, replaced


def _index(value: Expr, extent: Size, from_end: bool = True) -> Size:
    if not dtypes.is_integer(value.dtype):
        raise InputError(f"indices must be integers, not {value.dtype}")
    return build.checked_index(value, extent, from_end)


def _require_shape(x: Tensor, shape: Sequence[Size], what: str) -> None:
    if x.rank != len(shape):
        raise InputError(f"{what} have the shape {x.shape}, but need {tuple(shape)}")
    for have, want in zip(x.shape, shape, strict=True):
        scope.require_equal(have, want, f"{what} have the wrong shape")


def _require_updates(x: Tensor, updates: Tensor, shape: Sequence[Size]) -> None:
    if updates.dtype != x.dtype:
        raise InputError(f"a tensor of {x.dtype} cannot take updates of {updates.dtype}")
    _require_shape(updates, shape, "the updates")


def gather(x: Tensor, indices: Tensor, axis: int = 0, *, from_end: bool = True) -> Tensor:
    """Replace one axis by the axes of `indices`."""
    axis = normalize_axis(axis, x.rank)
    after = axis + indices.rank

    def element(*at: Size) -> Expr:
        return x[*at[:axis], _index(indices[at[axis:after]], x.shape[axis], from_end), *at[after:]]

    return tabulate(replaced(x.shape, axis, *indices.shape), element)


def _element_position(x: Tensor, indices: Tensor, axis: int, at: Shape, from_end: bool) -> Shape:
    if indices.rank != x.rank:
        raise InputError(f"the indices have rank {indices.rank}, but the data has rank {x.rank}")
    for used, have in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        scope.require_at_most(used, have, "the indices span ", used, " of an axis of size ", have)
    return replaced(at, axis, _index(indices[at], x.shape[axis], from_end))


def gather_elements(x: Tensor, indices: Tensor, axis: int = 0, *, from_end: bool = True) -> Tensor:
    """Each index replaces one coordinate of its own position."""
    axis = normalize_axis(axis, x.rank)
    return tabulate(indices.shape, lambda *at: x[_element_position(x, indices, axis, at, from_end)])


def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    combine: Combine | None = None,
    *,
    from_end: bool = True,
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    _require_updates(x, updates, indices.shape)
    return build.scatter(
        x,
        indices.shape,
        lambda *at: _element_position(x, indices, axis, at, from_end),
        lambda *at: updates[at],
        _combination(combine, x),
    )


def _combination(combine: Combine | None, x: Tensor) -> Combine | None:
    if x.dtype == BOOL and combine in ("add", "mul"):
        return "max" if combine == "add" else "min"
    return combine


def _slices_shape(x: Tensor, indices: Tensor, batch_rank: int) -> Shape:
    """The shape of the slices of `x` that the last axis of `indices` points at."""
    if not 0 <= batch_rank < indices.rank:
        raise InputError(f"indices of shape {indices.shape} cannot have {batch_rank} batch axes")
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise undecided(f"the indices' last axis needs a fixed size, not {depth}", depth)
    if batch_rank + depth > x.rank:
        raise InputError(f"{depth} coordinates are too many for the shape {x.shape}")
    for a, b in zip(x.shape[:batch_rank], indices.shape, strict=False):
        scope.require_equal(a, b, "the batch axes of data and indices must agree")
    return (*indices.shape[:-1], *x.shape[batch_rank + depth :])


def _slice_position(
    x: Tensor, indices: Tensor, batch_rank: int, at: Shape, from_end: bool
) -> Shape:
    outer, inner = at[: indices.rank - 1], at[indices.rank - 1 :]
    extents = x.shape[batch_rank : x.rank - len(inner)]
    chosen = (_index(indices[(*outer, k)], extent, from_end) for k, extent in enumerate(extents))
    return (*at[:batch_rank], *chosen, *inner)


def gather_nd(x: Tensor, indices: Tensor, batch_rank: int = 0, *, from_end: bool = True) -> Tensor:
    """The last axis of `indices` holds coordinates, for the axes that follow the batch."""
    shape = _slices_shape(x, indices, batch_rank)
    return tabulate(shape, lambda *at: x[_slice_position(x, indices, batch_rank, at, from_end)])


def scatter_nd(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    combine: Combine | None = None,
    *,
    from_end: bool = True,
) -> Tensor:
    shape = _slices_shape(x, indices, 0)
    _require_updates(x, updates, shape)
    return build.scatter(
        x,
        shape,
        lambda *at: _slice_position(x, indices, 0, at, from_end),
        lambda *at: updates[at],
        _combination(combine, x),
    )


def write_window(x: Tensor, updates: Tensor, starts: Tensor, axis: int, circular: bool) -> Tensor:
    """Overwrite a run along one axis, which starts at its own place for each item of the batch."""
    axis = normalize_axis(axis, x.rank)
    if axis == 0:
        raise InputError("the window cannot lie along the batch axis")
    if updates.rank != x.rank:
        raise InputError(f"updates of shape {updates.shape} do not fit the shape {x.shape}")
    extent, length = x.shape[axis], updates.shape[axis]
    _require_updates(x, updates, replaced(x.shape, axis, length))
    _require_shape(starts, x.shape[:1], "the write indices")
    scope.require_at_most(length, extent, "an update of ", length, " does not fit in ", extent)

    def position(*at: Size) -> Shape:
        place = expr.cast(starts[at[0]], INT64) + at[axis]
        place = expr.call("mod", place, extent) if circular else place
        return replaced(at, axis, _index(place, extent))

    return build.scatter(x, updates.shape, position, lambda *at: updates[at])


def checked_lengths(lengths: Tensor, most: Size) -> Tensor:
    """The lengths as int64. One that is negative or above `most` is an error at run time."""

    def checked(length: Expr) -> Expr:
        return expr.size_value(build.checked_index(length, most + 1, from_end=False))

    return elementwise(checked, lengths.astype(INT64))


def reverse_sequences(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverse the first `lengths[b]` steps of each item of the batch."""
    batch_axis, time_axis = normalize_axes((batch_axis, time_axis), x.rank)
    _require_shape(lengths, [x.shape[batch_axis]], "the lengths")
    lengths = checked_lengths(lengths, x.shape[time_axis])

    def element(*at: Size) -> Expr:
        length, time = lengths[at[batch_axis]], at[time_axis]
        source = expr.where(expr.call("lt", time, length), length - 1 - time, time)
        return x[replaced(at, time_axis, _index(source, x.shape[time_axis]))]

    return tabulate(x.shape, element)


def _count_nonzero(x: Tensor) -> Size:
    """Selections by one mask share a size, so what they give is known to fit together."""
    counter = INT32 if sizes.at_most(x.size, sizes.MAX_AXIS) else INT64

    def one(_: Sequence[Size], point: Sequence[Size]) -> expr.Expr:
        return expr.cast(expr.cast(x[unflatten(point[0], x.shape)], BOOL), counter)

    total = build.reduce("add", (), [x.size], one)
    for symbol, binding in scope.current_graph().bindings.items():
        # A count in 32 bits is bound through a cast.
        source = binding.tensor
        counts = (source,) if counter == INT64 else source.op.operands
        if any(
            (y.op, y.shape) == (total.op, ()) and source.op == y.astype(INT64).op for y in counts
        ):
            return symbol
    return build.bind_sizes(total, 0, int(min(sizes.interval(x.size)[1], sizes.MAX_AXIS)))[0]


def _coordinates(x: Tensor, extents: Shape) -> Tensor:
    op = NonZero(x.astype(BOOL).reshape([x.size]), extents)
    return Tensor(op, (len(extents), _count_nonzero(x)), INT64)


def flat_nonzero(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    positions = _coordinates(x, (x.size,))
    return positions.reshape(positions.shape[1:])


def nonzero(x: Tensor) -> Tensor:
    """The coordinates of the elements that are not zero: one row for each axis."""
    return _coordinates(x, x.shape) if x.rank else full((0, _count_nonzero(x)), 0, INT64)


def compress(x: Tensor, condition: Tensor, axis: int) -> Tensor:
    """Keep the slices where a vector holds. Those past its end are dropped."""
    return gather(x, flat_nonzero(condition), axis)
