"""Sequences of tensors, lowered to tensors.

While the length and every position are known at compile time, a sequence is a `StaticSequence`,
and costs nothing. Otherwise it is a `PaddedSequence`, which each insertion or removal copies,
unless a loop appends items of one shape to it: see `plan/carried.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir import build, expr, limits, scope, sizes
from graphkiln.ir.dtypes import INT64, DType
from graphkiln.ir.eval import known
from graphkiln.ir.expr import Expr
from graphkiln.ir.primitives import Map
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops import views
from graphkiln.ops.creation import arange, full, size_scalar
from graphkiln.ops.indexing.gather_scatter import compress, gather
from graphkiln.ops.reductions import reduce
from graphkiln.ops.run_time import read_sizes, require_all


@dataclass(frozen=True)
class StaticSequence:
    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class PaddedSequence:
    """Item k is the corner of `data[k]` that has the shape `shapes[k]`.

    `even` holds, for each axis of the items, whether all are known to fill it.
    """

    data: Tensor
    shapes: Tensor
    even: tuple[bool, ...]

    @property
    def length(self) -> Size:
        return self.data.shape[0]

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def extents(self, axis: int) -> Tensor:
        return gather(self.shapes, constant(axis, INT64), 1)


TensorSequence: TypeAlias = StaticSequence | PaddedSequence


def empty(shape: Sequence[Size], dtype: DType) -> PaddedSequence:
    shapes = full((0, len(shape)), 0, INT64)
    return PaddedSequence(full((0, *shape), 0, dtype), shapes, (True,) * len(shape))


def padded(sequence: TensorSequence) -> PaddedSequence:
    if isinstance(sequence, PaddedSequence):
        return sequence
    if not sequence.items:
        raise InputError("the sequence is empty")
    singles = [
        PaddedSequence(
            views.unsqueeze(x, [0]),
            known.from_sizes(x.shape).reshape((1, x.rank)),
            (True,) * x.rank,
        )
        for x in sequence.items
    ]
    return _chained(singles)


def _chained(parts: Sequence[PaddedSequence]) -> PaddedSequence:
    if len({part.data.rank for part in parts}) > 1:
        raise UnsupportedError("a sequence that changes at run time must hold tensors of one rank")
    room = parts[0].data.shape[1:]
    for part in parts[1:]:
        room = tuple(map(sizes.maximum, room, part.data.shape[1:]))
    even = tuple(
        all(part.even[k] and part.data.shape[1 + k] == extent for part in parts)
        for k, extent in enumerate(room)
    )
    data = [_enlarged(part.data, (part.length, *room)) for part in parts]
    return PaddedSequence(build.concat(data, 0), build.concat([x.shapes for x in parts], 0), even)


def _enlarged(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    return tabulate(shape, lambda *at: expr.guarded(expr.inside(at, x.shape), x[at], 0))


def _selected(sequence: PaddedSequence, positions: Tensor) -> PaddedSequence:
    data, shapes = (gather(x, positions) for x in (sequence.data, sequence.shapes))
    return replace(sequence, data=data, shapes=shapes)


def _place(position: Tensor, length: Size, spare: int = 0) -> Tensor:
    """A position counted from the front. With a `spare` of 1, it may lie just past the end."""
    place = position.astype(INT64)
    place = apply("where", apply("lt", place, 0), place + length, place)
    inside = apply("and", apply("le", 0, place), apply("lt", place, length + spare))
    require_all(inside, "the position lies outside a sequence of ", length, " tensors")
    return place


def _number(place: Tensor) -> int | None:
    value = known.known_array(place)
    return None if value is None else int(value)


def item(sequence: TensorSequence, position: Tensor) -> Tensor:
    place = _place(position, sequence.length)
    if isinstance(sequence, StaticSequence) and (k := _number(place)) is not None:
        return sequence.items[k]
    sequence = padded(sequence)
    result = gather(sequence.data, place)
    for axis in (k for k, even in enumerate(sequence.even) if not even):
        (extent,) = read_sizes(gather(sequence.extents(axis), place))
        result = views.narrow(result, axis, 0, extent)
    return result


def insert(sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    if x.dtype != sequence.dtype:
        raise InputError(f"a sequence of {sequence.dtype} cannot take a tensor of {x.dtype}")
    length, single = sequence.length, StaticSequence((x,), x.dtype)
    place = size_scalar(length) if position is None else _place(position, length, spare=1)
    if isinstance(sequence, StaticSequence):
        if (k := _number(place) if sequence.items else 0) is not None:
            return replace(sequence, items=(*sequence.items[:k], x, *sequence.items[k:]))
        sequence = padded(sequence)
    appended = _chained([sequence, padded(single)])
    if position is None:
        return appended
    places = arange(0, length + 1)
    others = places - apply("lt", place, places).astype(INT64)
    return _selected(appended, apply("where", apply("eq", places, place), length, others))


def erase(sequence: TensorSequence, position: Tensor) -> TensorSequence:
    place = _place(position, sequence.length)
    if isinstance(sequence, StaticSequence) and (k := _number(place)) is not None:
        return replace(sequence, items=sequence.items[:k] + sequence.items[k + 1 :])
    places = arange(0, sequence.length - 1)
    return _selected(padded(sequence), places + apply("le", place, places).astype(INT64))


def cut(x: Tensor, axis: int, lengths: Tensor) -> TensorSequence:
    """Consecutive parts of an axis, with the lengths that an int64 vector gives."""
    if isinstance(lengths.size, int):
        return StaticSequence(tuple(views.split(x, axis, read_sizes(lengths))), x.dtype)
    extent = x.shape[axis]
    # PyTorch's exporter splits by a vector of ones, and then uses the parts in shapes.
    if isinstance(lengths.op, Map) and expr.as_size(lengths.op.body) == 1:
        scope.require_equal(lengths.size, extent, "the parts must add up to the axis")
        return unstack(views.unsqueeze(x, [axis + 1]), axis)
    require_all(apply("le", 0, lengths), "a part cannot have a negative length")
    total = reduce("add", lengths, axes=[0], keepdims=False)
    require_all(apply("eq", total, extent), "the parts must add up to ", extent)
    (longest,) = read_sizes(apply("max", reduce("max", lengths, axes=[0], keepdims=False), 0))
    starts = build.scan("add", lengths, 0) - lengths

    def element(k: Size, *at: Size) -> Expr:
        return x[views.replaced(at, axis, build.clamped_index(starts[k] + at[axis], extent))]

    data = tabulate((lengths.size, *views.replaced(x.shape, axis, longest)), element)
    along = apply("eq", arange(0, x.rank), axis)
    shapes = apply("where", along, views.unsqueeze(lengths, [1]), known.from_sizes(x.shape))
    return PaddedSequence(data, shapes, tuple(k != axis for k in range(x.rank)))


def unstack(x: Tensor, axis: int) -> TensorSequence:
    """The slices along an axis, without that axis."""
    count, shape = x.shape[axis], views.replaced(x.shape, axis)
    if isinstance(count, int) and count <= limits.MOST_ITEMS:
        return StaticSequence(
            tuple(gather(x, constant(k, INT64), axis) for k in range(count)), x.dtype
        )
    data = views.move_axis(x, axis, 0)
    shapes = views.broadcast_to(known.from_sizes(shape), (count, len(shape)))
    return PaddedSequence(data, shapes, (True,) * len(shape))


def _trimmed(sequence: PaddedSequence, free_axis: int | None) -> Tensor:
    """The data without padding. The items must agree on every axis but the free one."""
    data = sequence.data
    for axis, even in enumerate(sequence.even):
        if not even and axis != free_axis:
            extents = sequence.extents(axis)
            longest = apply("max", reduce("max", extents, axes=[0], keepdims=False), 0)
            message = f"tensors that are joined must agree on axis {axis}"
            require_all(apply("eq", extents, longest), message)
            data = views.narrow(data, 1 + axis, 0, read_sizes(longest)[0])
    return data


def stack(sequence: TensorSequence, axis: int) -> Tensor:
    if isinstance(sequence, StaticSequence) and sequence.items:
        return views.stack(sequence.items, axis)
    data = _trimmed(padded(sequence), None)
    return views.move_axis(data, 0, axis)


def concat(sequence: TensorSequence, axis: int) -> Tensor:
    if isinstance(sequence, StaticSequence) and sequence.items:
        return views.concat(sequence.items, axis)
    sequence = padded(sequence)
    axis = views.normalize_axis(axis, len(sequence.even))
    data, lengths = _trimmed(sequence, axis), sequence.extents(axis)
    data = views.move_axis(data, 0, axis)
    count, room = data.shape[axis : axis + 2]
    joined = data.reshape((*data.shape[:axis], count * room, *data.shape[axis + 2 :]))
    if sequence.even[axis]:
        return joined
    return compress(joined, apply("lt", arange(0, room), views.unsqueeze(lengths, [1])), axis)
