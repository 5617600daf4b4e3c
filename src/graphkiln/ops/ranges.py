"""A range whose start, limit and step are tensors, which may depend on data."""

from graphkiln.errors import InputError
from graphkiln.ir import dtypes, expr
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.creation import arange
from graphkiln.ops.precision import accumulator
from graphkiln.ops.run_time import read_sizes, require_all
from graphkiln.ops.views import as_scalar


def tensor_range(
    start: Tensor, limit: Tensor, delta: Tensor, compute_dtype: DType | None = None
) -> Tensor:
    """Floats are computed in `compute_dtype`: by default their own type, and at least float32."""
    dtype = start.dtype
    start, limit, delta = (as_scalar(x, "a range's bound") for x in (start, limit, delta))
    first, last, step = map(_whole_number, (start, limit, delta))
    if step == 0:
        raise InputError("a range's step cannot be 0")
    if first is not None and last is not None and isinstance(step, int):
        return arange(first, last, step, dtype)
    working = INT64
    if dtypes.is_float(dtype):
        working = accumulator(dtype) if compute_dtype is None else compute_dtype
    start, limit, delta = (x.astype(working) for x in (start, limit, delta))
    require_all(apply("ne", delta, 0), "a range's step cannot be 0")
    (length,) = read_sizes(_length(start, limit, delta))
    return (start + arange(0, length, 1, working) * delta).astype(dtype)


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


def _length(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """A range's length. It is 0 for a step of 0 or a NaN, so that their own checks are reached."""
    if dtypes.is_float(delta.dtype):
        steps = apply("ceil", (limit - start).astype(FLOAT64) / delta.astype(FLOAT64))
        still = apply("eq", delta, 0)
        is_defined = apply("or", still, apply("eq", steps, steps))
        require_all(is_defined, "a range's bounds and step give a length of NaN")
        return apply("where", still, 0, apply("max", steps, 0).astype(INT64))
    rising = apply("lt", 0, delta)
    low, high = apply("where", rising, start, limit), apply("where", rising, limit, start)
    # The distance between two int64 always fits in uint64.
    more = (high - low - 1).astype(UINT64) / apply("abs", delta).astype(UINT64)
    steps = apply("min", more, dtypes.highest(INT64) - 1).astype(INT64) + 1
    steps = apply("where", apply("lt", low, high), steps, 0)
    return apply("where", apply("eq", delta, 0), 0, steps)
