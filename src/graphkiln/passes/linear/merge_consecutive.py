"""Merges a matmul or a convolution with a following map of its channels, where one is cheaper."""

import numpy as np

from graphkiln.decisions import Decisions
from graphkiln.ir import sizes
from graphkiln.ir.expr import Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Conv, Map, Matmul
from graphkiln.ir.rewrite import Rewriter, bind
from graphkiln.ir.tensor import Tensor
from graphkiln.passes.linear.layers import (
    Layer,
    describe,
    is_in_range,
    layer_at,
    owns_weights,
    shifted,
)
from graphkiln.passes.matching import Uses
from graphkiln.passes.provenance import crediting

# Merging that costs up to this many times the arithmetic is offered: it also saves a kernel.
_WORTH_ASKING = 2


def merge_linear_maps(graph: Graph, decisions: Decisions) -> None:
    with crediting(graph):
        uses = Uses.of(graph)
        absorbed: set[Tensor] = set()
        for tensor in uses.users:
            first = layer = None if tensor in absorbed else _private_layer(tensor, uses)
            while layer and (second := _following(layer, uses)):
                merged = _merged(layer, second) if _pays(layer, second, decisions) else None
                if merged is None:
                    break
                absorbed.add(second.product)
                layer = merged
            if layer is not None and layer is not first:
                layer.end.op = Map(shifted(layer.product, layer.shift)[layer.read.indices])


def _private_layer(tensor: Tensor, uses: Uses) -> Layer | None:
    layer = layer_at(tensor, uses)
    if layer is None or not owns_weights(layer, uses):
        return None
    return None if isinstance(layer.op, Conv) and layer.op.groups > 1 else layer


def _following(layer: Layer, uses: Uses) -> Layer | None:
    """The layer that takes this one's channels, at each position on its own."""
    reader = uses.sole_user(layer.end)
    second = _private_layer(reader, uses) if reader else None
    if second is None or second.operand is not layer.end:
        return None
    *position, channel = layer.read.indices
    own, channels = layer.end.indices[-1], layer.product.shape[-1]
    if (channel, layer.end.shape[-1]) != (own, channels) or own in sizes.free_of(*position):
        return None
    if isinstance(op := second.op, Conv):
        same_pixels = second.product.shape[:-1] == op.image.shape[:-1]
        steps = {*op.strides, *op.weights.shape[:-2]}
        return second if same_pixels and steps == {1} and set(op.padding) == {0} else None
    return second


def _pays(first: Layer, second: Layer, decisions: Decisions) -> bool:
    apart = first.weights.size + second.weights.size
    together = first.weights.size // first.weights.shape[-1] * second.weights.shape[-1]
    if together > _WORTH_ASKING * apart:
        return False
    candidates = ("merged", "separate") if together <= apart else ("separate", "merged")
    key = f"consecutive {describe(first)} | {describe(second)}"
    choice = decisions.choose("subgraph", key, candidates)
    return decisions.apply(choice, (*first.product.nodes, *second.product.nodes)) == "merged"


def _merged(first: Layer, second: Layer) -> Layer | None:
    dtype = first.product.dtype
    with np.errstate(all="ignore"):
        matrix = second.weights.reshape(second.weights.shape[-2:]) * second.scale
        weights = (first.weights @ (matrix * first.scale[:, None])).astype(dtype)
        shift = first.shift @ matrix + second.shift
        if not (is_in_range(weights) and np.isfinite(shift.astype(dtype)).all()):
            return None
    product = first.with_weights(weights)
    between = bind(first.end.indices[:-1], second.read.indices[:-1])
    rewriter = Rewriter(between)
    read = product[(*map(rewriter.size, first.read.indices[:-1]), second.read.indices[-1])]
    if not isinstance(read, Load) or not isinstance(product.op, Matmul | Conv):
        return None
    return Layer(product, product.op, weights, second.end, read, np.ones_like(shift), shift)
