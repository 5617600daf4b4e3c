"""Folds constant scales into the weights beside them, and zero padding into convolutions."""

from dataclasses import replace

import numpy as np

from graphkiln.ir import expr, sizes
from graphkiln.ir.access import viewed
from graphkiln.ir.addressing import affine
from graphkiln.ir.eval.grid import Array
from graphkiln.ir.expr import Const, Guarded, Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Conv, Map
from graphkiln.ir.rewrite import Rewriter, bind, substitute
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.passes.linear.layers import (
    Layer,
    is_in_range,
    layer_at,
    owns_weights,
    per_channel,
    shifted,
)
from graphkiln.passes.matching import Uses, arguments, definition, replaced
from graphkiln.passes.provenance import crediting
from graphkiln.passes.simplify.views import as_tensor


def fold_scales(graph: Graph) -> None:
    """A bias, a batch norm and any other scales and shifts leave one addition behind."""
    with crediting(graph):
        for fold in (_fold_before, _fold_after):
            uses = Uses.of(graph)
            for tensor in uses.users:
                if layer := layer_at(tensor, uses):
                    fold(layer, uses)


def _rescaled(layer: Layer, scale: Array, uses: Uses) -> Tensor | None:
    if not owns_weights(layer, uses):
        return None
    with np.errstate(all="ignore"):
        weights = layer.weights * scale.astype(layer.product.dtype)
    return layer.with_weights(weights) if is_in_range(weights) else None


def _fold_after(layer: Layer, uses: Uses) -> None:
    product = _rescaled(layer, layer.scale, uses) if layer.is_scaled else layer.product
    if product is not None and (layer.is_scaled or layer.steps > 1):
        layer.end.op = Map(shifted(product, layer.shift)[layer.read.indices])


def _fold_before(layer: Layer, uses: Uses) -> None:
    """A shift stays: subtracting a mean after the sum would lose the digits that it protects."""
    operand = layer.operand
    body = uses.opened(operand[operand.indices])
    factors = arguments(body, "mul") or arguments(body, "div")
    sources = [x for x in factors if isinstance(x, Load) and x.tensor.value is None]
    if len(sources) != 1 or (arguments(body, "div") and sources[0] is not factors[0]):
        return
    source, channels = sources[0], operand.shape[-1]
    # After a map that nothing else reads, the scale costs no kernel of its own.
    if uses.opened(source) is not source or source.lookups or not isinstance(channels, int):
        return
    # In `x * f(x)`, such as a swish, the other factor is no constant.
    if source in expr.walk(*(x for x in factors if x is not source)):
        return
    factor = replaced(body, {source: expr.const(1, source.dtype)})
    if (scale := per_channel(factor, operand.indices[-1], channels)) is None:
        return
    depth, filters = layer.weights.shape[-2:]
    by_group = scale.reshape(-1, depth).T
    if product := _rescaled(layer, by_group.repeat(filters // by_group.shape[1], 1), uses):
        unscaled = {operand: as_tensor(operand.shape, source)}
        layer.product.op = Rewriter(tensors=unscaled).op(product.op)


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
        case Guarded(conditions, Load() as inner, Const(value=op.zero)) if not inner.lookups:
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
