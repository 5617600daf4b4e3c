"""The types in which operators compute, where a tensor's own is too narrow."""

from graphkiln.ir.dtypes import FLOAT32, INT32, UINT32, DType, is_float, is_integer, is_signed
from graphkiln.ir.tensor import Tensor


def accumulator(dtype: DType) -> DType:
    """The type for sums and products of `dtype`: one of the same kind, with at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    if is_integer(dtype):
        return INT32 if is_signed(dtype) else UINT32
    return FLOAT32 if is_float(dtype) else dtype


def widened(x: Tensor) -> Tensor:
    return x.astype(accumulator(x.dtype))
