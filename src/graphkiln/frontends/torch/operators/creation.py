"""Operators that make a tensor, or copy one. Devices and memory formats mean nothing here."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch.registry import converts
from graphkiln.frontends.torch.translation import scalars
from graphkiln.frontends.torch.translation.values import Operand, Scalar, as_expr, as_tensor
from graphkiln.ir import expr, sizes
from graphkiln.ir.dtypes import BOOL, FLOAT64, INT64, DType, is_float
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size, Sym
from graphkiln.ir.tensor import Tensor, elementwise, tabulate
from graphkiln.ops import precision
from graphkiln.ops.views import require_shape

converts("alias clone detach lift_fresh_copy")(lambda x: x)
converts("scalar_tensor")(lambda value, *, dtype: as_tensor(value, dtype))
converts("_local_scalar_dense")(lambda x: scalars.item(x))


@converts("_to_copy")
@converts(torch.ops.prims.convert_element_type.default)
def convert(x: Operand, *, dtype: DType) -> Tensor:
    return precision.cast(x, dtype) if isinstance(x, Tensor) else as_tensor(x, dtype)


@converts("full")
def full(shape: Sequence[Size], value: Scalar, *, dtype: DType) -> Tensor:
    return tabulate(require_shape(shape), lambda *_: as_expr(value, dtype))


@converts("empty.memory_format empty_permuted empty_strided")
def empty(shape: Sequence[Size], *, dtype: DType) -> Tensor:
    return full(shape, 0, dtype=dtype)


@converts("new_empty_strided")
def new_empty(_: Tensor, shape: Sequence[Size], *, dtype: DType) -> Tensor:
    return full(shape, 0, dtype=dtype)


@converts("copy fill.Scalar fill.Tensor full_like")
def fill(x: Tensor, value: Operand, *, dtype: DType) -> Tensor:
    return ops.broadcast_to(convert(value, dtype=dtype), x.shape)


@converts("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar, *, dtype: DType) -> Tensor:
    if isinstance(step, int) and not any(map(scalars.is_real, (start, end))):
        return ops.arange(scalars.as_size(start), scalars.as_size(end), step, dtype)
    first, last, stride = (as_expr(x, FLOAT64) for x in (start, end, step))
    if dtype == INT64 and not any(isinstance(x, Expr | Sym) for x in (start, end, step)):
        # PyTorch truncates the bounds before it counts.
        first, last, stride = (expr.call("trunc", x) for x in (first, last, stride))
    count = scalars.as_size(scalars.FUNCTIONS[math.ceil]((last - first) / stride))
    if not is_float(dtype):
        first, stride = expr.cast(first, INT64), expr.cast(stride, INT64)
    return tabulate([sizes.maximum(count, 0)], lambda i: first + stride * i)


def _triangle_positions(upper: bool, rows: Size, columns: Size, diagonal: int) -> Tensor:
    ones = ops.full([rows, columns], True, BOOL)
    return ops.nonzero(ops.triangle(ones, as_tensor(diagonal, INT64), upper))


converts("triu_indices")(partial(_triangle_positions, True))
converts("tril_indices")(partial(_triangle_positions, False))


@converts("view.dtype")
def reinterpret(x: Tensor, *, dtype: DType) -> Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} cannot be viewed as {dtype}, which has another width")
    return elementwise(lambda value: expr.bit_cast(value, dtype), x)
