"""Operators that work element by element, and are more than one function from the table."""

import functools
import math
from collections.abc import Callable, Sequence

from graphkiln.ir import expr, sizes
from graphkiln.ir.dtypes import FLOAT64, INT64, DType, is_float
from graphkiln.ir.eval.known import known_array
from graphkiln.ir.expr import Combine, Expr, call
from graphkiln.ir.primitives import Map
from graphkiln.ir.tensor import Tensor, TensorLike, apply, elementwise
from graphkiln.ops.precision import accumulator, widened


def _formula(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    """A formula of several steps, which rounds to a 16-bit float only at its end."""
    wide = accumulator(x.dtype)
    return elementwise(lambda v: expr.cast(function(expr.cast(v, wide)), x.dtype), x)


def _by_sign(x: Expr, negative: Expr) -> Expr:
    return expr.where(call("lt", x, 0), negative, x)


def _clamp_unit(x: Expr) -> Expr:
    return call("min", call("max", x, 0), 1)


def combine_all(combine: Combine, operands: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: apply(combine, a, b), operands)


def average(operands: Sequence[Tensor]) -> Tensor:
    total = combine_all("add", [widened(x) for x in operands])
    return (total / len(operands)).astype(operands[0].dtype)


def where(condition: Tensor, a: TensorLike, b: TensorLike) -> Tensor:
    return apply("where", condition, a, b)


def clip(x: Tensor, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """Where the bounds cross, `high` wins."""
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def is_infinite(x: Tensor, negative: bool = True, positive: bool = True) -> Tensor:
    if negative != positive:
        return apply("eq", x, math.inf if positive else -math.inf)
    return elementwise(lambda v: call("and", call("isinf", v), positive), x)


_SIMPLE_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: call("sqrt", x),
    -0.5: lambda x: 1 / call("sqrt", x),
    -0.75: lambda x: 1 / (call("sqrt", x) * call("sqrt", call("sqrt", x))),
    -1: lambda x: 1 / x,
}


def _power_type(base: DType, exponent: DType) -> DType:
    if not is_float(base) and base != exponent:
        return FLOAT64 if is_float(exponent) else INT64
    return FLOAT64 if exponent == FLOAT64 else accumulator(base)


def _unsigned_ends(x: Expr) -> Expr:
    """Unlike a square root, `pow` takes -0 and minus infinity for their magnitudes."""
    return expr.where(call("or", call("eq", x, 0), call("isinf", x)), call("abs", x), x)


def _is_never_negative(x: Expr, depth: int = 12) -> bool:
    """True of a variance, whose `pow` must stay a plain one for a norm to be recognised."""
    match x:
        case expr.Const(value):
            return value > 0
        case expr.SizeValue(size):
            return sizes.at_most(0, size)
        case expr.Call("mul", (a, b)) if a is b:
            return True
        case expr.Load(tensor) if isinstance(tensor.op, Map):
            return depth > 0 and _is_never_negative(tensor.op.body, depth - 1)
        case expr.Call("add" | "mul" | "div") | expr.Fold() | expr.Cast() if is_float(x.dtype):
            return all(_is_never_negative(part, depth) for part in x.children)
    return False


def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """The result has the base's type, whatever the exponent's."""
    if not isinstance(exponent, Tensor):
        simple = _SIMPLE_POWERS.get(exponent) if is_float(base.dtype) or exponent > 1 else None
        return _formula(simple or (lambda x: call("pow", x, exponent)), base)
    known = known_array(exponent) if exponent.size == 1 else None
    if known is not None and is_float(base.dtype) and float(known.item()) in _SIMPLE_POWERS:
        shape = (1,) * (exponent.rank - base.rank) + base.shape
        if known.item() % 1 and not _is_never_negative(base[base.indices]):
            base = elementwise(_unsigned_ends, base)
        return power(base, float(known.item())).reshape(shape)
    common = _power_type(base.dtype, exponent.dtype)
    return apply("pow", base.astype(common), exponent.astype(common)).astype(base.dtype)


def relu(x: Tensor) -> Tensor:
    return apply("max", x, 0)


def leaky_relu(x: Tensor, slope: TensorLike) -> Tensor:
    if isinstance(slope, Tensor):
        return elementwise(lambda v, s: _by_sign(v, v * s), x, slope)
    return _formula(lambda v: _by_sign(v, v * slope), x)


def thresholded_relu(x: Tensor, threshold: float) -> Tensor:
    return _formula(lambda v: expr.where(call("lt", threshold, v), v, 0), x)


def elu(x: Tensor, alpha: float = 1.0, gamma: float = 1.0) -> Tensor:
    """With `gamma`, this is SELU."""
    return _formula(lambda v: _by_sign(v, call("expm1", v) * alpha) * gamma, x)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return _formula(lambda v: _by_sign(v, call("expm1", v / alpha) * alpha), x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return apply("gelu_tanh" if approximate else "gelu", x)


def hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return _formula(lambda v: _clamp_unit(v * slope + offset), x)


def hard_swish(x: Tensor) -> Tensor:
    return _formula(lambda v: v * _clamp_unit(v * (1 / 6) + 0.5), x)


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return _formula(lambda v: v * call("sigmoid", v * alpha), x)


def mish(x: Tensor) -> Tensor:
    return _formula(lambda v: v * call("tanh", call("softplus", v)), x)


def softsign(x: Tensor) -> Tensor:
    return _formula(lambda v: v / (call("abs", v) + 1), x)


def shrink(x: Tensor, threshold: float, bias: float) -> Tensor:
    """Zero where `|x| <= threshold`; elsewhere, `x` moved towards zero by `bias`."""

    def shrunk(v: Expr) -> Expr:
        above = expr.where(call("lt", threshold, v), v - bias, 0)
        return expr.where(call("lt", v, -threshold), v + bias, above)

    # The threshold and the bias may have fractions, even where the values do not.
    return _formula(shrunk, x if is_float(x.dtype) else x.astype(FLOAT64)).astype(x.dtype)
