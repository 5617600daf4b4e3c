"""Stores a small operand already repeated along a short last axis, so that vectors stay full.

A channels-last group norm subtracts one mean from each few adjacent channels. With a copy of the
mean for every channel, the loops over groups and over their members collapse into one.
"""

from graphkiln.ir import scope, sizes
from graphkiln.ir.access import has_fold, viewed
from graphkiln.ir.addressing import flatten
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Guarded, Load, walk
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map
from graphkiln.ir.sizes import Index
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.passes.matching import replaced

# The lanes of the widest vectors, and the extent from which a last, partial vector matters little.
_LANES = 16
_LONG_AXIS = 64
# The copy takes a kernel of its own, so the map must be this large, and this many times as large.
_MANY_ELEMENTS = 16384
_MANY_READS = 16


def expand_broadcasts(graph: Graph, estimate: Estimate) -> None:
    copies: dict[tuple[Tensor, int], Tensor] = {}
    for tensor in graph.tensors():
        if isinstance(op := tensor.op, Map) and viewed(tensor) is None:
            expanded: dict[Expr, Expr] = {}
            for load, member in _broadcasts(tensor, op, estimate):
                key = (load.tensor, estimate(member.extent))
                if key not in copies:
                    with scope.origin(*tensor.nodes):
                        copies[key] = _repeated(*key)
                    graph.notes[copies[key]] = "it repeats a small operand to fill vectors"
                expanded[load] = copies[key][(*load.indices, member)]
            if expanded:
                tensor.op = Map(replaced(op.body, expanded))


def _repeated(tensor: Tensor, times: int) -> Tensor:
    return tabulate((*tensor.shape, times), lambda *at: tensor[at[:-1]])


def _broadcasts(tensor: Tensor, op: Map, estimate: Estimate) -> list[tuple[Load, Index]]:
    """The loads that alone keep a map's last two loops apart, each with the last variable."""
    variables = [i for i in tensor.indices if isinstance(i, Index)]
    if len(variables) < 3 or (count := estimate(tensor.size)) < _MANY_ELEMENTS:
        return []
    group, member = variables[-2:]
    if not isinstance(width := member.extent, int) or width >= _LONG_AXIS or width % _LANES == 0:
        return []
    if has_fold(op.body) or any(isinstance(x, Guarded) or x.lookups for x in walk(op.body)):
        return []
    found = []
    for load in op.loads:
        address = flatten(load.indices, load.tensor.shape)
        steps = (sizes.slope_of(address, group), sizes.slope_of(address, member))
        if steps == (1, 0) and estimate(load.tensor.size) * width * _MANY_READS <= count:
            found.append((load, member))
        elif steps not in ((0, 0), (width, 1)):
            return []
    return found
