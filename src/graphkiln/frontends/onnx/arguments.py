"""Read the inputs that ONNX passes as tensors but that are really sizes, axes or settings."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args

import numpy as np
from onnx import TensorProto, helper

from graphkiln import ops
from graphkiln.errors import FormatError, InputError, UnsupportedError
from graphkiln.ir import dtypes, limits, sizes
from graphkiln.ir.dtypes import DType
from graphkiln.ir.eval import known
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.small_types import SMALL_TYPES

T = TypeVar("T")


def sizes_argument(tensor: Tensor, low: int = 0, high: int = sizes.MAX_AXIS) -> list[Size]:
    """The elements as sizes. Those that depend on data are read at run time, within the bounds."""
    return ops.read_sizes(tensor, low, high)


def size_argument(tensor: Tensor, what: str) -> Size:
    return sizes_argument(scalar_argument(tensor, what))[0]


def array_argument(tensor: Tensor, what: str) -> np.ndarray[Any, Any]:
    array = known.known_array(tensor)
    if array is None:
        raise undecided(
            f"'{what}' must be known at compile time, but depends on the model's inputs. "
            "Make it a constant, or fix the sizes that it comes from with `shapes`",
            tensor,
        )
    return array


def ints_argument(tensor: Tensor, what: str) -> list[int]:
    array = array_argument(tensor, what)
    limits.require_within(array.size, limits.MOST_ITEMS, f"values in '{what}'")
    return [int(value) for value in array.flat]


def scalar_argument(tensor: Tensor, what: str) -> Tensor:
    """A tensor of one element, whatever its rank, as one of rank 0."""
    if tensor.size != 1:
        raise InputError(f"'{what}' must hold one value, but has the shape {tensor.shape}")
    return tensor.reshape(())


def counted(what: str, values: Sequence[T], count: int) -> Sequence[T]:
    if len(values) != count:
        raise FormatError(f"'{what}' must hold {count} values, but holds {len(values)}")
    return values


def any_dtype_of(code: int) -> DType:
    """The type that one of ONNX's type codes stands for, be it only a storage type."""
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise FormatError(f"{code} is not one of ONNX's element types")
    dtype: DType = helper.tensor_dtype_to_np_dtype(code)
    if dtype not in (*dtypes.ALL, *SMALL_TYPES):
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"tensors of type {name} are not supported")
    return dtype


def dtype_of(code: int) -> DType:
    """A type that kernels compute in."""
    if (dtype := any_dtype_of(code)) in SMALL_TYPES:
        raise UnsupportedError(f"the storage type {dtype} is not supported here")
    return dtype


def choice(attribute: str, value: str, meanings: Mapping[str, T]) -> T:
    """What an attribute means, out of the few values that it may have."""
    if value not in meanings:
        raise FormatError(f"'{attribute}' is {value!r}, but must be one of {', '.join(meanings)}")
    return meanings[value]


def one_of(attribute: str, value: str, literal: object) -> None:
    """Demand that an attribute has one of the values of a `Literal` type."""
    choice(attribute, value, dict.fromkeys(get_args(literal)))
