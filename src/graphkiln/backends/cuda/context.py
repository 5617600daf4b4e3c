"""What every template may ask about the GPU and the graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphkiln.backends.common.context import BaseBuffer, BaseContext
from graphkiln.backends.cuda.precision import Precision
from graphkiln.ir import sizes
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Load
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.runtime.cuda.program import ALIGNMENT
from graphkiln.runtime.format.manifest import CheckText
from graphkiln.targets import Gpu


@dataclass(frozen=True)
class Weights:
    offset: int
    byte_count: int


@dataclass(frozen=True)
class Scratch:
    """Memory that the launches of one kernel share."""


@dataclass(frozen=True, eq=False)
class FaultRecord:
    """The record in which one index from data reports a bad value."""

    text: CheckText


# A tensor stands for the buffer that it owns.
Memory: TypeAlias = Tensor | Weights | Scratch | FaultRecord


class Buffer(BaseBuffer):
    """Its elements have the type `stored` in memory, and are converted to `dtype` when read."""

    def __init__(self, memory: Memory, dtype: DType, stored: DType | None = None) -> None:
        super().__init__(dtype)
        self.memory, self.stored = memory, stored or dtype


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@dataclass(kw_only=True)
class Context(BaseContext):
    gpu: Gpu
    precision: Precision
    # The float32 tensors that are stored in 16 bits, with the type that they have there.
    half_buffers: dict[Tensor, DType] = field(default_factory=dict)
    _buffers: dict[Hashable, Buffer] = field(default_factory=dict)

    def stored(self, tensor: Tensor) -> DType:
        return self.half_buffers.get(self.homes[tensor].owner, tensor.dtype)

    def byte_count(self, tensor: Tensor) -> Size:
        return tensor.size * self.stored(tensor).itemsize

    def padded_bytes(self, owner: Tensor) -> Size:
        return sizes.ceildiv(self.byte_count(owner), ALIGNMENT) * ALIGNMENT

    def buffer(self, tensor: Tensor) -> Buffer:
        if (owner := self.homes[tensor].owner) not in self._buffers:
            memory = owner if owner.value is None else self._weights(owner.value)
            self._buffers[owner] = Buffer(memory, owner.dtype, self.stored(owner))
        return self._buffers[owner]

    def constant(self, array: np.ndarray[Any, Any], dtype: DType) -> Buffer:
        """An array of a template's own making, which is read as `dtype`."""
        return Buffer(self._weights(array), dtype, array.dtype)

    def _weights(self, array: np.ndarray[Any, Any]) -> Weights:
        return Weights(self.store_weights(array), array.nbytes)

    def place(self, tensor: Tensor, indices: Sequence[Size]) -> Load:
        return self.buffer(tensor).at(self.homes[tensor].layout.at(indices))
