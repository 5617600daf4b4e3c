"""Matmul in floats, in int8, or with weight-only quantisation.

A batch that shares one right operand becomes more rows of the GEMM, and any other its groups.
"""

from typing import Any

import numpy as np

from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.gemm.schedule import Operands
from graphkiln.backends.cpu.gemm.template import Gemm
from graphkiln.backends.cpu.template import Chaining, DenseRows, Region
from graphkiln.ir import primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.quantized_matrix import QuantizedMatrix
from graphkiln.ir.sizes import Size
from graphkiln.plan.groups import Group


class Matmul(Gemm):
    """The left operand is read where it lies, unless int8 matmul needs it in another form."""

    name = "matmul"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op, shape = group.anchor.op, group.anchor.shape
        assert isinstance(op, primitives.Matmul | primitives.WeightOnlyMatmul)
        batch = shape[:-2] if len(op.right.shape) > 2 else ()
        stacked = shape[len(batch) : -1]
        self.rows, self.length = sizes.product(stacked), op.left.shape[-1]
        member, row, column, term = map(
            self.variable, (sizes.product(batch), self.rows, shape[-1], self.length)
        )
        in_batch = unflatten(member, batch)
        at = (*in_batch, *unflatten(row, stacked))
        left, layout = self.strided(op.left)
        address, stride = layout.at((*at, 0)), layout.strides[-1]
        self.staged: Expr | None = None
        micro_kernel = self.micro_kernel
        whole_steps = stride == 1 and self.length % micro_kernel.terms == 0
        if micro_kernel.terms > 1 and not (whole_steps and micro_kernel.left == op.left.dtype):
            self.staged = micro_kernel.staged(self.operand(op.left, (*at, term)))
            address, stride = row * self.length, 1

        right: Expr | np.ndarray[Any, Any] | QuantizedMatrix
        if isinstance(op.right, QuantizedMatrix):
            right = op.right
        elif (weights := op.right.value) is not None:
            right = weights.reshape(context.estimate(sizes.product(batch)), *weights.shape[-2:])
        else:
            right = self.operand(op.right, (*in_batch, term, column))
        operands = Operands(
            group=member,
            row=row,
            column=column,
            terms=(term,),
            strides=(stride,),
            left=left,
            address=address,
            right=right,
            result=(*at, column),
        )
        staging = 0 if self.staged is None else context.estimate(op.left.size) / context.lanes
        self.configure(operands, 1, op.left.size * micro_kernel.left.itemsize, staging)
        self.title = self.titled(self.rows, self.length, shape[-1])
        if member == 0 and self.is_dense(op.left):
            bounds = DenseRows(self.length)
            self.chaining = Chaining(shape[-1], left, bounds, self.problem.weight_bytes)

    def staging_bytes(self, most_rows: Size) -> Size:
        return 0 if self.staged is None else most_rows * self.length * self.staged.dtype.itemsize

    def stage(self, code: Function, region: Region, scratch: str) -> str | None:
        if (element := self.staged) is None:
            return None
        values, (term,) = Values(code), self.operands.terms
        skipped = code.size(self.staging_bytes(region.rows[0]))
        rows = code.local_buffer("staged_rows", element.dtype, f"{scratch} - ({skipped})")
        place = rows.at(self.operands.address + term)
        with code.block("if (!staged)"), code.loop("row", *region.rows) as row:
            code.define(self.operands.row, "at", row)
            values.store_along(term, "term", self.length, place, element)
        return code.pointer(rows)
