"""The types in which operators compute, where a tensor's own has too few bits."""

from graphkiln.ir import expr
from graphkiln.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    DType,
    is_float,
    is_integer,
    is_signed,
)
from graphkiln.ir.primitives import Map
from graphkiln.ir.tensor import Tensor, apply


def accumulator(dtype: DType) -> DType:
    """The type for sums and products of `dtype`: one of the same kind, with at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    if is_integer(dtype):
        return INT32 if is_signed(dtype) else UINT32
    return FLOAT32 if is_float(dtype) else dtype


def widened(x: Tensor) -> Tensor:
    return x.astype(accumulator(x.dtype))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """A source model's own cast. Unlike `astype`, it rounds to a 16-bit float on every target."""
    if not is_float(dtype) or dtype.itemsize > 2:
        return x.astype(dtype)
    return Tensor(Map(expr.cast(x[x.indices], dtype), is_cast=True), x.shape, dtype)


def as_factor(x: Tensor) -> Tensor:
    """An operand for `Matmul` or `Conv`. Signed products wrap to the same bits as unsigned ones."""
    if is_float(x.dtype):
        return widened(x)
    return x.astype(INT32 if x.dtype.itemsize <= 4 else INT64)


def real_type(dtype: DType) -> DType:
    """A float type that holds the values of `dtype`."""
    return FLOAT32 if dtype.itemsize < 4 or dtype == FLOAT32 else FLOAT64


def rounded_to(x: Tensor, dtype: DType) -> Tensor:
    return (apply("round", x) if is_float(x.dtype) and not is_float(dtype) else x).astype(dtype)
