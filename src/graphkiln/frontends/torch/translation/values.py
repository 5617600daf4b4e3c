"""What a node's result can be: a tensor, a complex one, a number, or a list of those.

A number is a Python one, a size, or an `Expr` where it is computed while the model runs. A truth
about sizes is itself a size, 0 or 1, so that it can be checked on entry.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch.tensors import TORCH_DTYPES, dtype_of, to_array
from graphkiln.ir import expr
from graphkiln.ir.dtypes import BOOL, DType, is_float
from graphkiln.ir.expr import Expr, Number
from graphkiln.ir.sizes import Sym
from graphkiln.ir.tensor import Tensor, constant, elementwise
from graphkiln.ops.signal.complex_numbers import Complex

Scalar: TypeAlias = Number | Sym | Expr
Operand: TypeAlias = Tensor | Scalar


def stored(weight: Any) -> Tensor | Complex:
    if weight.is_meta or isinstance(weight, torch._subclasses.FakeTensor):
        raise UnsupportedError("it is on the meta device, and has no values. Load the weights")
    if weight.layout != torch.strided or torch._C._dispatch_keys(weight).has("Python"):
        raise UnsupportedError("it is sparse, or of a tensor subclass. Make it a plain tensor")
    dtype_of(weight)
    array = to_array(weight)
    if weight.is_complex():
        return Complex(constant(array.real), constant(array.imag))
    return constant(array)


def as_expr(value: Scalar, dtype: DType) -> Expr:
    if isinstance(value, Expr):
        return expr.cast(value, dtype)
    if isinstance(value, complex):
        raise UnsupportedError("it does not take complex numbers")
    return expr.size_value(value, dtype) if isinstance(value, Sym) else expr.const(value, dtype)


def pointwise(formula: Callable[..., Expr], dtype: DType, *operands: Operand) -> Tensor:
    """A formula over operands that broadcast, and are all cast to one type."""
    given: Any = operands
    return elementwise(lambda *xs: formula(*(as_expr(x, dtype) for x in xs)), *given)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, Tensor):
        return value.astype(dtype)
    return pointwise(lambda x: x, dtype, value)


def promoted(a: Operand, b: Operand) -> DType:
    """The type in which PyTorch compares two operands."""

    def stand_in(x: Operand) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([0] * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype])
        if isinstance(x, Expr):
            return 0.0 if is_float(x.dtype) else False if x.dtype == BOOL else 0
        return 0 if isinstance(x, Sym) else x

    return dtype_of(torch.empty(0, dtype=torch.result_type(stand_in(a), stand_in(b))))


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar stand for a vector of one, wherever an axis is named."""
    return x if x.rank else x.reshape([1])
