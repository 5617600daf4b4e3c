"""Buffer assignment: which buffer holds each tensor, at what offset and with what strides."""

from dataclasses import dataclass

from graphkiln.ir.addressing import Affine, dense_strides
from graphkiln.ir.graph import Graph, symbols_of
from graphkiln.ir.primitives import Concat
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor


@dataclass(frozen=True)
class Home:
    """A strided part of a buffer. The buffer is named by `owner`, the tensor that fills it."""

    owner: Tensor
    layout: Affine

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(*self.owner.shape, self.layout.offset)


class Homes:
    """A piece of a concat lies within the concat. Every other tensor has a dense buffer."""

    def __init__(self, graph: Graph) -> None:
        self._inside: dict[Tensor, Home] = {}
        for tensor in (x for inner in graph.nested() for x in reversed(inner.tensors())):
            if isinstance(op := tensor.op, Concat):
                home = self[tensor]
                offset: Size = home.layout.offset
                for piece in op.pieces:
                    self._inside[piece] = Home(home.owner, Affine(offset, home.layout.strides))
                    offset += piece.shape[op.axis] * home.layout.strides[op.axis]

    def __getitem__(self, tensor: Tensor) -> Home:
        return self._inside.get(tensor) or Home(tensor, Affine(0, dense_strides(tensor.shape)))

    def owns(self, tensor: Tensor) -> bool:
        return tensor not in self._inside


def byte_count(tensor: Tensor) -> Size:
    return tensor.size * tensor.dtype.itemsize
