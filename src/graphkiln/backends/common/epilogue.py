"""The epilogue: element-wise work that is fused onto the end of a GEMM or of attention."""

from collections.abc import Sequence

from graphkiln.backends.common.context import BaseContext
from graphkiln.ir.addressing import reshaped
from graphkiln.ir.expr import Expr, Load, Placeholder
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import element, replace_loads
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group


def lower_epilogue(
    group: Group, context: BaseContext, indices: Sequence[Size], raw: Placeholder
) -> tuple[Load, Expr]:
    """The place to store to and the value to store, given the anchor's `raw` value at `indices`."""
    anchor, result = group.anchor, group.result
    if result is anchor:
        return context.place(result, indices), raw
    assert isinstance(result.op, Map)
    if result.shape != anchor.shape:
        indices = reshaped(indices, anchor.shape, result.shape)
    body = replace_loads(result.op.body, lambda x: raw if x.tensor is anchor else x)
    body = context.lower(element(Tensor(Map(body), result.shape, result.dtype), indices))
    return context.place(result, indices), body
