"""Refuses a graph that no machine could run, before its sizes overflow anything."""

from graphkiln.errors import UnsupportedError
from graphkiln.ir import sizes
from graphkiln.ir.graph import Graph

_MOST_ELEMENTS = 2**56


def refuse_vast_tensors(graph: Graph) -> None:
    for tensor in graph.tensors():
        fixed = sizes.product(x for x in tensor.shape if isinstance(x, int))
        if not sizes.at_most(fixed, _MOST_ELEMENTS):
            blame = "".join(f" of node '{node}'" for node in tensor.nodes[-1:])
            raise UnsupportedError(
                f"a tensor{blame} has the shape {tensor.shape}, which no memory can hold"
            )
