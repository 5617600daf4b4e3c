"""Carries graphs to another process of the same graphkiln. This is no file format.

A plain pickle would recurse as deep as the graph, and would bring along serial numbers that
hold only in the process that made them.
"""

import io
import pickle
from dataclasses import fields
from typing import Any

from graphkiln.ir import scope, sizes
from graphkiln.ir.primitives import Op
from graphkiln.ir.tensor import Tensor


class _Packer(pickle.Pickler):
    """A tensor goes out blank, and its definition in a later record."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.blanks: list[Tensor] = []
        self._serials: dict[int, int] = {}

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Tensor():
                self.blanks.append(value)
                return _blank, ()
            case Op():
                return type(value), tuple(getattr(value, x.name) for x in fields(value))
            case sizes.Symbol():
                return _symbol, (value.name, value.low, value.high, value.serial, self._serials)
        return NotImplemented


def _blank() -> Tensor:
    return Tensor.__new__(Tensor)


def _symbol(name: str, low: int, high: int, serial: int, serials: dict[int, int]) -> sizes.Symbol:
    if serial and serial not in serials:
        serials[serial] = scope.fresh_symbol(name).serial
    return sizes.Symbol(name, low, high, serials.get(serial, 0))


def packed(value: object) -> bytes:
    packer = _Packer(stream := io.BytesIO())
    packer.dump(value)
    while packer.blanks:
        x = packer.blanks.pop()
        packer.dump((x.serial, x, x.op, x.shape, x.dtype, x.nodes))
    packer.dump(None)
    return stream.getvalue()


def unpacked(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for _, tensor, op, shape, dtype, nodes in sorted(iter(unpickler.load, None)):
        with scope.origin(*nodes):
            Tensor.__init__(tensor, op, shape, dtype)
    return value
