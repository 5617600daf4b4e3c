"""Sizes that a model computes in floats, such as `int(ceil(height / 2) * 2)`, as size algebra.

Only arithmetic that float32 does exactly on numbers below 2**24 is followed: sums and products of
binary fractions, and a quotient that is rounded to a whole number at once.
"""

from dataclasses import dataclass

from graphkiln.ir import expr, scope, sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from graphkiln.ir.expr import Call, Cast, Const, Expr, SizeValue
from graphkiln.ir.sizes import Size

# Constants with more digits than this would use up those that the sizes need.
_MOST_IN_A_CONSTANT = 2**10
_MOST_DEPTH = 8


@dataclass(frozen=True)
class _Ratio:
    numerator: Size
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        return self.denominator.bit_count() == 1

    def rounded(self, how: str) -> Size | None:
        if how == "ceil":
            return sizes.ceildiv(self.numerator, self.denominator)
        is_floor = how == "floor" or self.denominator == 1 or scope.is_natural(self.numerator)
        return sizes.floordiv(self.numerator, self.denominator) if is_floor else None


def through_floats(node: Expr) -> Expr:
    """A cast from floats as the size that it gives, if it is one. Anything else stays."""
    if isinstance(node, Cast) and node.dtype in (INT32, INT64):
        ratio = _ratio(node.value, _MOST_DEPTH)
        if ratio and (size := ratio.rounded("trunc")) is not None:
            return expr.cast(expr.size_value(size), node.dtype)
    return node


def _ratio(node: Expr, depth: int) -> _Ratio | None:
    if node.dtype not in (FLOAT32, FLOAT64) or not depth:
        return None
    if isinstance(node, Const):
        if not abs(node.value) <= _MOST_IN_A_CONSTANT:
            return None
        numerator, denominator = float(node.value).as_integer_ratio()
        is_short = max(abs(numerator), denominator) <= _MOST_IN_A_CONSTANT
        return _Ratio(numerator, denominator) if is_short else None
    if isinstance(value := node.value if isinstance(node, Cast) else node, SizeValue):
        is_whole = value is node or value.dtype in (INT32, INT64)
        return _Ratio(value.size) if is_whole else None
    if not isinstance(node, Call):
        return None
    operands = [x for argument in node.arguments if (x := _ratio(argument, depth - 1))]
    return _applied(node.name, operands) if len(operands) == len(node.arguments) else None


def _applied(name: str, operands: list[_Ratio]) -> _Ratio | None:
    if name in ("floor", "ceil", "trunc"):
        size = operands[0].rounded(name)
        return None if size is None else _Ratio(size)
    if len(operands) != 2 or not all(x.is_exact for x in operands):
        return None
    a, b = operands
    left, right = a.numerator * b.denominator, b.numerator * a.denominator
    if name in ("add", "sub"):
        return _Ratio(
            left + right if name == "add" else left - right, a.denominator * b.denominator
        )
    if name == "mul":
        return _Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if name == "div" and isinstance(right, int) and right > 0:
        return _Ratio(left, right)
    return None
