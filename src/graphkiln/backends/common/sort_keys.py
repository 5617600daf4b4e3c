"""Signed integers that order as values of any type do, so that kernels sort only those."""

from graphkiln.ir import dtypes, expr
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.ir.expr import Expr, call


def sort_key(value: Expr, descending: bool) -> Expr:
    """The smallest key comes first. NaN is the largest value, and the two zeros are equal."""
    dtype = value.dtype
    signed = INT64 if dtype.itemsize == 8 else INT32
    if dtypes.is_float(dtype):
        value = value if signed == INT64 else expr.cast(value, FLOAT32)
        bits, highest = expr.bit_cast(value, signed), dtypes.highest(signed)
        magnitude = call("and", bits, highest)
        key = expr.where(call("lt", bits, 0), -magnitude, magnitude)
        key = expr.where(call("isnan", value), highest, key)
    else:
        key = expr.cast(value, signed)
        if dtype.itemsize >= 4 and not dtypes.is_signed(dtype):
            key = call("xor", key, dtypes.lowest(signed))
    return call("not", key) if descending else key
