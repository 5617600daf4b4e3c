"""Operators that make a tensor from sizes and positions."""

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.common.arguments import ints_argument, size_argument
from graphkiln.frontends.common.contract import Matrices, Scalar, Vectors
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import real_dtype
from graphkiln.ir import expr, sizes
from graphkiln.ir.dtypes import INT64, is_float
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops.precision import widened
from graphkiln.ops.views import require_shape


@converts("Range")
def steps_between(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Floats are counted in their own type, so float32 has 3 steps of 0.1 below 0.3, not 4."""
    start, limit, delta = (ops.as_scalar(x, "a range's bound") for x in (start, limit, delta))
    rises, falls = apply("lt", 0, delta), apply("lt", delta, 0)
    wrong = (
        apply("and", rises, apply("lt", limit, start)),
        apply("and", falls, apply("lt", start, limit)),
    )
    ops.assert_all(apply("not", apply("or", *wrong)), "a range's step leads away from its limit")
    if not is_float(start.dtype):
        return ops.tensor_range(start, limit, delta)
    ops.require_all(apply("ne", delta, 0), "a range's step cannot be 0")
    count = widened(ops.where(apply("eq", delta, 0), 0, (limit - start) / delta))
    steps = ops.tensor_range(constant(0, count.dtype), count, constant(1, count.dtype))
    return (widened(start) + steps * widened(delta)).astype(start.dtype)


@converts("Fill", partwise=True)
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return ops.broadcast_to(ops.as_scalar(value, "value"), require_shape(ops.read_sizes(shape)))


@converts("Empty")
def empty(shape: Tensor, *, dtype: int, init: bool = False) -> Tensor:
    return ops.full(ops.read_sizes(shape), 0, real_dtype(dtype))


@converts("ZerosLike", partwise=True)
def zeros_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 0, x.dtype)


@converts("OnesLike")
def ones_like(x: Tensor) -> Tensor:
    return ops.full(x.shape, 1, x.dtype)


@converts("LinSpace")
def evenly_spaced(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    length = size_argument(count, "num")
    steps, last = ops.arange(0, length), sizes.maximum(length - 1, 1)
    values = start + steps.astype(start.dtype) * ((stop - start) / last)
    return ops.where(apply("eq", steps, last), stop, values)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Scalar, off: Scalar, *, axis: int = -1) -> Tensor:
    """A negative index selects nothing."""
    classes, indices = size_argument(depth, "depth"), indices.astype(INT64)
    return ops.one_hot(ops.where(apply("lt", indices, 0), classes, indices), classes, off, on, axis)


@converts("MatrixBandPart")
def band(x: Matrices, below: Scalar, above: Scalar) -> Tensor:
    """A negative count keeps that whole side."""
    rows, columns = x.shape[-2:]
    below, above = (n.astype(INT64) for n in (below, above))
    x = ops.triangle(x, -ops.where(apply("lt", below, 0), rows, below), upper=True)
    return ops.triangle(x, ops.where(apply("lt", above, 0), columns, above), upper=False)


def _offset(k: Tensor | None) -> int:
    offsets = {0} if k is None else set(ints_argument(k, "k"))
    if len(offsets) != 1:
        raise UnsupportedError("a band of several diagonals is not supported")
    return offsets.pop()


@converts("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonal(
    x: Matrices, values: Tensor, k: Tensor | None = None, *, align: str = ""
) -> Tensor:
    offset = _offset(k)

    def element(*at: Size) -> Expr:
        *batch, i, j = at
        value = values[*batch, i if offset >= 0 else j]
        return expr.guarded([j - i - offset, i + offset - j], value, x[at])

    *batch, rows, columns = x.shape
    length = sizes.minimum(rows + min(offset, 0), columns - max(offset, 0))
    values = ops.broadcast_to(values, (*batch, length))
    return tabulate(x.shape, element)


@converts("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(
    values: Vectors,
    k: Tensor | None = None,
    rows: Scalar | None = None,
    columns: Scalar | None = None,
    fill: Scalar | None = None,
    *,
    align: str = "",
) -> Tensor:
    *batch, length = values.shape
    offset = _offset(k)
    least = [length - min(offset, 0), length + max(offset, 0)]
    given = [-1 if n is None else ops.read_sizes(n)[0] for n in (rows, columns)]
    shape = [a if b == -1 else b for a, b in zip(least, given, strict=True)]
    if given == [-1, -1]:
        shape = [length + abs(offset)] * 2
    fill = fill or ops.full((), 0, values.dtype)
    return set_diagonal(ops.broadcast_to(fill, (*batch, *shape)), values, k)


@converts("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal(
    x: Matrices, k: Tensor | None = None, fill: Tensor | None = None, *, align: str = ""
) -> Tensor:
    *batch, rows, columns = x.shape
    down, right = max(-_offset(k), 0), max(_offset(k), 0)
    shape = require_shape((*batch, sizes.minimum(rows - down, columns - right)))
    return tabulate(shape, lambda *at: x[*at[:-1], at[-1] + down, at[-1] + right])


@converts("Diag")
def outer_diagonal(values: Tensor) -> Tensor:
    return diagonal_matrix(values.reshape([values.size])).reshape(values.shape * 2)


@converts("DiagPart")
def outer_diagonal_part(x: Tensor) -> Tensor:
    half = x.shape[: x.rank // 2]
    return diagonal(ops.reshape(x, [sizes.product(half)] * 2)).reshape(half)
