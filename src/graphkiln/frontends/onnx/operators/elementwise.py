"""ONNX's arithmetic, logic, casts and activations."""

from collections.abc import Callable

from graphkiln import ops
from graphkiln.frontends.common.arguments import choice
from graphkiln.frontends.onnx.reading.element_types import dtype_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops import precision

_UNARY = """
    Abs Neg Sign Not IsNaN Floor Ceil Round Sqrt Exp Expm1 Log Log1p Erf Sigmoid Softplus Sin Cos
    Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh
"""
_BINARY = {
    **{operator: operator.lower() for operator in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    def convert(x: Tensor) -> Tensor:
        return apply(name, x)

    return convert


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def convert(a: Tensor, b: Tensor) -> Tensor:
        return apply(name, a, b)

    return convert


for _operator in _UNARY.split():
    converts(_operator)(_unary(_operator.lower()))
for _operator, _name in _BINARY.items():
    converts(_operator)(_binary(_name))
converts("BitwiseNot")(_unary("not"))
converts("Relu")(ops.relu)
converts("HardSwish")(ops.hard_swish)
converts("Mish")(ops.mish)
converts("Softsign")(ops.softsign)


@converts("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return apply("lt", b, a)


@converts("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return apply("le", b, a)


@converts("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@converts("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    return ops.power(base, exponent)


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return apply("fmod" if fmod else "mod", a, b)


@converts("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return apply(choice("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, amount)


@converts("Sum")
def sum_all(first: Tensor, *others: Tensor) -> Tensor:
    return ops.combine_all("add", [first, *others])


@converts("Max")
def max_all(first: Tensor, *others: Tensor) -> Tensor:
    return ops.combine_all("max", [first, *others])


@converts("Min")
def min_all(first: Tensor, *others: Tensor) -> Tensor:
    return ops.combine_all("min", [first, *others])


@converts("Mean")
def mean_all(first: Tensor, *others: Tensor) -> Tensor:
    return ops.average([first, *others])


@converts("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a, b)


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ops.is_infinite(x, bool(detect_negative), bool(detect_positive))


@converts("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only the 8-bit floats, which `dtype_of` refuses."""
    return precision.cast(x, dtype_of(to))


@converts("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return precision.cast(x, like.dtype)


@converts("Clip")
def clip_to_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return ops.clip(x, min, max)


@converts("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return ops.clip(x, low and ops.as_scalar(low, "min"), high and ops.as_scalar(high, "max"))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@converts("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.leaky_relu(x, slope)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.thresholded_relu(x, alpha)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768, gamma: float = 1.0507010221481) -> Tensor:
    return ops.elu(x, alpha, gamma)


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.celu(x, alpha)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, choice("approximate", approximate, {"none": False, "tanh": True}))


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.swish(x, alpha)


@converts("Shrink")
def shrink(x: Tensor, *, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    return ops.shrink(x, lambd, bias)
