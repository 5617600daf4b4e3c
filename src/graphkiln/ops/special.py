"""Scalar formulas whose signs, zeros and tails need care."""

import functools
import math

import numpy as np

from graphkiln.ir import expr
from graphkiln.ir.dtypes import FLOAT64, is_float, is_signed
from graphkiln.ir.expr import Expr, call, where

# From here on `1 - erf` has lost the digits of a float32, and a continued fraction has them.
_ERFC_TAIL = 3.0
_ERFC_STEPS = 24


def sign_bit(x: Expr) -> Expr:
    if not is_float(x.dtype):
        return call("lt", x, 0)
    return call("lt", expr.bit_cast(x, np.dtype(f"i{x.dtype.itemsize}")), 0)


def copy_sign(x: Expr, sign: Expr) -> Expr:
    return where(sign_bit(sign), -call("abs", x), call("abs", x))


def truncate_divide(a: Expr, b: Expr) -> Expr:
    return call("trunc", a / b) if is_float(a.dtype) else a / b


def floor_divide(a: Expr, b: Expr) -> Expr:
    """As in Python. The floor of a rounded quotient could be too high by one."""
    if not is_signed(a.dtype):
        return a / b
    rest = call("fmod", a, b)
    opposed = where(call("lt", b, 0), call("lt", 0, rest), call("lt", rest, 0))
    if not is_float(a.dtype):
        return a / b - expr.cast(opposed, a.dtype)
    whole = call("round", (a - rest) / b)
    return where(call("eq", b, 0), a / b, whole - expr.cast(opposed, a.dtype))


def arc_tangent(y: Expr, x: Expr) -> Expr:
    """The angle of the point (x, y), from -pi to pi."""
    width, height = call("abs", x), call("abs", y)
    # Two zeros or two infinities have no quotient.
    angle = call("atan", where(call("eq", width, height), call("sign", height), height / width))
    return copy_sign(where(sign_bit(x), math.pi - angle, angle), y)


def hypotenuse(a: Expr, b: Expr) -> Expr:
    """Without the squares, which could overflow."""
    long, short = (call(pick, call("abs", a), call("abs", b)) for pick in ("max", "min"))
    ratio = where(call("eq", long, 0), 0, short / long)
    endless = call("or", call("isinf", a), call("isinf", b))
    return where(endless, math.inf, long * call("sqrt", 1 + ratio * ratio))


def erf_complement(x: Expr) -> Expr:
    wide = expr.cast(x, FLOAT64)
    fraction = functools.reduce(lambda f, k: wide + k / 2 / f, range(_ERFC_STEPS, 0, -1), wide)
    tail = call("exp", -wide * wide) / (fraction * math.sqrt(math.pi))
    return expr.cast(where(call("lt", wide, _ERFC_TAIL), 1 - call("erf", wide), tail), x.dtype)
