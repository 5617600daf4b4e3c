"""Bounds inference for a map or a reduction: which addresses of an operand its rows read."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.backends.cpu.context import Buffer
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import address, affine, loop_variables, unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Index, Shape, Size


@dataclass(frozen=True)
class Footprint:
    """A row's loads lie from `low` to `high` past an address that rises with the row."""

    extents: Shape
    strides: Shape
    low: Size
    high: Size
    size: Size

    @staticmethod
    def of(body: Expr, buffer: Buffer, outer: Sequence[Index]) -> "Footprint | None":
        assert buffer.source is not None
        found = []
        for load in (x for x in expr.loads(body) if x.tensor is buffer):
            inner = sorted(loop_variables(load.indices[0]) - set(outer), key=sizes.key_of)
            form = affine(load.indices[0], [*outer, *inner])
            if form is None or not all(sizes.at_most(0, stride) for stride in form.strides):
                return None
            spread = address([v.extent - 1 for v in inner], form.strides[len(outer) :])
            found.append((form.strides[: len(outer)], form.offset, form.offset + spread))
        if len({strides for strides, _, _ in found}) != 1:
            return None
        strides, low, high = found[0]
        for _, first, last in found:
            low, high = sizes.minimum(low, first), sizes.maximum(high, last)
        extents = tuple(v.extent for v in outer)
        rises = all(
            sizes.at_most(address([n - 1 for n in extents[k + 1 :]], strides[k + 1 :]), strides[k])
            for k in range(len(outer))
        )
        return Footprint(extents, strides, low, high, buffer.source.size) if rises else None

    def source_range(self, begin: Size, end: Size) -> tuple[Size, Size]:
        def bound(row: Size, offset: Size) -> Size:
            position = address(unflatten(row, self.extents), self.strides) + offset
            return sizes.minimum(sizes.maximum(position, 0), self.size)

        return bound(begin, self.low), bound(end - 1, self.high + 1)

    def source_span(self, rows: Size) -> Size:
        total = (rows - 1) * self.strides[-1] + self.high - self.low + 1
        for k in range(1, len(self.extents)):
            gap = sizes.maximum(self.strides[k - 1] - self.extents[k] * self.strides[k], 0)
            total += sizes.ceildiv(rows - 1, sizes.product(self.extents[k:])) * gap
        return total
