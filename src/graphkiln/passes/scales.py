"""Folds constant scales into the weights before them, and zero padding into convolutions."""

from dataclasses import replace

import numpy as np

from graphkiln.ir import sizes
from graphkiln.ir.access import viewed
from graphkiln.ir.addressing import affine
from graphkiln.ir.expr import Const, Guarded, Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Conv, Map
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import tabulate
from graphkiln.passes.channels import Layer, layer_at, shifted, weights_of
from graphkiln.passes.matching import Uses, definition
from graphkiln.passes.provenance import crediting


def fold_scales(graph: Graph) -> None:
    """A bias, a batch norm and any other scales and shifts leave one addition behind."""
    with crediting(graph):
        uses = Uses.of(graph)
        for tensor in uses.users:
            layer = layer_at(tensor, uses)
            if layer is not None and (layer.is_scaled or layer.steps > 1):
                _fold(layer, uses)


def _fold(layer: Layer, uses: Uses) -> None:
    product, weights = layer.product, weights_of(layer.product)
    if layer.is_scaled:
        with np.errstate(all="ignore"):
            scaled = layer.weights * layer.scale.astype(product.dtype)
        # Weights that something else reads too would be stored twice.
        if not (weights and uses.sole_user(weights) and np.isfinite(scaled).all()):
            return
        product = layer.with_weights(scaled)
    layer.end.op = Map(shifted(product, layer.shift)[layer.read.indices])


def fold_padding(graph: Graph) -> None:
    with crediting(graph):
        for tensor in graph.tensors():
            while isinstance(tensor.op, Conv) and (op := _with_own_padding(tensor.op)):
                tensor.op = op


def _with_own_padding(op: Conv) -> Conv | None:
    at, shape = op.image.indices, op.image.shape
    padded = op.image[at]
    while isinstance(padded, Load) and viewed(padded.tensor):
        padded = definition(padded)
    match definition(padded):
        case Guarded(conditions, Load() as inner, Const(value=0)) if not inner.lookups:
            pass
        case _:
            return None
    starts: list[Size] = [0] * len(shape)
    ends = list(shape)
    for condition in conditions:
        form = affine(condition, at)
        axes = [axis for axis, slope in enumerate(form.strides) if slope != 0] if form else []
        if form is None or len(axes) != 1 or axes[0] in (0, len(shape) - 1):
            return None
        (axis,) = axes
        if form.strides[axis] == 1:
            starts[axis] = sizes.maximum(starts[axis], -form.offset)
        elif form.strides[axis] == -1:
            ends[axis] = sizes.minimum(ends[axis], form.offset + 1)
        else:
            return None
    extents = [end - start for start, end in zip(starts, ends, strict=True)]
    if not all(sizes.at_most(0, extent) for extent in extents):
        return None
    image = tabulate(
        extents,
        lambda *own: substitute(inner, bind(at, [i + n for i, n in zip(own, starts, strict=True)])),
    )
    padding = tuple(a + b for a, b in zip(op.padding, starts[1:-1], strict=True))
    return replace(op, image=image, padding=padding)
