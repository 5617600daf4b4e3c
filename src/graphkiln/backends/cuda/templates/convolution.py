"""Convolution of any rank, as an implicit GEMM: no im2col, but loads straight from the image."""

from collections.abc import Sequence

from graphkiln.backends.cuda.context import Context
from graphkiln.backends.cuda.gemm.template import Array, Gemm
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Shape, Size
from graphkiln.plan.groups import Group


class Convolution(Gemm):
    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op, shape = group.anchor.op, group.anchor.shape
        assert isinstance(op, primitives.Conv)
        self.op, self.groups, self.zero_point = op, op.groups, op.zero
        self.rows, self.columns = sizes.product(shape[:-1]), shape[-1] // op.groups
        self.terms = op.weights.shape[:-1]
        self.name = "depthwise" if op.groups > 1 and self.terms[-1] == 1 else "conv"
        self.title = self.titled(*op.weights.shape, at=shape[1:-1])
        self.plan(op.image.dtype)

    def position(self, group: Size, row: Size, column: Size) -> Shape:
        return (*unflatten(row, self.group.anchor.shape[:-1]), group * self.columns + column)

    def left(self, at: Shape, term: Shape, padding: Expr) -> Expr:
        op = self.op
        axes = zip(at[1:-1], term[:-1], op.strides, op.dilations, op.padding, strict=True)
        pixel = [i * stride + tap * dilation - before for i, tap, stride, dilation, before in axes]
        channel = at[-1] // self.columns * self.terms[-1] + term[-1]
        value = self.operand(op.image, (at[0], *pixel, channel))
        return expr.guarded(self._padding_checks(pixel), value, padding)

    def _padding_checks(self, pixel: Sequence[Size]) -> list[Size]:
        """The conditions for lying in the image, but for the sides that have no padding."""
        op, conditions = self.op, []
        for axis, index in enumerate(pixel):
            extent, last = op.image.shape[axis + 1], self.group.anchor.shape[axis + 1] - 1
            reach = last * op.strides[axis] + (self.terms[axis] - 1) * op.dilations[axis]
            if not sizes.at_most(op.padding[axis], 0):
                conditions.append(index)
            if not sizes.at_most(reach - op.padding[axis], extent - 1):
                conditions.append(extent - 1 - index)
        return conditions

    def right(self, at: Shape, term: Shape) -> Expr:
        return self.operand(self.op.weights, (*term, at[-1]))

    def weights(self) -> Array | None:
        if (array := self.op.weights.value) is None:
            return None
        return array.reshape(-1, self.op.groups, array.shape[-1] // self.op.groups).swapaxes(0, 1)
