"""Types, shapes, tensors and other attributes, from their messages."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.tensorflow.reading.messages import REFERENCE, TYPE_NAMES, Message
from graphkiln.ir import dtypes, limits
from graphkiln.ir.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]
# None stands for an unknown size, or for an unknown rank.
PartialShape: TypeAlias = tuple[int | None, ...] | None

# For each type: NumPy's, and the field that lists values of it. Quantised types are their codes.
_TYPES: dict[str, tuple[Any, str]] = {
    "float": ("f4", "float_val"),
    "double": ("f8", "double_val"),
    "half": ("f2", "half_val"),
    "bfloat16": (dtypes.BFLOAT16, "half_val"),
    "complex64": ("c8", "scomplex_val"),
    "complex128": ("c16", "dcomplex_val"),
    **{x: (x, f"{x}_val") for x in ("bool", "int64", "uint32", "uint64")},
    **{
        q + x: (x, "int_val")
        for x in ("int8", "uint8", "int16", "uint16", "int32")
        for q in ("", "q")
    },
}


@dataclass(frozen=True)
class FunctionName:
    name: str


def _type(code: int) -> tuple[Any, str]:
    if not isinstance(code, int) or code % REFERENCE >= len(TYPE_NAMES):
        raise FormatError(f"the model is damaged: {code!r:.40} is not a type")
    name = TYPE_NAMES[code % REFERENCE]
    if name not in _TYPES:
        raise UnsupportedError(f"tensors of type {name} are not supported")
    return _TYPES[name]


def dtype_of(code: int) -> DType:
    dtype: DType = np.dtype(_type(code)[0])
    return dtype


def shape_of(shape: Message) -> PartialShape:
    return None if shape.unknown_rank else tuple(x.size if x.size >= 0 else None for x in shape.dim)


def array_of(tensor: Message) -> Array:
    dtype, shape = dtype_of(tensor.dtype), [x.size for x in tensor.tensor_shape.dim]
    count = math.prod(shape)
    if content := tensor.tensor_content:
        if len(content) != count * dtype.itemsize:
            raise FormatError(f"it has {len(content)} bytes for {dtype} values of shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape)
    field = _type(tensor.dtype)[1]
    listed = getattr(tensor, field)
    if field == "half_val":
        values = np.array(listed).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(listed, np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed).astype(dtype)
    if values.size > count:
        raise FormatError(f"it has {values.size} values for the shape {shape}")
    # The last value stands for all that follow it.
    limits.require_within(count - values.size, limits.MOST_IMPLIED_ELEMENTS, "repeats of a value")
    if values.size <= 1:
        return np.broadcast_to(values[0] if values.size else np.zeros((), dtype), shape)
    return np.pad(values, (0, count - values.size), "edge").reshape(shape)


def text_of(attribute: object) -> str | None:
    """The words of an attribute that is a tensor of strings."""
    tensor = getattr(attribute, "tensor", None)
    if tensor is None or tensor.dtype != TYPE_NAMES.index("string"):
        return None
    return " ".join(x.decode(errors="replace") for x in tensor.string_val)


def _decoded(kind: str, value: Message) -> Any:
    match kind:
        case "list":
            return tuple(
                _decoded(x.name, item) for x, items in value.ListFields() for item in items
            )
        case "s":
            return value.decode(errors="replace")
        case "shape":
            return shape_of(value)
        case "tensor":
            return array_of(value)
        case "func":
            return FunctionName(value.name)
    return value


def value_of(attribute: Message) -> Any:
    """Lists are tuples, and a type stays its code."""
    return next((_decoded(field.name, value) for field, value in attribute.ListFields()), ())
