"""Splits a long reduction in two, where that lets threads share it or memory be read in order."""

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
_MANY_ELEMENTS = 65536
_ROWS_IN_A_PART = 32


def split_reductions(graph: Graph, estimate: Estimate) -> None:
    for tensor in graph.tensors():
        if isinstance(tensor.op, Map) and isinstance(fold := tensor.op.body, Fold):
            terms, results = estimate(sizes.product(fold.sizes)), estimate(tensor.size)
            if results < _FEW_RESULTS:
                in_a_part = _TERMS_IN_A_PART
            elif _runs_down_columns(tensor, fold) and terms * results >= _MANY_ELEMENTS:
                in_a_part = _ROWS_IN_A_PART
            else:
                continue
            step = max(in_a_part // max(estimate(sizes.product(fold.sizes[1:])), 1), 1)
            if terms >= 4 * in_a_part and estimate(fold.sizes[0]) > step:
                with scope.origin(*tensor.nodes):
                    _split(tensor, fold, step)


def _runs_down_columns(tensor: Tensor, fold: Fold) -> bool:
    """Whether adjacent results come from adjacent elements, as in pooling a channels-last image."""
    last = next((index for index in reversed(tensor.indices) if index != 0), None)
    terms = [x for x in expr.loads(fold) if not x.free.isdisjoint(fold.variables)]
    return bool(terms) and all(x.indices[-1] == last for x in terms)


def _split(tensor: Tensor, fold: Fold, step: int) -> None:
    extent = fold.sizes[0]
    parts = sizes.ceildiv(extent, step)

    def term(at: Shape, point: Shape) -> Expr:
        position = at[0] * step + point[0]
        values = bind(tensor.indices, at[1:]) | bind(fold.variables, (position, *point[1:]))
        nothing = expr.identity_of(fold.combine, fold.dtype)
        return expr.guarded([extent - 1 - position], substitute(fold.body, values), nothing)

    partial = build.reduce(fold.combine, (parts, *tensor.shape), (step, *fold.sizes[1:]), term)
    tensor.become(build.reduce(fold.combine, tensor.shape, (parts,), lambda a, p: partial[p + a]))
    scope.current_graph().notes[partial] = "it holds the parts of a long reduction"
