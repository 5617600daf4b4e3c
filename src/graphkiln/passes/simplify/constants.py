"""Constant folding: computes whatever depends on no input and no open size."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphkiln.errors import InputError
from graphkiln.ir import expr, sizes
from graphkiln.ir import primitives as p
from graphkiln.ir.access import viewed
from graphkiln.ir.addressing import address, affine
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.eval.allowance import Allowance
from graphkiln.ir.eval.evaluator import Evaluator
from graphkiln.ir.eval.grid import Array
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.graph import Graph, symbols_used
from graphkiln.ir.rewrite import Rewriter
from graphkiln.ir.sizes import Shape
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.passes.provenance import crediting

# A result may be this many times larger than the constants that it comes from...
_GROWTH = 2
# ...or have this many elements anyway, which admits the usual masks and position tables.
_SMALL = 2**16
# A convolution with this many terms takes longer to compute than to load, and is kept up to a size.
_COSTLY_TERMS = 8
_MOST_COSTLY_BYTES = 2**26


def fold_constants(graph: Graph) -> None:
    """A constant index out of range is left for run time, since a branch may never be taken."""
    with crediting(graph):
        order = graph.tensors()
        evaluator = Evaluator()
        for tensor, whole in reversed(_worth_folding(graph, order).items()):
            try:
                array = constant_view(tensor)
                array = np.asarray(evaluator.value(tensor)) if array is None else array
            except InputError:
                continue
            shape = _extents(tensor) if whole else _varying_extents(tensor)
            tensor.op = _broadcast(_block(array, map(slice, shape)), tensor)
        _simplify_loads(graph)


def _simplify_loads(graph: Graph) -> None:
    """Constants are left as they are, since the graphs around and inside this one share them."""
    order = graph.tensors()
    taken_whole = graph.pinned().union(*(x.op.direct_operands for x in order))
    smaller: dict[Tensor, Tensor] = {}
    plain, counting = Rewriter(tensors=smaller), Rewriter(visit=_counted, tensors=smaller)
    for tensor in order:
        if tensor.value is not None and tensor not in taken_whole:
            if (core := _without_repeats(tensor.value)).shape != tensor.shape:
                smaller[tensor] = Tensor(_broadcast(core, tensor), tensor.shape, tensor.dtype)
        elif any(load.tensor.value is not None for load in tensor.op.loads):
            gathers = any(load.lookups for load in tensor.op.loads)
            tensor.op = (counting if gathers else plain).op(tensor.op)


def _block(array: Array, parts: Iterable[slice]) -> Array:
    return np.asarray(array[tuple(parts)])


def _broadcast(core: Array, tensor: Tensor) -> p.Op:
    return p.Constant(core) if core.shape == tensor.shape else p.Map(constant(core)[tensor.indices])


def _counted(node: Expr) -> Expr:
    """A table of evenly spaced positions is index arithmetic, which makes a gather a view."""
    if not isinstance(node, Load) or node.lookups or node.dtype not in (INT32, INT64):
        return node
    array = node.tensor.value
    if array is None or array.size > _SMALL:
        return node
    table = array[tuple(slice(i, i + 1) if isinstance(i, int) else np.s_[:] for i in node.indices)]
    if table.size == 0 or table.min() < 0 or table.max() > sizes.MAX_AXIS:
        return node
    first = int(table.flat[0])
    steps = [int(table.take(min(n - 1, 1), k).flat[0]) - first for k, n in enumerate(table.shape)]
    counted = first + np.tensordot(steps, np.indices(table.shape), 1)
    if not np.array_equal(table, counted):
        return node
    return expr.size_value(first + address(node.indices, steps), node.dtype)


def constant_view(tensor: Tensor) -> Array | None:
    """A slice or a transpose of weights shares their memory, whatever their own strides."""
    load = viewed(tensor)
    if load is None or (array := load.tensor.value) is None or tensor.size == 0:
        return None
    axes = [affine(index, tensor.indices) for index in load.indices]
    layout = affine(address(load.indices, array.strides), tensor.indices)
    if layout is None or None in axes:
        return None
    corner = _block(array, (slice(axis.offset, None) for axis in axes if axis))
    bits = corner.view(f"u{array.itemsize}")
    view = as_strided(bits, _extents(tensor), _numbers(layout.strides), writeable=False)
    return np.asarray(view.view(array.dtype))


def _without_repeats(array: Array) -> Array:
    """Shorten each axis along which nothing changes, as in a mask that hides nothing."""
    for axis in range(array.ndim if array.size else 0):
        bits = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
        # Two slices are enough to rule out a table of weights.
        if len(bits) > 1 and np.array_equal(bits[0], bits[-1]) and (bits == bits[0]).all():
            array = array.take([0], axis)
    return array


def _worth_folding(graph: Graph, order: list[Tensor]) -> dict[Tensor, bool]:
    """The last tensors that can be folded, readers first, and whether each is needed in full."""
    support = foldable(order)
    needed, weights = set(graph.roots()), set[Tensor]()
    chosen: dict[Tensor, bool] = {}
    for tensor in reversed(order):
        op = tensor.op
        if tensor not in needed or isinstance(op, p.Constant):
            continue
        if tensor in support and (tensor in weights or is_compact(tensor, support[tensor])):
            chosen[tensor] = tensor in weights
            continue
        needed.update(graph.dependencies(tensor))
        if isinstance(op, p.Conv):
            weights.add(op.weights)
        elif isinstance(op, p.Matmul):
            weights.add(op.right)
    return chosen


def foldable(order: list[Tensor]) -> dict[Tensor, int]:
    """For each tensor that could be computed now, how many stored bytes it comes from.

    A costly result counts as stored itself.
    """
    support: dict[Tensor, int] = {}
    allowance = Allowance(order)
    for tensor in order:
        op = tensor.op
        if isinstance(op, p.Constant):
            support[tensor] = op.array.nbytes
        elif isinstance(op, p.Unique) or not all(x in support for x in op.operands):
            continue
        elif not symbols_used(tensor):
            count = sum(support[x] for x in op.operands)
            if allowance.spend(tensor, count):
                own = math.prod(_extents(tensor)) * tensor.dtype.itemsize
                is_kept = own <= _MOST_COSTLY_BYTES and _is_costly(op)
                support[tensor] = own if is_kept else min(count, own)
    return support


def _is_costly(op: p.Op) -> bool:
    return isinstance(op, p.Conv) and math.prod(_extents(op.weights)[:-1]) >= _COSTLY_TERMS


def is_compact(tensor: Tensor, support: int) -> bool:
    """Whether a result is small enough to store, given the bytes that it is computed from."""
    count = math.prod(_varying_extents(tensor))
    return count <= _SMALL or count * tensor.dtype.itemsize <= _GROWTH * support


def _extents(tensor: Tensor) -> tuple[int, ...]:
    return _numbers(tensor.shape)


def _numbers(fixed: Shape) -> tuple[int, ...]:
    return tuple(int(sizes.interval(size)[0]) for size in fixed)


def _varying_extents(tensor: Tensor) -> tuple[int, ...]:
    """The shape, with 1 for each axis along which a map only repeats itself."""
    if not isinstance(tensor.op, p.Map):
        return _extents(tensor)
    free, axes = tensor.op.body.free, zip(tensor.indices, _extents(tensor), strict=True)
    return tuple(extent if index in free else min(extent, 1) for index, extent in axes)
