"""Takes a float32 sum in float64 if it may be long, and its kernel cannot add it in blocks."""

from dataclasses import replace

from graphkiln.ir import expr, scope, sizes
from graphkiln.ir.addressing import indices_of
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Conv, Op, Scatter
from graphkiln.ir.tensor import Tensor

# So many equal terms, added one by one, are off by up to about 1e-4.
_MOST_TERMS = 8192


def widen_long_sums(graph: Graph) -> None:
    for tensor in graph.tensors():
        with scope.origin(*tensor.nodes):
            if tensor.dtype == FLOAT32 and (op := _in_float64(tensor.op)):
                tensor.become(Tensor(op, tensor.shape, FLOAT64).astype(FLOAT32))


def _in_float64(op: Op) -> Op | None:
    if isinstance(op, Scatter) and op.combine == "add":
        # Updates that differ in an index which is itself a coordinate never meet.
        apart = {expr.as_size(position) for position in op.position}
        axes = zip(indices_of(op.extents), op.extents, strict=True)
        if not sizes.at_most(sizes.product(n for i, n in axes if i not in apart), _MOST_TERMS):
            return replace(op, base=op.base.astype(FLOAT64), update=expr.cast(op.update, FLOAT64))
    if isinstance(op, Conv) and not sizes.at_most(
        sizes.product(op.weights.shape[:-2]), _MOST_TERMS
    ):
        return replace(op, image=op.image.astype(FLOAT64), weights=op.weights.astype(FLOAT64))
    return None
