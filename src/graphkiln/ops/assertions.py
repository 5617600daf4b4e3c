"""A model's own assertions. They hold whether or not any output depends on them."""

from functools import reduce

from graphkiln.ir import expr, known, scope, sizes
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.expr import Call, Const, Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.run_time import count_false


def assert_all(condition: Tensor, *message: str | Size) -> None:
    """An InputError unless every element is true. A condition on sizes needs no kernel."""
    condition = condition.astype(BOOL)
    elements = known.known_elements(condition)
    found = [size for x in elements or () if (size := _excess(x)) is not None]
    if elements is None or len(found) < len(elements):
        found = [count_false(condition)]
    scope.assert_at_most(reduce(sizes.maximum, found, 0), 0, *message)


def _excess(truth: Expr) -> Size | None:
    """A size that is positive exactly where a condition on sizes is false."""
    if isinstance(truth, Const):
        return int(not truth.value)
    if not isinstance(truth, Call):
        return None
    read = _excess if truth.arguments[-1].dtype == BOOL else expr.as_size
    operands = [size for x in truth.arguments if (size := read(x)) is not None]
    if len(operands) < len(truth.arguments):
        return None
    match truth.name, read is _excess, *operands:
        case "not", True, a:
            return 1 - a
        case "and" | "min", True, a, b:
            return sizes.maximum(a, b)
        case "or" | "max", True, a, b:
            return sizes.minimum(a, b)
        case "le" | "lt", False, a, b:
            return a - b + int(truth.name == "lt")
        case "eq", False, a, b:
            return sizes.maximum(a - b, b - a)
        case "ne", False, a, b:
            return 1 - sizes.maximum(a - b, b - a)
    return None
