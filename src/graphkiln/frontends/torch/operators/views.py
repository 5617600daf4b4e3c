"""Operators that only rearrange elements."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch import nodes
from graphkiln.frontends.torch.registry import Call, converts
from graphkiln.frontends.torch.tensors import formula_of, memory_order
from graphkiln.frontends.torch.translation.scalars import FUNCTIONS, require
from graphkiln.frontends.torch.translation.values import Scalar, as_tensor, with_axis
from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import INT64, DType
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import MAX_AXIS, Shape, Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.indexing.subscripts import put_slice
from graphkiln.ops.views import PadMode, replaced

converts("view _unsafe_view")(ops.reshape)
converts("permute")(ops.transpose)
converts("unsqueeze")(lambda x, axis: ops.unsqueeze(x, [axis]))
converts("flip")(lambda x, axes: reduce(ops.flip, axes, with_axis(x)))
converts("split_with_sizes")(lambda x, lengths, axis: ops.split(x, axis, lengths))
converts("triu")(lambda x, diagonal: ops.triangle(x, as_tensor(diagonal, INT64), upper=True))
converts("tril")(lambda x, diagonal: ops.triangle(x, as_tensor(diagonal, INT64), upper=False))


@converts("squeeze.dims")
def squeeze(x: Tensor, axes: Sequence[int], *, call: Call) -> Tensor:
    """The rank is that of the trace, which kept each open axis."""
    traced = call.traced().shape
    for k in axes if x.rank else ():
        if not isinstance(formula_of(traced[k]), int):
            require(
                FUNCTIONS[operator.ne](x.shape[k], 1),
                f"`squeeze` was traced to keep axis {k}, but would drop it now that its size is 1. "
                "Name the axes to drop, as in `squeeze(-1)`",
            )
    return ops.squeeze(x, [k for k in axes if x.rank and formula_of(traced[k]) == 1])


@converts("expand")
def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return ops.broadcast_to(
        x, [x.shape[k - len(shape)] if n == -1 else n for k, n in enumerate(shape)]
    )


@converts("repeat")
def repeat(x: Tensor, times: Sequence[Size]) -> Tensor:
    return ops.tile(ops.unsqueeze(x, range(len(times) - x.rank)), times)


@converts("cat")
def cat(pieces: Sequence[Tensor], axis: int, *, dtype: DType) -> Tensor:
    typed = [piece.astype(dtype) for piece in pieces]
    return ops.concat(typed, axis if any(x.shape != (0,) for x in typed) else 0)


@converts("slice.Tensor")
def slice_(x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    if not isinstance(step, int):
        raise UnsupportedError(f"its step is the open size {step}. Fix that with `shapes`")
    return ops.slice(x, axis, start or 0, MAX_AXIS if end is None else end, step)


def _position(index: Size, extent: Size) -> Size:
    message = ("index ", index, " is out of range for an axis of size ", extent)
    scope.require_at_most(sizes.maximum(index + 1, -index), extent, *message)
    return index + extent * ops.is_negative(index)


@converts("select.int")
def select(x: Tensor, axis: int, index: Size) -> Tensor:
    axis = ops.normalize_axis(axis, x.rank)
    return ops.squeeze(ops.narrow(x, axis, _position(index, x.shape[axis]), 1), [axis])


@converts("slice_scatter")
def slice_scatter(
    x: Tensor, values: Tensor, axis: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    axis, start = ops.normalize_axis(axis, x.rank), start or 0
    values = ops.broadcast_to(values, slice_(x, axis, start, end, step).shape).astype(x.dtype)
    first = sizes.maximum(start + x.shape[axis] * ops.is_negative(start), 0)
    return put_slice(x, values, axis, first, step)


@converts("select_scatter")
def select_scatter(x: Tensor, values: Tensor, axis: int, index: Size) -> Tensor:
    axis = ops.normalize_axis(axis, x.rank)
    values = ops.broadcast_to(ops.unsqueeze(values, [axis]), replaced(x.shape, axis, 1))
    return put_slice(x, values.astype(x.dtype), axis, _position(index, x.shape[axis]))


def _diagonal(x: Tensor, offset: int, axes: Sequence[int], at: Shape) -> Shape:
    others = iter(at)
    along = {axes[0]: at[-1] + max(-offset, 0), axes[1]: at[-1] + max(offset, 0)}
    return tuple(along[k] if k in along else next(others) for k in range(x.rank))


@converts("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = ops.normalize_axes([first, second], x.rank)
    length = sizes.minimum(x.shape[first] - max(-offset, 0), x.shape[second] - max(offset, 0))
    shape = [*(n for k, n in enumerate(x.shape) if k not in axes), sizes.maximum(length, 0)]
    return tabulate(shape, lambda *at: x[_diagonal(x, offset, axes, at)])


@converts("diagonal_scatter")
def diagonal_scatter(x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = ops.normalize_axes([first, second], x.rank)
    values = ops.broadcast_to(values.astype(x.dtype), diagonal(x, offset, *axes).shape)
    return build.scatter(
        x, values.shape, lambda *at: _diagonal(x, offset, axes, at), lambda *at: values[at]
    )


@converts("unfold")
def unfold(x: Tensor, axis: int, length: Size, step: Size) -> Tensor:
    if x.rank == 0:
        return ops.broadcast_to(x, [length])
    axis = ops.normalize_axis(axis, x.rank)
    scope.require_at_most(length, x.shape[axis], "a window of ", length, " does not fit")
    count = sizes.maximum((x.shape[axis] - length) // step + 1, 0)
    return tabulate(
        (*replaced(x.shape, axis, count), length),
        lambda *at: x[replaced(at[:-1], axis, at[axis] * step + at[-1])],
    )


def _memory(node: torch.fx.Node, call: Call) -> tuple[Tensor, list[int], Size]:
    """A tensor as it lies in PyTorch's memory, the order of its axes there, and where it starts."""
    traced = node.meta["val"]
    if not is_non_overlapping_and_dense_or_false(traced):
        raise UnsupportedError("its operand has gaps in memory. Call `contiguous()` on that first")
    order = memory_order(traced)
    return call.values[node].transpose(order), order, call.size_of(traced.storage_offset())


