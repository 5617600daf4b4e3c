"""Read the inputs that ONNX passes as tensors but that are really sizes, axes or settings."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args

import numpy as np
import onnx_ir

from graphkiln import ops
from graphkiln.errors import FormatError, InputError, UnsupportedError
from graphkiln.ir import build, dtypes, known, sizes
from graphkiln.ir.dtypes import DType
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor

T = TypeVar("T")


def sizes_argument(tensor: Tensor, low: int = 0, high: int = sizes.MAX_AXIS) -> list[Size]:
    """The elements as sizes. Those that depend on data are read at run time, within the bounds."""
    found = known.known_sizes(tensor.astype(dtypes.INT64))
    if found is not None:
        return found
    if not isinstance(tensor.size, int):
        raise UnsupportedError(
            f"a list of sizes has the open length {tensor.size}, which would leave a rank open. "
            "Fix that size with `shapes`"
        )
    if (array := known.known_array(tensor)) is not None:
        return [int(value) for value in array.flat]
    values = tensor.astype(dtypes.INT64).reshape([tensor.size])
    result: list[Size] = []
    for position in range(tensor.size):
        # A list that is partly data, such as (n, 64), keeps the numbers that it has.
        one = ops.narrow(values, 0, position, 1)
        result += known.known_sizes(one) or build.bind_sizes(one, low, high)
    return result


def array_argument(tensor: Tensor, what: str) -> np.ndarray[Any, Any]:
    array = known.known_array(tensor)
    if array is None:
        raise UnsupportedError(
            f"'{what}' must be known at compile time, but depends on the model's inputs. "
            "Make it a constant, or fix the sizes that it comes from with `shapes`"
        )
    return array


def ints_argument(tensor: Tensor, what: str) -> list[int]:
    return [int(value) for value in array_argument(tensor, what).flat]


def scalar_argument(tensor: Tensor, what: str) -> Tensor:
    """A tensor of one element, whatever its rank, as one of rank 0."""
    if tensor.size != 1:
        raise InputError(f"'{what}' must hold one value, but has the shape {tensor.shape}")
    return tensor.reshape(())


def dtype_of(code: int) -> DType:
    """The type that one of ONNX's type codes stands for."""
    if code not in set(onnx_ir.DataType) - {onnx_ir.DataType.UNDEFINED}:
        raise FormatError(f"{code} is not one of ONNX's element types")
    element = onnx_ir.DataType(code)
    dtype: DType = element.numpy()
    if dtype not in dtypes.ALL:
        raise UnsupportedError(f"tensors of type {element.name.lower()} are not supported")
    return dtype


def choice(attribute: str, value: str, meanings: Mapping[str, T]) -> T:
    """What an attribute means, out of the few values that it may have."""
    if value not in meanings:
        raise FormatError(f"'{attribute}' is {value!r}, but must be one of {', '.join(meanings)}")
    return meanings[value]


def one_of(attribute: str, value: str, literal: object) -> None:
    """Demand that an attribute has one of the values of a `Literal` type."""
    choice(attribute, value, dict.fromkeys(get_args(literal)))
