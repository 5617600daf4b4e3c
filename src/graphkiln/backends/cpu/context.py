"""What every template may ask about the machine and the graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.decisions import Decisions
from graphkiln.ir.dtypes import DType
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.graph import symbols_of
from graphkiln.ir.primitives import Input
from graphkiln.ir.rewrite import replace_loads
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.homes import Homes
from graphkiln.targets import Target

_ANY_LENGTH = 2**62


class Buffer(Tensor):
    """Memory as C sees it: `buffer[address]` is one element behind a pointer.

    It stands for the home of `source` or, without one, for a pointer that a kernel declares.
    """

    def __init__(self, dtype: DType, source: Tensor | None = None) -> None:
        super().__init__(Input("buffer"), (_ANY_LENGTH,), dtype)
        self.source = source

    def at(self, address: Size) -> Load:
        return Load(self, (address,), self.dtype)


@dataclass
class Context:
    target: Target
    threads: int
    homes: Homes
    estimate: Estimate
    decisions: Decisions
    # Puts an array among the model's weights, and gives its offset there.
    store_weights: Callable[[np.ndarray[Any, Any]], int]
    # How each node's weights were first packed. Buckets follow suit, and so share the bytes.
    packings: dict[Hashable, Any]
    # Whether the file has other targets too, which should be able to read the same weights.
    shares_weights: bool = False
    # The results that threads share out by columns rather than by rows.
    split_by_columns: set[Tensor] = field(default_factory=set)
    _buffers: dict[Tensor, Buffer] = field(default_factory=dict)
    _offsets: dict[Tensor, int] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // 4

    def least(self, size: Size) -> int:
        """The size when every open size in it is 1."""
        return Estimate({symbol.identity: 1 for symbol in symbols_of(size)})(size)

    def buffer(self, tensor: Tensor) -> Buffer:
        if tensor not in self._buffers:
            self._buffers[tensor] = Buffer(tensor.dtype, tensor)
        return self._buffers[tensor]

    def weights_offset(self, constant: Tensor) -> int:
        assert constant.value is not None
        if constant not in self._offsets:
            self._offsets[constant] = self.store_weights(constant.value)
        return self._offsets[constant]

    def place(self, tensor: Tensor, indices: Sequence[Size]) -> Load:
        """Where an element of a stored tensor lies, counted from the tensor's first element."""
        layout = self.homes[tensor].layout
        return self.buffer(tensor).at(layout.at(indices) - layout.offset)

    def lower(self, body: Expr) -> Expr:
        """Turn loads by indices into loads by address."""
        return replace_loads(
            body, lambda x: x if isinstance(x.tensor, Buffer) else self.place(x.tensor, x.indices)
        )
