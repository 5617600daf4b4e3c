"""Takes a float32 convolution in float64 if its window is too long to add up one tap at a time."""

from dataclasses import replace

from graphkiln.ir import scope, sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import MOST_PLAIN_TERMS, Conv
from graphkiln.ir.tensor import Tensor


def widen_long_sums(graph: Graph) -> None:
    for tensor in graph.tensors():
        op = tensor.op
        if not isinstance(op, Conv) or tensor.dtype != FLOAT32:
            continue
        if not sizes.at_most(sizes.product(op.weights.shape[:-2]), MOST_PLAIN_TERMS):
            with scope.origin(*tensor.nodes):
                op = replace(op, image=op.image.astype(FLOAT64), weights=op.weights.astype(FLOAT64))
                tensor.become(Tensor(op, tensor.shape, FLOAT64).astype(FLOAT32))
