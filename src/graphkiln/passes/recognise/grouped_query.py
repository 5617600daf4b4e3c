"""Finds grouped-query attention whose keys and values were repeated for each query head.

Attention then reads them where they lie, and the repeated copies are never made.
"""

from collections.abc import Iterator
from dataclasses import replace

from graphkiln.ir import expr, sizes
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Attention, Map
from graphkiln.ir.rewrite import element
from graphkiln.ir.sizes import Div, Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.passes.provenance import crediting
from graphkiln.passes.simplify.views import uncopied


def share_key_heads(graph: Graph) -> None:
    with crediting(graph):
        for tensor in graph.tensors():
            if isinstance(op := tensor.op, Attention):
                for repeats in _candidates(op.key):
                    key, value = (_unrepeated(x, repeats) for x in (op.key, op.value))
                    if key is not None and value is not None:
                        group_size = op.group_size * repeats
                        tensor.op = replace(op, key=key, value=value, group_size=group_size)
                        break


def _candidates(key: Tensor) -> Iterator[Size]:
    """How many times in a row each head may occur: one for them all, or by a division."""
    heads, head = key.shape[1], key.indices[1]
    if not isinstance(heads, int) or heads < 2:
        return
    yield heads
    for node in expr.walk(*key.op.expressions):
        for atom in (atom for size in node.sizes for atom in sizes.atoms(size)):
            repeats = atom.b if isinstance(atom, Div) and atom.a == head else None
            if isinstance(repeats, int) and heads % repeats == 0:
                yield repeats


def _unrepeated(x: Tensor, repeats: Size) -> Tensor | None:
    if not isinstance(x.op, Map):
        return None
    shape = (x.shape[0], x.shape[1] // repeats, *x.shape[2:])
    copy = sizes.index(len(shape), repeats)
    found = tabulate(shape, lambda b, h, *at: element(x, (b, h * repeats + copy, *at)))
    return None if copy in found.op.expressions[0].free else uncopied(found)
