"""Operators that make a tensor from attributes, sizes and positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.errors import FormatError, InputError, UnsupportedError
from graphkiln.frontends.contract import Matrix
from graphkiln.frontends.onnx.arguments import (
    dtype_of,
    scalar_argument,
    size_argument,
    sizes_argument,
)
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir import dtypes, expr
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops.small_types import Coded, stored
from graphkiln.ops.views import require_shape


@converts("Constant")
def constant_(
    *,
    value: np.ndarray[Any, Any] | None = None,
    sparse_value: np.ndarray[Any, Any] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor | Coded:
    if value_string is not None or value_strings is not None:
        raise UnsupportedError("tensors of type string are not supported")
    given = [
        *(stored(x) for x in (value, sparse_value) if x is not None),
        *(constant(x, FLOAT32) for x in (value_float, value_floats) if x is not None),
        *(constant(x, INT64) for x in (value_int, value_ints) if x is not None),
    ]
    if len(given) != 1:
        raise FormatError(f"a constant needs one value, but has {len(given)}")
    return given[0]


@converts("ConstantOfShape", since=9)
def constant_of_shape(
    shape: Tensor, *, value: np.ndarray[Any, Any] | None = None
) -> Tensor | Coded:
    one = stored(np.zeros((), FLOAT32) if value is None else value.reshape(()))
    bits = one.codes if isinstance(one, Coded) else one
    filled = tabulate(require_shape(sizes_argument(shape)), lambda *_: bits[()])
    return Coded(filled, one.dtype) if isinstance(one, Coded) else filled


@converts("EyeLike", since=9)
def eye_like(x: Matrix, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@converts("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = constant(0, INT64) if k is None else scalar_argument(k, "k").astype(INT64)
    return ops.triangle(x, diagonal, bool(upper))


@converts("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = size_argument(depth, "depth")
    off, on = (x.reshape(()) for x in ops.split(values, 0, (1, 1)))
    return ops.one_hot(indices, classes, off, on, axis)


def _whole_number(scalar: Tensor) -> Size | None:
    """A scalar as a size, also where an exporter has cast that size to a float."""
    match known.known_elements(scalar):
        case [expr.Const(value)] if float(value).is_integer():
            return int(value)
        case [expr.SizeValue(size)]:
            return size
        case [expr.Cast(expr.SizeValue(size), dtype)] if dtype in (FLOAT32, FLOAT64):
            return size
    return None


@converts("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    start, limit, delta = (scalar_argument(x, "a range's bound") for x in (start, limit, delta))
    first, last, step = map(_whole_number, (start, limit, delta))
    if step == 0:
        raise InputError("a range's step cannot be 0")
    if first is not None and last is not None and isinstance(step, int):
        return ops.arange(first, last, step, dtype)
    working = INT64
    if dtypes.is_float(dtype):
        working = dtype_of(stash_type) if dtype.itemsize == 2 else dtype
    start, limit, delta = (x.astype(working) for x in (start, limit, delta))
    ops.require_all(apply("ne", delta, 0), "a range's step cannot be 0")
    (length,) = sizes_argument(_steps(start, limit, delta))
    return (start + ops.arange(0, length, 1, working) * delta).astype(dtype)


def _steps(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """A range's length. It is 0 for a step of 0 or a NaN, so that their own checks are reached."""
    if dtypes.is_float(delta.dtype):
        steps = apply("ceil", (limit - start).astype(FLOAT64) / delta.astype(FLOAT64))
        still = apply("eq", delta, 0)
        is_defined = apply("or", still, apply("eq", steps, steps))
        ops.require_all(is_defined, "a range's bounds and step give a length of NaN")
        return apply("where", still, 0, apply("max", steps, 0).astype(INT64))
    rising = apply("lt", 0, delta)
    low, high = apply("where", rising, start, limit), apply("where", rising, limit, start)
    # The distance between two int64 always fits in uint64.
    more = (high - low - 1).astype(UINT64) / apply("abs", delta).astype(UINT64)
    steps = apply("min", more, dtypes.highest(INT64) - 1).astype(INT64) + 1
    steps = apply("where", apply("lt", low, high), steps, 0)
    return apply("where", apply("eq", delta, 0), 0, steps)
