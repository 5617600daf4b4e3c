"""The storage types of at most 8 bits that no kernel computes in: float8, float4, int4 and so on.

A tensor of such a type is held as one uint8 code for each element, as `ml_dtypes` holds it.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from graphkiln.ir import build, dtypes, expr
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from graphkiln.ir.tensor import Tensor, apply, constant, elementwise

Array: TypeAlias = np.ndarray[Any, Any]
Rounding = Literal["up", "down", "nearest"]

_INTEGERS = tuple(map(np.dtype, (ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4)))
_POWERS_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
_FLOAT_NAMES = """
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float6_e2m3fn float6_e3m2fn
    float4_e2m1fn
"""
_FLOATS = tuple(np.dtype(getattr(ml_dtypes, name)) for name in _FLOAT_NAMES.split())
SMALL_TYPES: tuple[DType, ...] = (*_INTEGERS, *_FLOATS, _POWERS_OF_TWO)


@dataclass(frozen=True)
class SmallTypeTensor:
    codes: Tensor
    dtype: DType


def stored(array: Array) -> Tensor | SmallTypeTensor:
    """A constant of any type."""
    if array.dtype in SMALL_TYPES:
        return SmallTypeTensor(constant(array.view(UINT8)), array.dtype)
    return constant(array)


def is_whole(dtype: DType) -> bool:
    return dtype in _INTEGERS or dtypes.is_integer(dtype)


def bit_count(dtype: DType) -> int:
    if dtype not in SMALL_TYPES:
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if dtype in _INTEGERS else ml_dtypes.finfo)(dtype).bits)


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of any integer type."""
    count = 2 ** bit_count(dtype)
    low = 0 if dtype.name.startswith("uint") else -count // 2
    return low, low + count - 1


def _values(dtype: DType) -> Array:
    """What each of the 256 codes stands for."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)


def _looked_up(table: Array, codes: Tensor) -> Tensor:
    entries = constant(table)
    return elementwise(lambda code: entries[build.clamped_index(code, table.size)], codes)


def decode(x: Tensor | SmallTypeTensor) -> Tensor:
    """The same numbers, as int8 or float32. An ordinary tensor stays as it is."""
    if isinstance(x, Tensor):
        return x
    if x.dtype not in _INTEGERS:
        return _looked_up(_values(x.dtype), x.codes)
    sign_bit = -integer_range(x.dtype)[0]
    bits = apply("and", x.codes, 2 ** bit_count(x.dtype) - 1).astype(INT8)
    return apply("xor", bits, sign_bit) - sign_bit


def encode(
    x: Tensor, dtype: DType, saturate: bool = True, rounding: Rounding = "up"
) -> Tensor | SmallTypeTensor:
    """Cast to any type. `saturate` concerns the 8-bit floats, and `rounding` float8_e8m0 alone."""
    if dtype not in SMALL_TYPES:
        return x.astype(dtype)
    if dtype in _INTEGERS:
        whole = _truncated(x, dtype) if dtypes.is_float(x.dtype) else x
        return SmallTypeTensor(apply("and", whole.astype(UINT8), 2 ** bit_count(dtype) - 1), dtype)
    if dtype == _POWERS_OF_TWO:
        return SmallTypeTensor(_exponent_codes(x.astype(FLOAT64), saturate, rounding), dtype)
    return SmallTypeTensor(
        _float_codes(x if x.dtype == FLOAT64 else x.astype(FLOAT32), dtype, saturate), dtype
    )


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """ONNX leaves a float out of range undefined. As in `ml_dtypes`, it gives 0."""
    whole, (low, high) = x.astype(INT32), integer_range(dtype)
    inside = apply("and", apply("le", low, whole), apply("le", whole, high))
    return apply("where", inside, whole, 0)


def _count_reached(thresholds: Array, x: Tensor) -> Tensor:
    """How many of the rising thresholds are at most `x`, by bisection."""
    steps = thresholds.size.bit_length()
    table = np.full(2**steps, np.nan, x.dtype)
    table[1 : thresholds.size + 1] = thresholds
    count = elementwise(lambda _: expr.const(0, INT32), x)
    for step in reversed(range(steps)):
        further = count + 2**step
        count = apply("where", apply("le", _looked_up(table, further), x), further, count)
    return count


def _float_codes(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    sign_bit = 2 ** (bit_count(dtype) - 1)
    values = _values(dtype)[: 2 * sign_bit].astype(x.dtype)
    finite = values[:sign_bit][np.isfinite(values[:sign_bit])]
    invalid = np.flatnonzero(np.isnan(values))
    # The code after the largest is infinity or NaN, and is rounded to like any other.
    overflows = not saturate and invalid.size > 0
    ladder = np.append(finite, 2 * finite[-1] - finite[-2]) if overflows else finite
    halfway = (ladder[:-1] + ladder[1:]) / 2
    # A tie goes to the even code.
    halfway[::2] = np.nextafter(halfway[::2], np.inf)
    code = _count_reached(halfway, apply("abs", x))
    negative = apply("or", apply("lt", x, 0), apply("lt", 1 / x, 0))
    if np.isnan(values[sign_bit]):
        negative = apply("and", negative, apply("ne", code, 0))
    code = apply("where", negative, apply("or", code, sign_bit), code)
    not_a_number = int(invalid[0]) if invalid.size else sign_bit
    return apply("where", apply("isnan", x), not_a_number, code).astype(UINT8)


def _exponent_codes(x: Tensor, saturate: bool, rounding: Rounding) -> Tensor:
    *powers, _ = _values(_POWERS_OF_TWO).astype(FLOAT64)
    lower = np.array(powers[:-1])
    thresholds = {"up": np.nextafter(lower, np.inf), "nearest": 1.5 * lower, "down": 2 * lower}
    invalid = apply("isnan", x)
    if not saturate:
        outside = apply("or", apply("lt", x, powers[0]), apply("lt", powers[-1], x))
        invalid = apply("or", invalid, outside)
    code = _count_reached(thresholds[rounding], x)
    return apply("where", invalid, len(powers), code).astype(UINT8)
