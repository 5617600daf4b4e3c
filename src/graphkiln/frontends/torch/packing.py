"""Which weights gain more from being constants than it costs to hash them at every call."""

from collections.abc import Mapping
from typing import Any

from graphkiln.frontends.torch.registry import operators

# Biases, norms and masks, which fold into other kernels and take microseconds to hash.
_SMALL_BYTES = 2**18
_PRODUCTS = frozenset(
    operators(
        """convolution linear matmul mm bmm addmm baddbmm einsum _trilinear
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
    """A branch or a loop may hold a product."""
    return node.target in _PRODUCTS or getattr(node.target, "namespace", "") == "higher_order"
