"""ONNX's codes for element types."""

from onnx import TensorProto, helper

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.ir import dtypes
from graphkiln.ir.dtypes import DType
from graphkiln.ops.quantization.small_types import SMALL_TYPES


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
