"""Slice and StridedSlice."""

from dataclasses import dataclass

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import counted, ints_argument
from graphkiln.frontends.common.contract import AttributeGroup, Vector
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import signed_size
from graphkiln.ir import scope, sizes
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import MAX_AXIS, Size
from graphkiln.ir.tensor import Tensor, constant


@converts("Slice", partwise=True)
def slice_(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts = counted("begin", ops.read_sizes(begin), x.rank)
    spans = zip(x.shape, starts, counted("size", ops.read_sizes(size, low=-1), x.rank), strict=True)
    for axis, (extent, start, length) in enumerate(spans):
        # A length of -1 takes the rest.
        length += ops.is_negative(length) * (extent - start + 1)
        message = ("a slice of ", length, " from ", start, " does not fit in ", extent)
        scope.require_at_most(0, sizes.minimum(start, length), *message)
        scope.require_at_most(start + length, extent, *message)
        x = ops.narrow(x, axis, start, sizes.maximum(length, 0))
    return x


def _element(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if (found := known.known_sizes(index)) is None:
        return ops.gather(x, index, axis)
    (position,), extent = found, x.shape[axis]
    message = ("the index ", position, " lies outside an axis of size ", extent)
    scope.require_at_most(sizes.maximum(position + 1, -position), extent, *message)
    return ops.squeeze(
        ops.narrow(x, axis, position + extent * ops.is_negative(position), 1), [axis]
    )


def _range(x: Tensor, axis: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    if step < 0:
        # Position i is position -1 - i of the reversed axis, whichever end it counts from.
        start, end = (None if bound is None else -1 - bound for bound in (start, end))
        return _range(ops.flip(x, axis), axis, start, end, -step)
    return ops.slice(x, axis, start or 0, MAX_AXIS if end is None else end, step)


@dataclass(frozen=True, kw_only=True)
class _Masks(AttributeGroup):
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


@converts("StridedSlice", partwise=True)
def strided_slice(
    x: Tensor, begin: Vector, end: Vector, strides: Tensor, *, masks: _Masks
) -> Tensor:
    steps, axis = ints_argument(strides, "strides"), 0
    if masks.ellipsis_mask.bit_count() > 1:
        raise InputError("a slice can have only one ellipsis")
    for k, step in enumerate(steps):
        first, last = (ops.gather(bounds, constant(k)) for bounds in (begin, end))
        if masks.ellipsis_mask >> k & 1:
            later = sum(not masks.new_axis_mask >> n & 1 for n in range(k + 1, len(steps)))
            axis = max(axis, x.rank - later)
        elif masks.new_axis_mask >> k & 1:
            x, axis = ops.unsqueeze(x, [axis]), axis + 1
        elif axis >= x.rank:
            raise InputError("the slice has more indices than the tensor has axes")
        elif masks.shrink_axis_mask >> k & 1:
            x = _element(x, axis, first)
        else:
            start = None if masks.begin_mask >> k & 1 else signed_size(first)
            stop = None if masks.end_mask >> k & 1 else signed_size(last)
            x, axis = _range(x, axis, start, stop, step), axis + 1
    return x


@converts("TensorStridedSliceUpdate")
def update_strided_slice(
    x: Tensor, begin: Vector, end: Vector, strides: Tensor, updates: Tensor, *, masks: _Masks
) -> Tensor:
    places = strided_slice(ops.arange(0, x.size).reshape(x.shape), begin, end, strides, masks=masks)
    updates = ops.broadcast_to(updates, places.shape)
    return ops.scatter_nd(x.reshape([x.size]), ops.unsqueeze(places, [-1]), updates).reshape(
        x.shape
    )
