"""Operators that make a tensor from sizes and positions."""

from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.ir import expr, sizes
from graphkiln.ir.dtypes import INT64, DType
from graphkiln.ir.expr import Expr, Number
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, tabulate
from graphkiln.ops.views import normalize_axis, replaced, require_shape


def full(shape: Sequence[Size], value: Number, dtype: DType) -> Tensor:
    return tabulate(require_shape(shape), lambda *_: expr.const(value, dtype))


def size_scalar(size: Size, dtype: DType = INT64) -> Tensor:
    return tabulate((), lambda: expr.size_value(size, dtype))


def arange(start: Size, limit: Size, step: int = 1, dtype: DType = INT64) -> Tensor:
    if step == 0:
        raise InputError("a range's step cannot be 0")
    span = limit - start if step > 0 else start - limit
    length = sizes.maximum(sizes.ceildiv(span, abs(step)), 0)
    return tabulate([length], lambda i: expr.size_value(start + i * step, dtype))


def eye(rows: Size, columns: Size, diagonal: int, dtype: DType) -> Tensor:
    return tabulate(
        (rows, columns), lambda i, j: expr.cast(expr.call("eq", j - i, diagonal), dtype)
    )


def triangle(x: Tensor, diagonal: Tensor, upper: bool) -> Tensor:
    """Zero each matrix on one side of a diagonal, which an int64 scalar gives."""
    if x.rank < 2:
        raise InputError(f"a triangle needs a matrix, but the shape is {x.shape}")

    def element(*at: Size) -> Expr:
        offset, limit = at[-1] - at[-2], diagonal[()]
        kept = expr.call("le", limit, offset) if upper else expr.call("le", offset, limit)
        return expr.where(kept, x[at], 0)

    return tabulate(x.shape, element)


def one_hot(indices: Tensor, depth: Size, off: Tensor, on: Tensor, axis: int = -1) -> Tensor:
    """Negative indices count from the end, and those out of range select nothing."""
    axis = normalize_axis(axis, indices.rank + 1)

    def element(*at: Size) -> Expr:
        index = expr.cast(indices[replaced(at, axis)], INT64)
        index = expr.where(expr.call("lt", index, 0), index + depth, index)
        return expr.where(expr.call("eq", index, at[axis]), on[()], off[()])

    return tabulate(require_shape((*indices.shape[:axis], depth, *indices.shape[axis:])), element)
