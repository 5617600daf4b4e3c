"""What every template may ask about the graph, whatever machine it writes for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.decisions import Decisions
from graphkiln.ir.dtypes import DType
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.primitives import Input
from graphkiln.ir.rewrite import replace_loads
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.homes import Homes, byte_count

_ANY_LENGTH = 2**62


class BaseBuffer(Tensor):
    """Memory as a kernel sees it: a flat array behind a pointer."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(Input("buffer"), (_ANY_LENGTH,), dtype)

    def at(self, address: Size) -> Load:
        return Load(self, (address,), self.dtype)


@dataclass(kw_only=True)
class BaseContext(ABC):
    homes: Homes
    estimate: Estimate
    decisions: Decisions
    # Puts an array among the model's weights, and gives its offset there.
    store_weights: Callable[[np.ndarray[Any, Any]], int]

    @abstractmethod
    def place(self, tensor: Tensor, indices: Sequence[Size]) -> Load:
        """An element of a stored tensor, as a load from a buffer."""

    def byte_count(self, tensor: Tensor) -> Size:
        return byte_count(tensor)

    def lower(self, body: Expr) -> Expr:
        """Turn loads from tensors, by indices, into loads from buffers, by address."""
        return replace_loads(
            body,
            lambda x: x if isinstance(x.tensor, BaseBuffer) else self.place(x.tensor, x.indices),
        )
