"""The element types of tensors, and what a cast between them means."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_SIGNED = (INT8, INT16, INT32, INT64)
_UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
_FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
ALL: tuple[DType, ...] = (BOOL, *_SIGNED, *_UNSIGNED, *_FLOATS)


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    """Whether `dtype` is a signed or unsigned integer; bool is neither."""
    return dtype.kind in "iu"


def is_signed(dtype: DType) -> bool:
    """Whether `dtype` holds negative values: the signed integers and the floats."""
    return dtype.kind == "i" or is_float(dtype)


def short_name(dtype: DType) -> str:
    """The name in graph dumps and generated C, such as "bool", "u8" or "f32"."""
    if dtype == BOOL:
        return "bool"
    if dtype == BFLOAT16:
        return "bf16"
    return f"{dtype.kind}{8 * dtype.itemsize}"


def lowest(dtype: DType) -> int | float:
    """The identity of `max`."""
    if is_float(dtype):
        return -math.inf
    return False if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> int | float:
    """The identity of `min`."""
    if is_float(dtype):
        return math.inf
    return True if dtype == BOOL else np.iinfo(dtype).max


def convert(array: ArrayLike, dtype: DType) -> NDArray[Any]:
    """Cast as generated code does.

    A float becomes an integer by truncation, saturating, with NaN as 0. Integers wrap when they
    narrow. Anything but zero is true. The 16-bit floats are reached through float32.
    """
    values = np.asarray(array)
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if values.dtype in (FLOAT16, BFLOAT16) or dtype in (FLOAT16, BFLOAT16):
            values = values.astype(FLOAT32)
        if is_float(values.dtype) and is_integer(dtype):
            return _truncate(values, dtype)
        return values.astype(dtype)


def _truncate(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    low, high = lowest(dtype), highest(dtype)
    # `high` itself may not be a float, but `high + 1`, a power of two, is.
    too_high = values >= float(high + 1)
    inside = np.where(np.isnan(values) | too_high, 0, np.maximum(values, float(low)))
    return np.where(too_high, dtype.type(high), inside.astype(dtype))
