"""Common subexpression elimination, for tensors and for constants."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

from graphkiln.ir.eval.grid import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Result, Unique
from graphkiln.ir.rewrite import Rewriter
from graphkiln.ir.tensor import Tensor

_SAMPLES = 16


def merge_common(graph: Graph) -> None:
    order = graph.tensors()
    contents = _constant_keys(order)
    binders = {binding.tensor for binding in graph.bindings.values()}
    first: dict[Hashable, Tensor] = {}
    merged: dict[Tensor, Tensor] = {}
    rewriter = Rewriter(tensors=merged)
    for tensor in order:
        if any(operand in merged for operand in tensor.op.operands):
            tensor.op = rewriter.op(tensor.op)
        if tensor in contents or not isinstance(tensor.op, Unique | Result):
            key = (contents.get(tensor, tensor.op), tensor.shape, tensor.dtype)
            if first.setdefault(key, tensor) is not tensor and tensor not in binders:
                merged[tensor] = first[key]
    graph.outputs = [merged.get(output, output) for output in graph.outputs]
    names: dict[Tensor, list[str]] = defaultdict(list)
    for duplicate, kept in merged.items():
        names[kept] += duplicate.nodes
    for kept, more in names.items():
        kept.credit((*kept.nodes, *more))


def _constant_keys(order: list[Tensor]) -> dict[Tensor, bytes]:
    """Digests of the constants that may have a twin. A few samples rule out most weights unread."""
    alike: dict[Hashable, dict[Tensor, Array]] = defaultdict(dict)
    for tensor in order:
        if (array := tensor.value) is not None:
            sample = array.flat[:: max(array.size // _SAMPLES, 1)]
            alike[array.shape, array.dtype, sample.tobytes()][tensor] = array
    return {
        tensor: hashlib.sha256(array.tobytes()).digest()
        for group in alike.values()
        if len(group) > 1
        for tensor, array in group.items()
    }
