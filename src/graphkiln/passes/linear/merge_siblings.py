"""Horizontal fusion: merges matmuls or convolutions of one operand, such as Q, K and V.

Their biases merge too, and so does an activation that they all have. The old results become views.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from graphkiln.decisions import Decisions
from graphkiln.ir.access import has_fold, viewed
from graphkiln.ir.expr import Expr, Load, Placeholder
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Concat, Conv, Map
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.tensor import Tensor, elementwise
from graphkiln.passes.linear.layers import Layer, describe, layer_at, owns_weights, shifted
from graphkiln.passes.matching import Uses, replaced
from graphkiln.passes.provenance import crediting

_MOST_ACTIVATION_STEPS = 4


@dataclass(frozen=True)
class _Sibling:
    """`end` holds `activation` of the layer's result at `read`."""

    layer: Layer
    activation: Expr
    end: Tensor
    read: Expr


def merge_siblings(graph: Graph, decisions: Decisions) -> None:
    with crediting(graph):
        uses = Uses.of(graph)
        families: dict[tuple[Hashable, Expr, bool], list[_Sibling]] = defaultdict(list)
        for tensor in uses.users:
            layer = layer_at(tensor, uses)
            if layer is None or layer.is_scaled or not owns_weights(layer, uses):
                continue
            if not isinstance(layer.op, Conv) or layer.op.groups == 1:
                sibling = _with_activation(layer, uses)
                key = (_geometry(layer), sibling.activation, _costs_a_pass(sibling.end, uses))
                families[key].append(sibling)
        for (_, _, costs_a_pass), family in families.items():
            if len(family) > 1:
                candidates = ("separate", "merged") if costs_a_pass else ("merged", "separate")
                name = f"siblings {' | '.join(describe(x.layer) for x in family)}"
                if costs_a_pass:
                    name += " with epilogues"
                choice = decisions.choose("subgraph", name, candidates)
                nodes = (node for x in family for node in x.layer.product.nodes)
                if decisions.apply(choice, nodes) == "merged":
                    _merge(family)


def _geometry(layer: Layer) -> Hashable:
    op = layer.op
    steps = (op.strides, op.dilations, op.padding) if isinstance(op, Conv) else None
    return layer.operand, layer.weights.shape[:-1], layer.product.shape[:-1], steps


def _with_activation(layer: Layer, uses: Uses) -> _Sibling:
    sibling = _Sibling(layer, Placeholder("x", layer.product.dtype), layer.end, layer.read)
    for _ in range(_MOST_ACTIVATION_STEPS):
        reader = uses.sole_user(sibling.end)
        if reader is None or not isinstance(reader.op, Map) or len(reader.op.loads) != 1:
            break
        (load,) = reader.op.loads
        activation = replaced(reader.op.body, {load: sibling.activation})
        if (
            activation.free
            or load.lookups
            or has_fold(activation)
            or reader.size != load.tensor.size
        ):
            break
        read = substitute(sibling.read, bind(sibling.end.indices, load.indices))
        sibling = _Sibling(layer, activation, reader, read)
    return sibling


def _costs_a_pass(result: Tensor, uses: Uses) -> bool:
    """Whether merging would cost a copy of this result, or turn its epilogue into a kernel."""

    def needs_its_own(reader: Tensor) -> bool:
        op = reader.op
        if viewed(reader):
            return reader in uses.pinned or any(
                isinstance(x.op, Concat) for x in uses.users[reader]
            )
        if isinstance(op, Map):
            return not has_fold(op.body)
        return isinstance(op, Concat) or bool(op.subgraphs)

    return result in uses.pinned or any(map(needs_its_own, uses.users[result]))


def _merge(family: list[_Sibling]) -> None:
    layers = [sibling.layer for sibling in family]
    product = layers[0].with_weights(np.concatenate([x.weights for x in layers], axis=-1))
    merged = shifted(product, np.concatenate([x.shift for x in layers]))
    activation, x = family[0].activation, Placeholder("x", product.dtype)
    if activation is not x:
        merged = elementwise(lambda value: replaced(activation, {x: value}), merged)
    start = 0
    for sibling in family:
        assert isinstance(sibling.read, Load)
        *position, channel = sibling.read.indices
        sibling.end.op = Map(merged[*position, channel + start])
        start += sibling.layer.weights.shape[-1]
