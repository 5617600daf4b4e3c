"""Turns views into index arithmetic in the operations that read them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from graphkiln.ir import sizes
from graphkiln.ir.access import checked_lookups, viewed
from graphkiln.ir.expr import Const, Expr, Load, SizeValue
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Concat, Map
from graphkiln.ir.rewrite import Rewriter, element
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.passes.provenance import crediting

# Reshapes and transposes that do not cancel can double the size of an index at every step.
_MOST_ATOMS = 200


def as_tensor(shape: Sequence[Size], body: Expr) -> Tensor:
    """The map with this body, or the tensor that it would only copy."""
    return uncopied(Tensor(Map(body), shape, body.dtype))


def uncopied(tensor: Tensor) -> Tensor:
    return _copied(tensor) or tensor


def compose_views(graph: Graph) -> None:
    """Afterwards no expression loads from a view, and no operand is a plain copy of another."""
    with crediting(graph):
        _flatten_concats(graph)
        copies: dict[Tensor, Tensor] = {}
        rewriter = Rewriter(visit=_Composer().visit, tensors=copies)
        for tensor in graph.tensors():
            if any(x in copies or _is_transparent(x) for x in tensor.op.operands):
                tensor.op = rewriter.op(tensor.op)
            if source := _copied(tensor):
                copies[tensor] = source
    for position, output in enumerate(graph.outputs):
        if output in copies:
            graph.outputs[position] = copies[output]
            copies[output].credit(output.nodes)


def _copied(tensor: Tensor) -> Tensor | None:
    load = viewed(tensor)
    if load is not None and load.tensor.shape == tensor.shape and load.indices == tensor.indices:
        return load.tensor
    return None


def _is_transparent(tensor: Tensor) -> bool:
    op = tensor.op
    if isinstance(op, Map):
        return isinstance(op.body, Const | SizeValue | Load) and not op.body.lookups
    return isinstance(op, Concat)


class _Composer:
    def __init__(self) -> None:
        self.starts: dict[Tensor, list[Size]] = {}

    def visit(self, node: Expr) -> Expr:
        while isinstance(node, Load) and _is_transparent(node.tensor):
            op = node.tensor.op
            if isinstance(op, Concat):
                inner = self._in_piece(node, op)
            else:
                inner = element(node.tensor, node.indices)
            if inner is None or is_unwieldy(inner):
                break
            if not checked_lookups(node) <= checked_lookups(inner):
                break
            node = inner
        return node

    def _in_piece(self, load: Load, op: Concat) -> Expr | None:
        if load.tensor not in self.starts:
            extents = (piece.shape[op.axis] for piece in op.pieces[:-1])
            self.starts[load.tensor] = list(itertools.accumulate(extents, initial=0))
        starts, at = self.starts[load.tensor], list(load.indices)
        beyond = bisect.bisect(starts, False, key=lambda x: not sizes.at_most(x, at[op.axis]))
        position = max(beyond - 1, 0)
        at[op.axis] -= starts[position]
        piece = op.pieces[position]
        return piece[at] if sizes.within(at[op.axis], piece.shape[op.axis]) else None


def is_unwieldy(node: Expr) -> bool:
    return sum(map(sizes.atom_count, node.sizes)) > _MOST_ATOMS


def _flatten_concats(graph: Graph) -> None:
    users, pinned = graph.users(), graph.pinned()
    absorbed: set[Tensor] = set()
    for tensor in reversed(users):
        op = tensor.op
        if not isinstance(op, Concat) or tensor in absorbed:
            continue
        pieces: list[Tensor] = []
        stack = _stacked(op)
        while stack:
            piece, once = stack.pop()
            inner = piece.op
            private = once and len(users[piece]) == 1 and piece not in pinned
            if private and isinstance(inner, Concat) and inner.axis == op.axis:
                absorbed.add(piece)
                stack += _stacked(inner)
            else:
                pieces.append(piece)
        if len(pieces) > len(op.pieces):
            tensor.op = Concat(tuple(pieces), op.axis)


def _stacked(op: Concat) -> list[tuple[Tensor, bool]]:
    """The pieces, last first, each with whether it occurs only once."""
    counts = Counter(op.pieces)
    return [(piece, counts[piece] == 1) for piece in reversed(op.pieces)]
