"""ATen's operators on complex numbers: enough for spectrograms and rotary embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln import ops
from graphkiln.frontends.torch.registry import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Call,
    Function,
    converts,
    operators,
)
from graphkiln.frontends.torch.translation.values import as_tensor
from graphkiln.ir import sizes
from graphkiln.ir.dtypes import BOOL, DType
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.signal import complex_numbers
from graphkiln.ops.signal.complex_numbers import Complex, from_pairs, to_pairs
from graphkiln.ops.views import replaced

# These only move elements, so they treat both parts alike.
_MOVES = """
    _unsafe_view alias cat clone detach diagonal expand flip gather index.Tensor index_select
    lift_fresh_copy permute repeat select.int select_scatter slice.Tensor slice_scatter
    split_with_sizes squeeze.dims sum sum.dim_IntList mean mean.dim unfold unsqueeze view neg
"""


def _converts(targets: Any, overloads: str = "default") -> Callable[[Function], Function]:
    return converts(targets, overloads, COMPLEX_CONVERTERS)


def _as_complex(value: Any, dtype: DType) -> Complex:
    if isinstance(value, Complex):
        return value.each(lambda part: part.astype(dtype))
    if isinstance(value, complex):
        return Complex(as_tensor(value.real, dtype), as_tensor(value.imag, dtype))
    return complex_numbers.as_complex(as_tensor(value, dtype))


def _part(value: Any, name: str, dtype: DType) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(x, Complex) for x in value):
        return [getattr(_as_complex(x, dtype), name) for x in value]
    return getattr(value, name) if isinstance(value, Complex) else value


def _move(*arguments: Any, call: Call, dtype: DType) -> Complex | list[Complex]:
    first = arguments[0]
    given = [
        first if isinstance(first, list | tuple) else _as_complex(first, dtype),
        *arguments[1:],
    ]
    real, imaginary = (
        CONVERTERS[call.node.target]([_part(x, name, dtype) for x in given], call)
        for name in ("real", "imaginary")
    )
    return (
        list(map(Complex, real, imaginary)) if isinstance(real, list) else Complex(real, imaginary)
    )


for _target in operators(_MOVES):
    _converts(_target)(_move)


_converts("complex")(complex_numbers.from_parts)
_converts("polar")(complex_numbers.polar)
_converts("view_as_real")(to_pairs)
_converts("view_as_complex")(from_pairs)
_converts("sym_size.int")(lambda x, axis: x.shape[axis])
_converts("_conj _conj_physical conj_physical")(complex_numbers.conjugate)
_converts("exp")(complex_numbers.exp)
_converts("abs")(complex_numbers.magnitude)
_converts("angle")(complex_numbers.angle)


@_converts("constant_pad_nd")
def pad(x: Complex, amounts: Sequence[Size], value: complex, *, call: Call) -> Complex:
    pairs = ((x.real, value.real), (x.imaginary, value.imag))
    return Complex(*(CONVERTERS[call.node.target]([y, amounts, fill], call) for y, fill in pairs))


@_converts("_to_copy")
def cast(x: Any, *, call: Call, dtype: DType) -> Complex | Tensor:
    value = _as_complex(x, dtype)
    if call.node.meta["val"].is_complex():
        return value
    return apply("or", value.real, value.imaginary) if dtype == BOOL else value.real


@_converts("mul", "Tensor Scalar")
def multiply(left: Any, right: Any, *, dtype: DType) -> Complex:
    a, b = _as_complex(left, dtype), _as_complex(right, dtype)
    for value, factor, given in ((a, b, right), (b, a, left)):
        if not isinstance(given, Complex | complex):
            return Complex(value.real * factor.real, value.imaginary * factor.real)
    return complex_numbers.multiply(a, b)


@_converts("div", "Tensor Scalar")
def divide(left: Any, right: Any, *, dtype: DType) -> Complex:
    b = _as_complex(right, dtype)
    if not isinstance(right, Complex | complex):
        return _as_complex(left, dtype).each(lambda part: part / b.real)
    return complex_numbers.divide(_as_complex(left, dtype), b)


@_converts("add", "Tensor Scalar")
def add(left: Any, right: Any, alpha: Any, *, dtype: DType) -> Complex:
    a, b = _as_complex(left, dtype), multiply(_as_complex(right, dtype), alpha, dtype=dtype)
    return Complex(a.real + b.real, a.imaginary + b.imaginary)


_converts("sub", "Tensor Scalar")(lambda a, b, alpha, *, dtype: add(a, b, -alpha, dtype=dtype))


def _normalised(x: Tensor, lengths: Sequence[Size], mode: int, inverse: bool) -> Tensor:
    """PyTorch's modes divide by 1, the root of the count, or the count. An inverse `dft` has
    already divided by the count."""
    exponent = int(inverse) - mode / 2
    return x * ops.power(as_tensor(sizes.product(lengths), x.dtype), exponent) if exponent else x


@_converts("_fft_c2c")
def transform(x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    parts = to_pairs(x)
    for axis in axes:
        parts = ops.dft(parts, axis, None, not forward, one_sided=False)
    return from_pairs(_normalised(parts, [x.shape[axis] for axis in axes], mode, not forward))


@_converts("_fft_r2c")
def transform_real(x: Tensor, axes: Sequence[int], mode: int, one_sided: bool) -> Complex:
    parts = ops.dft(ops.unsqueeze(x, [-1]), axes[-1], None, False, one_sided)
    parts = _normalised(parts, [x.shape[axes[-1]]], mode, inverse=False)
    return transform(from_pairs(parts), axes[:-1], mode, forward=True)


@_converts("_fft_c2r")
def transform_to_real(x: Complex, axes: Sequence[int], mode: int, length: Size) -> Tensor:
    parts = to_pairs(transform(x, axes[:-1], mode, forward=False))
    signal = ops.dft(parts, axes[-1], length, inverse=True, one_sided=True)
    return _normalised(signal, [length], mode, inverse=True).reshape(
        replaced(x.shape, axes[-1], length)
    )
