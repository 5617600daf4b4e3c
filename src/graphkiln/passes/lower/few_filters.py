"""Takes the taps of a convolution with few filters as further filters ("kn2row").

A network's last layer may have one filter or three, which leave most lanes idle. As a pointwise
convolution it has a filter for each tap too, and a map then adds up the shifted products.
"""

import math

from graphkiln.ir import build, expr, scope
from graphkiln.ir.addressing import flatten
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Expr
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Conv
from graphkiln.ir.sizes import Shape
from graphkiln.ir.tensor import Tensor, constant

_MOST_FILTERS = 4
# With fewer channels, storing and adding up the products costs more than the lanes save.
_LEAST_DEPTH = 16
_MOST_COLUMNS = 256


def spread_taps(graph: Graph) -> None:
    for tensor in graph.tensors():
        if isinstance(op := tensor.op, Conv) and tensor.dtype == FLOAT32 and _has_few_filters(op):
            with scope.origin(*tensor.nodes):
                tensor.become(_by_taps(op, tensor.shape))


def _has_few_filters(op: Conv) -> bool:
    if op.weights.value is None or {op.groups, *op.strides} != {1}:
        return False
    *window, depth, filters = op.weights.value.shape
    columns = math.prod(window) * filters
    return bool(
        filters <= _MOST_FILTERS and depth >= _LEAST_DEPTH and filters < columns <= _MOST_COLUMNS
    )


def _by_taps(op: Conv, shape: Shape) -> Tensor:
    assert op.weights.value is not None
    *window, depth, filters = op.weights.value.shape
    ones, image = [1] * len(window), op.image
    columns = op.weights.value.reshape(-1, depth, filters).swapaxes(0, 1).reshape(*ones, depth, -1)
    pointwise = Conv(image, constant(columns), op.strides, tuple(ones), (0,) * len(window), 1)
    products = Tensor(pointwise, (*image.shape[:-1], columns.shape[-1]), FLOAT32)

    def term(at: Shape, taps: Shape) -> Expr:
        axes = zip(at[1:-1], taps, op.dilations, op.padding, strict=True)
        source = [i + tap * dilation - before for i, tap, dilation, before in axes]
        product = products[at[0], *source, flatten((*taps, at[-1]), (*window, filters))]
        return expr.guarded(expr.inside(source, image.shape[1:-1]), product, 0)

    return build.reduce("add", shape, window, term)
