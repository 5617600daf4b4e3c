"""What a name in an ONNX graph can stand for. Everything but a tensor is gone after the import."""

from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir.tensor import Tensor
from graphkiln.ops.sequences import Listed, Padded
from graphkiln.ops.small_types import Coded


@dataclass(frozen=True)
class Absent:
    """An optional that is empty. One that holds a value is that value."""


Value: TypeAlias = Tensor | Coded | Listed | Padded | Absent


def kind_of(value: Value) -> str:
    """The kind of a value, for a message."""
    if isinstance(value, Absent):
        return "an empty optional"
    if isinstance(value, Listed | Padded):
        return f"a sequence of {value.dtype} tensors"
    return f"a tensor of type {value.dtype}"
