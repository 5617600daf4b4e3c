"""Operators whose positions come from data."""

from collections.abc import Callable, Sequence

import numpy as np

from graphkiln import ops
from graphkiln.errors import FormatError, InputError, UnsupportedError
from graphkiln.frontends.common.arguments import size_argument
from graphkiln.frontends.common.contract import Vector
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import DT_INT32, axis_argument, real_dtype
from graphkiln.ir import build, dtypes, expr, limits, scope, sizes
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.expr import Combine, Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate


@converts("Gather", "GatherV2", "ResourceGather", partwise=True)
def gather(
    x: Tensor, indices: Tensor, axis: Tensor | None = None, *, batch_dims: int = 0
) -> Tensor:
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    along = ops.normalize_axis(shared if axis is None else axis_argument(axis), x.rank)
    if not 0 <= shared <= min(along, indices.rank):
        raise InputError(
            f"batch_dims={batch_dims} does not fit axis {along} and indices of rank {indices.rank}"
        )
    if shared == 0:
        return ops.gather(x, indices, along, from_end=False)
    for ours, theirs in zip(x.shape[:shared], indices.shape[:shared], strict=True):
        scope.require_equal(ours, theirs, "the batch axes of data and indices must agree")
    after = along + indices.rank - shared

    def element(*at: Size) -> Expr:
        index = indices[*at[:shared], *at[along:after]]
        chosen = build.checked_index(index, x.shape[along], from_end=False)
        return x[*at[:along], chosen, *at[after:]]

    return tabulate((*x.shape[:along], *indices.shape[shared:], *x.shape[along + 1 :]), element)


def _require_strict(policy: str) -> None:
    if policy == "IGNORE":
        raise UnsupportedError("ignoring indices that are out of range is not supported")


@converts("GatherNd", "ResourceGatherNd", partwise=True)
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    _require_strict(bad_indices_policy)
    return ops.gather_nd(x, indices, from_end=False)


def _scatter(combine: Combine | None, negated: bool = False) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str = ""
    ) -> Tensor:
        _require_strict(bad_indices_policy)
        indices = (
            ops.unsqueeze(indices, [1]) if indices.rank == 1 and updates.rank == x.rank else indices
        )
        return ops.scatter_nd(x, indices, -updates if negated else updates, combine, from_end=False)

    return convert


converts("TensorScatterUpdate")(_scatter(None))
converts("TensorScatterAdd")(_scatter("add"))
converts("TensorScatterSub")(_scatter("add", negated=True))
converts("TensorScatterMax")(_scatter("max"))
converts("TensorScatterMin")(_scatter("min"))


@converts("ScatterNd")
def scatter_nd(
    indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str = ""
) -> Tensor:
    zeros = ops.full(ops.read_sizes(shape), 0, updates.dtype)
    return _scatter("add")(zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@converts("SparseToDense")
def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    indices = indices if indices.rank == 2 else indices.reshape([indices.size, 1])
    base = ops.broadcast_to(default, ops.read_sizes(shape))
    return ops.scatter_nd(
        base, indices, ops.broadcast_to(values, indices.shape[:1]), from_end=False
    )


@converts("Where")
def where(x: Tensor) -> Tensor:
    return ops.nonzero(x).transpose((1, 0))


@converts("InvertPermutation")
def invert_permutation(order: Vector) -> Tensor:
    positions = ops.arange(0, order.size, 1, order.dtype)
    if order.value is not None:
        inverse = constant(np.argsort(order.value), order.dtype)
    else:
        inverse = build.argsort(order, 0).astype(order.dtype)
    is_whole = apply("eq", ops.gather(order, inverse), positions)
    ops.require_all(is_whole, "a permutation must hold each position once, counted from 0")
    return inverse


@converts("ListDiff", outputs="out idx")
def difference(x: Tensor, others: Tensor, *, out_idx: int = DT_INT32) -> list[Tensor]:
    if x.value is not None and others.value is not None:
        # Products along any axes work out their transposes with this, so the length must be known.
        places = constant(np.flatnonzero(~np.isin(x.value, others.value)))
    else:
        absent = ops.reduce("min", apply("ne", ops.unsqueeze(x, [1]), others).astype(INT64), [1])
        places = ops.squeeze(where(absent), [1])
    return [ops.gather(x, places), places.astype(real_dtype(out_idx))]


@converts("DynamicPartition")
def partition(x: Tensor, parts: Tensor, *, num_partitions: int) -> list[Tensor]:
    rows, flat = ops.reshape(x, [parts.size, *x.shape[parts.rank :]]), parts.reshape([parts.size])
    inside = apply("and", apply("le", 0, flat), apply("lt", flat, num_partitions))
    ops.require_all(inside, f"a partition is out of range: there are {num_partitions}")
    return [ops.compress(rows, apply("eq", flat, k), 0) for k in limits.pieces(num_partitions)]


def _count_of(ids: Tensor) -> Size:
    """One more than the largest."""
    return size_argument(apply("max", ops.reduce("max", ids, range(ids.rank)), -1) + 1, "count")


@converts("DynamicStitch", "ParallelDynamicStitch")
def stitch(*inputs: Tensor) -> Tensor:
    half, odd = divmod(len(inputs), 2)
    if odd or not half:
        raise FormatError(f"its {len(inputs)} inputs are not pairs of indices and data")
    pairs = zip(inputs[:half], inputs[half:], strict=True)
    places = ops.concat([x.reshape([x.size]) for x in inputs[:half]], 0)
    rows = ops.concat([ops.reshape(x, [at.size, *x.shape[at.rank :]]) for at, x in pairs], 0)
    zeros = ops.full((_count_of(places), *rows.shape[1:]), 0, rows.dtype)
    return ops.scatter_nd(zeros, ops.unsqueeze(places, [1]), rows, from_end=False)


def _segments(combine: Combine, x: Tensor, ids: Tensor, count: Size) -> Tensor:
    """Rows with a negative id are dropped. An empty segment has the most extreme finite value."""
    x = ops.reshape(x, [ids.size, *x.shape[ids.rank :]])
    flat = ids.reshape([ids.size])
    start = expr.identity_of(combine, x.dtype)
    if dtypes.is_float(x.dtype) and combine in ("max", "min"):
        largest = float(np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype)))
        start = expr.const(-largest if combine == "max" else largest, x.dtype)
    return build.scatter(
        tabulate((count, *x.shape[1:]), lambda *_: start),
        x.shape,
        lambda row, *at: [build.checked_index(flat[row], count, from_end=False), *at],
        lambda *at: x[at],
        combine,
        lambda row, *_: expr.call("le", 0, flat[row]),
    )


