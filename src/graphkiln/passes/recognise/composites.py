"""Replaces each composite by its definition, once the passes that know it by name have run."""

from graphkiln.ir import scope
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Composite, Map, Result
from graphkiln.ir.tensor import Tensor


def expand_composites(graph: Graph) -> None:
    # One round for each level of nesting.
    while found := [(x, x.op) for x in graph.tensors() if isinstance(x.op, Composite)]:
        for tensor, op in found:
            _expand(tensor, op)


def _expand(tensor: Tensor, op: Composite) -> None:
    with scope.origin(*tensor.nodes):
        result = op.expand()
    if result in op.arguments or isinstance(result.op, Result) or result.shape != tensor.shape:
        tensor.op = Map(result[tensor.indices])
    else:
        tensor.become(result)
