"""Between PyTorch's tensors and NumPy's arrays, without a copy."""

from typing import Any

import torch

from graphkiln.errors import UnsupportedError
from graphkiln.ir import dtypes
from graphkiln.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT16, INT64, DType
from graphkiln.runtime.feeds import Array

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_PARTS = {torch.complex64: FLOAT32, torch.complex128: FLOAT64}


def dtype_of(value: Any) -> DType:
    """The type of a tensor or a number, real or traced. A complex tensor has that of its parts."""
    if isinstance(value, torch.Tensor):
        if (dtype := (_DTYPES | _PARTS).get(value.dtype)) is None:
            raise UnsupportedError(f"the type {value.dtype} is not supported")
        return dtype
    if isinstance(value, bool | torch.SymBool):
        return BOOL
    return INT64 if isinstance(value, int | torch.SymInt) else FLOAT64


def to_array(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.detach().view(torch.int16)).view(BFLOAT16)
    array: Array = tensor.numpy(force=True)
    return array


def from_array(array: Array) -> Any:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(INT16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def formula_of(size: Any) -> Any:
    """A traced size as an int or a SymPy expression. Comparing the size itself adds a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_number else formula


def memory_order(traced: Any) -> list[int]:
    """A traced tensor's axes, by falling stride in the example."""
    strides = [x.node.hint if isinstance(x, torch.SymInt) else x for x in traced.stride()]
    order = list(range(traced.ndim))
    if None in strides:
        return order
    # The stride of an axis that is broadcast, or has one element, says nothing.
    moved = [k for k in order if strides[k] != 0 and formula_of(traced.shape[k]) != 1]
    for place, axis in zip(moved, sorted(moved, key=lambda k: -strides[k]), strict=True):
        order[place] = axis
    return order