def _require_sorted(ids: Tensor) -> None:
    before = ops.narrow(ops.pad(ids, [(1, 0)]), 0, 0, ids.size)
    ops.require_all(apply("le", before, ids), "segment ids must be sorted, and not negative")


def _members(x: Tensor, ids: Tensor, count: Size) -> Tensor:
    """How many rows each segment has, shaped to broadcast against the segments."""
    members = _segments("add", ops.full(ids.shape, 1, INT64), ids, count)
    return members.reshape([count, *[1] * (x.rank - ids.rank)])


def _register_segments(name: str, combine: Combine) -> None:
    @converts(f"UnsortedSegment{name}", f"Segment{name}V2")
    def counted(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        return _segments(combine, x, ids, size_argument(count, "num_segments"))

    @converts(f"Segment{name}")
    def sorted_(x: Tensor, ids: Vector) -> Tensor:
        _require_sorted(ids)
        result = _segments(combine, x, ids, count := _count_of(ids))
        if combine in ("add", "mul"):
            return result
        return ops.where(apply("eq", _members(x, ids, count), 0), 0, result)


_register_segments("Sum", "add")
_register_segments("Prod", "mul")
_register_segments("Max", "max")
_register_segments("Min", "min")


def _averaged(x: Tensor, ids: Tensor, count: Size, power: float) -> Tensor:
    _require_sorted(ids)
    total = _segments("add", x, ids, count)
    if not power:
        return total
    return total / ops.power(apply("max", _members(x, ids, count), 1).astype(x.dtype), power)


@converts("SegmentMean")
def segment_mean(x: Tensor, ids: Vector) -> Tensor:
    return _averaged(x, ids, _count_of(ids), 1)


def _register_bags(name: str, power: float) -> None:
    @converts(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments")
    def bags(x: Tensor, indices: Vector, ids: Vector, count: Tensor | None = None) -> Tensor:
        length = _count_of(ids) if count is None else size_argument(count, "num_segments")
        return _averaged(ops.gather(x, indices, from_end=False), ids, length, power)


_register_bags("Sum", 0)
_register_bags("Mean", 1)
_register_bags("SqrtN", 0.5)


@converts("Bincount")
def count_all_values(x: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    return count_values(x.reshape([x.size]), size, weights.reshape([weights.size]))


@converts("DenseBincount")
def count_values(
    x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    """A matrix is counted row by row. Values of `size` or more are dropped."""
    bins, x = size_argument(size, "size"), x.astype(INT64)
    ops.require_all(apply("le", 0, x), "the values to count cannot be negative")
    rows: Sequence[Size] = x.shape[:1] if x.rank == 2 else ()
    first = ops.arange(0, rows[0]).reshape([rows[0], 1]) * bins if rows else 0
    ids = ops.where(apply("lt", x, bins), x + first, -1)
    weights = ops.full(x.shape, 1, weights.dtype) if weights.size == 0 or binary_output else weights
    totals = _segments("add", weights, ids, sizes.product((*rows, bins))).reshape((*rows, bins))
    return apply("min", totals, 1) if binary_output else totals
