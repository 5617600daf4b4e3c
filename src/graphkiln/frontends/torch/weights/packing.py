"""Which weights gain more from being constants than it costs to hash them at every call."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from graphkiln.frontends.torch.registry import operators
from graphkiln.frontends.torch.tensors import formula_of

# Biases, norms and masks, which fold into other kernels and take microseconds to hash.
_SMALL_BYTES = 2**18
# Such a product waits on memory, so reading its weights twice costs more than packing them anew.
_FEW_ROWS = 8
_PRODUCTS = frozenset(
    operators(
        """convolution matmul mm bmm addmm baddbmm einsum _trilinear
        _native_multi_head_attention _transformer_encoder_layer_fwd"""
    )
)


def worth_packing(graph: Any, weights: Mapping[Any, Any]) -> set[Any]:
    """The small ones, and those from which an operand of a product follows at compile time.

    That leaves out a table of embeddings or positions, of which a call reads only a part.
    """
    constant = set(weights)
    for node in graph.nodes:
        if node.op != "placeholder" and constant.issuperset(node.all_input_nodes):
            constant.add(node)
    packed = set()
    for node in reversed(graph.nodes):
        if node in constant and any(x in packed or _may_pack(x) for x in node.users):
            packed.add(node)
    return {node for node, x in weights.items() if node in packed or x.nbytes <= _SMALL_BYTES}


def _may_pack(node: Any) -> bool:
    if node.target is torch.ops.aten.linear.default:
        x = node.args[0].meta["val"]
        rows = formula_of(math.prod(x.shape[:-1]))
        return not (x.dtype == torch.float32 and isinstance(rows, int) and rows <= _FEW_ROWS)
    # A branch or a loop may hold a product.
    return node.target in _PRODUCTS or getattr(node.target, "namespace", "") == "higher_order"
