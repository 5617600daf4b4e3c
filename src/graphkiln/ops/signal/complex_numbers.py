"""Complex numbers, as two real tensors of one shape and type."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir.sizes import Shape
from graphkiln.ir.tensor import Tensor, apply, elementwise
from graphkiln.ops import special
from graphkiln.ops.creation import full
from graphkiln.ops.views import expand, split, squeeze, stack


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imaginary: Tensor

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def each(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))


def as_complex(x: Tensor | Complex) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, full(x.shape, 0, x.dtype))


def from_parts(real: Tensor, imaginary: Tensor) -> Complex:
    """The parts are broadcast against each other."""
    return Complex(expand(real, imaginary.shape), expand(imaginary, real.shape))


def from_pairs(x: Tensor) -> Complex:
    """From a last axis of 2, which holds the real and the imaginary part."""
    return Complex(*(squeeze(part, [-1]) for part in split(x, -1, [1, 1])))


def to_pairs(x: Complex) -> Tensor:
    return stack([x.real, x.imaginary], -1)


def polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * apply("cos", angle), length * apply("sin", angle))


def magnitude(x: Complex) -> Tensor:
    return elementwise(special.hypotenuse, x.real, x.imaginary)


def angle(x: Complex) -> Tensor:
    return elementwise(special.arc_tangent, x.imaginary, x.real)


def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imaginary)


def exp(x: Complex) -> Complex:
    return polar(apply("exp", x.real), x.imaginary)


def multiply(a: Complex, b: Complex) -> Complex:
    real = a.real * b.real - a.imaginary * b.imaginary
    return Complex(real, a.real * b.imaginary + a.imaginary * b.real)


def divide(a: Complex, b: Complex) -> Complex:
    """Divides by the magnitude twice, because its square could overflow."""
    length = magnitude(b)
    rotated = multiply(a, conjugate(b).each(lambda part: part / length))
    return rotated.each(lambda part: part / length)
