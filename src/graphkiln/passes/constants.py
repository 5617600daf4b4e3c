"""Computes at compile time whatever depends on no input and no open size."""

import math

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir import primitives as p
from graphkiln.ir import sizes
from graphkiln.ir.evaluate import Evaluator
from graphkiln.ir.graph import Graph, symbols_used
from graphkiln.ir.rewrite import Rewriter
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.passes.provenance import crediting

# A result may be this many times larger than the constants that it comes from...
_GROWTH = 2
# ...or have this many elements anyway, which admits the usual masks and position tables.
_SMALL = 2**16
# Nothing larger than this is made from smaller constants, not even in passing.
_HUGE = 2**26


def fold_constants(graph: Graph, *, top_level: bool = False) -> None:
    """A constant index out of range is an InputError at once if the graph is the `top_level` one.

    A branch or a loop's body may never run, so there the error is left for run time.
    """
    with crediting(graph):
        order = graph.tensors()
        evaluator = Evaluator()
        for tensor, whole in reversed(_worth_folding(graph, order).items()):
            try:
                array = np.asarray(evaluator.value(tensor))
            except InputError:
                if top_level:
                    raise
                continue
            shape = _extents(tensor) if whole else _varying_extents(tensor)
            if shape == tensor.shape:
                tensor.op = p.Constant(array)
            else:
                core = constant(array[tuple(map(slice, shape))])
                tensor.op = p.Map(core[tensor.indices])
        rewriter = Rewriter()
        for tensor in order:
            if any(load.tensor.value is not None for load in tensor.op.loads):
                tensor.op = rewriter.op(tensor.op)


def _worth_folding(graph: Graph, order: list[Tensor]) -> dict[Tensor, bool]:
    """The last tensors that can be folded, readers first, and whether each is needed in full."""
    support = _support(order)
    needed, weights = set(graph.roots()), set[Tensor]()
    chosen: dict[Tensor, bool] = {}
    for tensor in reversed(order):
        op = tensor.op
        if tensor not in needed or isinstance(op, p.Constant):
            continue
        if tensor in support and (tensor in weights or _fits(tensor, support[tensor])):
            chosen[tensor] = tensor in weights
            continue
        needed.update(graph.dependencies(tensor))
        if isinstance(op, p.Conv):
            weights.add(op.weights)
        elif isinstance(op, p.Matmul):
            weights.add(op.right)
    return chosen


def _support(order: list[Tensor]) -> dict[Tensor, int]:
    """For each tensor that could be computed now, how many stored elements it comes from."""
    support: dict[Tensor, int] = {}
    for tensor in order:
        op = tensor.op
        if isinstance(op, p.Constant):
            support[tensor] = op.array.size
        elif isinstance(op, p.Unique) or not all(x in support for x in op.operands):
            continue
        elif not symbols_used(tensor):
            count = sum(support[x] for x in op.operands)
            if math.prod(_extents(tensor)) <= max(_HUGE, _GROWTH * count):
                support[tensor] = min(count, math.prod(_extents(tensor)))
    return support


def _fits(tensor: Tensor, support: int) -> bool:
    return math.prod(_varying_extents(tensor)) <= max(_SMALL, _GROWTH * support)


def _extents(tensor: Tensor) -> tuple[int, ...]:
    return tuple(int(sizes.interval(extent)[0]) for extent in tensor.shape)


def _varying_extents(tensor: Tensor) -> tuple[int, ...]:
    """The shape, with 1 for each axis along which a map only repeats itself."""
    if not isinstance(tensor.op, p.Map):
        return _extents(tensor)
    free, axes = tensor.op.body.free, zip(tensor.indices, _extents(tensor), strict=True)
    return tuple(extent if index in free else min(extent, 1) for index, extent in axes)
