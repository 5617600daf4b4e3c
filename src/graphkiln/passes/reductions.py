"""Splits a long reduction with few results in two, so that threads can share the first part."""

from graphkiln.ir import build, expr, scope, sizes
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Fold
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Shape
from graphkiln.ir.tensor import Tensor

_FEW_RESULTS = 8
_TERMS_IN_A_PART = 16384


def split_reductions(graph: Graph, estimate: Estimate) -> None:
    for tensor in graph.tensors():
        if isinstance(tensor.op, Map) and isinstance(fold := tensor.op.body, Fold):
            terms = estimate(sizes.product(fold.sizes))
            if estimate(tensor.size) < _FEW_RESULTS and terms >= 4 * _TERMS_IN_A_PART:
                with scope.origin(*tensor.nodes):
                    _split(tensor, fold, max(_TERMS_IN_A_PART // estimate(_inner(fold)), 1))


def _inner(fold: Fold) -> sizes.Size:
    return sizes.product(fold.sizes[1:])


def _split(tensor: Tensor, fold: Fold, step: int) -> None:
    extent = fold.sizes[0]
    parts = sizes.ceildiv(extent, step)

    def term(at: Shape, point: Shape) -> Expr:
        position = at[-1] * step + point[0]
        values = bind(tensor.indices, at[:-1]) | bind(fold.variables, (position, *point[1:]))
        nothing = expr.identity_of(fold.combine, fold.dtype)
        return expr.guarded([extent - 1 - position], substitute(fold.body, values), nothing)

    partial = build.reduce(fold.combine, (*tensor.shape, parts), (step, *fold.sizes[1:]), term)
    tensor.become(build.reduce(fold.combine, tensor.shape, (parts,), lambda a, p: partial[a + p]))
    scope.current_graph().notes[partial] = "it is the part of a reduction that threads share"
