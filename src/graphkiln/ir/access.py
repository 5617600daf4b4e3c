"""Access patterns: whether a map is a view, a reduction or element-wise."""

from graphkiln.ir import expr
from graphkiln.ir.addressing import Affine, affine, dense_strides, flatten
from graphkiln.ir.expr import Expr, Fold, Guarded, Load, Lookup
from graphkiln.ir.primitives import Map
from graphkiln.ir.sizes import Shape
from graphkiln.ir.tensor import Tensor


def viewed(tensor: Tensor) -> Load | None:
    """The load that a tensor consists of, if it is a view."""
    body = tensor.op.body if isinstance(tensor.op, Map) else None
    return body if isinstance(body, Load) and not body.lookups else None


def strided_view(tensor: Tensor, layout: Affine | None = None) -> Affine | None:
    """A view's offset and strides within its source, which is dense unless `layout` is given."""
    load = viewed(tensor)
    if load is None:
        return None
    layout = layout or Affine(0, dense_strides(load.tensor.shape))
    return affine(layout.at(load.indices), tensor.indices)


def checked_lookups(body: Expr) -> set[Lookup]:
    """A bad index must stay an error, even along an axis that a broadcast ignores."""
    return {x for node in expr.walk(body) for x in node.lookups if x.node is not None}


def has_fold(body: Expr) -> bool:
    return any(isinstance(node, Fold) for node in expr.walk(body))


def term_of(fold: Fold) -> tuple[Expr, Shape]:
    """A reduction's term, and the conditions under which it counts."""
    body = fold.body
    if isinstance(body, Guarded) and body.otherwise is expr.identity_of(fold.combine, fold.dtype):
        return body.value, body.conditions
    return body, ()


def reads_in_step(reader: Tensor, operand: Tensor) -> bool:
    """Whether each element of a map needs just the operand's element at the same flat position."""
    if not isinstance(reader.op, Map) or reader.size != operand.size:
        return False
    position = flatten(reader.indices, reader.shape)
    own = [load for load in reader.op.loads if load.tensor is operand]
    guards = [node for node in expr.walk(reader.op.body) if isinstance(node, Guarded)]
    return set(own).isdisjoint(expr.loads(*guards)) and all(
        flatten(load.indices, operand.shape) == position for load in own
    )
