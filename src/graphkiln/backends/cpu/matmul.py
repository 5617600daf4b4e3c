"""Matrix products. A batch shares one right operand as more rows, or has its own as groups."""

from collections.abc import Callable

from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.product import Operands, Product
from graphkiln.backends.cpu.template import Region, Stream
from graphkiln.backends.cpu.unit import Function
from graphkiln.ir import primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.sizes import Size
from graphkiln.plan.groups import Group


class Matmul(Product):
    name = "matmul"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op, shape = group.anchor.op, group.anchor.shape
        assert isinstance(op, primitives.Matmul)
        batch = shape[:-2] if op.right.rank > 2 else ()
        stacked = shape[len(batch) : -1]
        self.rows, depth = sizes.product(stacked), op.left.shape[-1]
        member, row, column, term = map(
            self.variable, (sizes.product(batch), self.rows, shape[-1], depth)
        )
        in_batch = unflatten(member, batch)
        at = (*in_batch, *unflatten(row, stacked))
        self.left, layout = self.strided(op.left)
        self.address = layout.at((*at, 0))
        weights = op.right.value
        if weights is not None:
            weights = weights.reshape(context.estimate(sizes.product(batch)), *weights.shape[-2:])
        right = self.operand(op.right, (*in_batch, term, column))
        operands = Operands(
            member, None, row, column, (term,), layout.strides[-1:], right, weights, (*at, column)
        )
        self.configure(operands, 1, op.left.size * op.left.dtype.itemsize)
        self.title = self.titled(self.rows, depth, shape[-1])
        if member == 0 and self.is_dense(op.left):
            self.stream = Stream(shape[-1], self.left, self.problem.weight_bytes)

    def left_rows(self, code: Function, region: Region, scratch: str) -> Callable[[], str]:
        pointer = code.pointer(self.context.buffer(self.left))
        return lambda: f"{pointer} + {code.size(self.address)}"

    def source_range(self, begin: Size, end: Size) -> tuple[Size, Size]:
        return begin * self.depth, end * self.depth

    def source_span(self, rows: Size) -> Size:
        return rows * self.depth