def _address(
    memory: Tensor, start: Size, shape: Sequence[Size], strides: Sequence[Size], at: Shape
) -> Shape:
    if 0 not in shape:
        last = start + sizes.total(map(operator.mul, (n - 1 for n in shape), strides))
        message = "a view reaches outside the tensor that it is taken of"
        scope.require_at_most(0, start, message)
        scope.require_at_most(last + 1, memory.size, message)
    return unflatten(start + sizes.total(map(operator.mul, at, strides)), memory.shape)


def _base(node: torch.fx.Node, call: Call) -> torch.fx.Node:
    """The tensor that owns the memory of a view."""
    if (viewed := nodes.viewed(node)) not in call.values:
        return node
    return _base(viewed, call) if viewed.meta["val"].dtype == node.meta["val"].dtype else node


@converts("as_strided as_strided_copy")
def as_strided(
    _: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None, *, call: Call
) -> Tensor:
    """Strides count in the memory of whatever the operand is itself a view of."""
    memory, _order, first = _memory(_base(call.node.args[0], call), call)
    start = (call.size_of(call.traced().storage_offset()) if offset is None else offset) - first
    return tabulate(shape, lambda *at: memory[_address(memory, start, shape, strides, at)])


@converts("as_strided_scatter")
def as_strided_scatter(
    x: Tensor,
    values: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None,
    *,
    call: Call,
) -> Tensor:
    memory, order, first = _memory(call.node.args[0], call)
    start, values = 0 if offset is None else offset - first, ops.broadcast_to(values, shape)

    def update(*at: Size) -> Expr:
        return expr.cast(values[at], x.dtype)

    written = build.scatter(
        memory, shape, lambda *at: _address(memory, start, shape, strides, at), update
    )
    return written.transpose([order.index(k) for k in range(x.rank)])


def _pad(mode: PadMode, x: Tensor, amounts: Sequence[Size], value: Scalar = 0) -> Tensor:
    """The amounts come in pairs, from the last axis backwards."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    padding = [*[(0, 0)] * (x.rank - len(pairs)), *pairs]
    if mode == "constant":
        return ops.pad(x, padding, mode, as_tensor(value, x.dtype))
    # PyTorch crops after it pads.
    x = ops.pad(x, [(sizes.maximum(a, 0), sizes.maximum(b, 0)) for a, b in padding], mode)
    return ops.pad(x, [(sizes.minimum(a, 0), sizes.minimum(b, 0)) for a, b in padding])


converts("constant_pad_nd")(partial(_pad, "constant"))
for _rank in "123":
    converts(f"reflection_pad{_rank}d")(partial(_pad, "reflect"))
    converts(f"replication_pad{_rank}d")(partial(_pad, "edge"))
