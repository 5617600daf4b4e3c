"""Lets a value that a loop carries keep its buffer, so that a small change does not copy it."""

from graphkiln.ir.access import viewed
from graphkiln.ir.addressing import flatten
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Concat
from graphkiln.ir.scope import fresh_symbol
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.homes import Homes
from graphkiln.plan.model import Kernel
from graphkiln.plan.steps import Grow, Move, Step


def reuse_carried(
    body: Graph, count: int, kernels: dict[Tensor, Kernel], homes: Homes
) -> dict[Tensor, Step]:
    """The steps by which outputs take over their inputs' buffers, in place of being allocated.

    A copy that is then not needed is removed from `kernels`.
    """
    steps: dict[Tensor, Step] = {}
    for before, after in zip(body.inputs[1 : 1 + count], body.outputs[1 : 1 + count], strict=True):
        readers = {x.result for x in kernels.values() if before in x.reads}
        readers.update(x for x in body.tensors() if x.op.subgraphs and before in x.op.operands)
        if any(x.tensor is before and not x.is_extent for x in body.bindings.values()):
            continue
        if after in kernels and before in kernels[after].overwritable:
            if readers <= _needed_for(after, body):
                steps[after] = Move(after, before)
        elif isinstance(after.op, Concat) and _is_prefix(kept := after.op.pieces[0], before, homes):
            # Whatever is appended may overwrite the elements that are not kept.
            is_safe = kept.size == before.size or readers == {kept}
            if is_safe and body.users()[kept] == [after]:
                steps[after] = Grow(after, before, kept, fresh_symbol("capacity", 0, 2**62))
                del kernels[kept]
    return steps


def _needed_for(tensor: Tensor, graph: Graph) -> set[Tensor]:
    """A tensor, and those that are sure to be computed before it."""
    found, stack = {tensor}, [tensor]
    while stack:
        earlier = set(graph.dependencies(stack.pop())) - found
        found |= earlier
        stack += earlier
    return found


def _is_prefix(piece: Tensor, source: Tensor, homes: Homes) -> bool:
    """Whether a piece of a concat copies the start of a tensor to the start of its own buffer."""
    load, position = viewed(piece), flatten(piece.indices, piece.shape)
    if load is None or load.tensor is not source:
        return False
    return flatten(load.indices, source.shape) == position == homes[piece].layout.at(piece.indices)
