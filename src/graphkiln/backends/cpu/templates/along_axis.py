"""The base of the kernels that work on whole lines along one axis: scan and sort."""

from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.costs import TILE_CYCLES
from graphkiln.backends.cpu.template import Template
from graphkiln.ir import primitives, sizes
from graphkiln.ir.addressing import extent_of, unflatten
from graphkiln.ir.sizes import Index, Size
from graphkiln.plan.groups import Group


class AlongAxis(Template):
    """A row is one line. If the lanes take adjacent lines, a column is one vector of those."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op = group.result.op
        assert isinstance(op, primitives.Scan | primitives.Sort)
        self.at, self.length = op.operand.indices, op.operand.shape[op.axis]
        self.along = self.at[op.axis]
        self.outer = [i for i in self.at if isinstance(i, Index) and i != self.along]
        # Whether a line's elements are adjacent in memory.
        self.is_last = not any(isinstance(i, Index) for i in self.at[op.axis + 1 :])
        if isinstance(op, primitives.Scan) and op.from_end:
            self.at = (*self.at[: op.axis], self.length - 1 - self.along, *self.at[op.axis + 1 :])
        self.lane: Size = 0
        self.source = self.operand(op.operand, self.at)
        self.title = self.titled(*group.result.shape)

    def divide(self, unit_cycles: float, across: bool, least_columns: int = 1) -> None:
        """Make tiles, given the cost of a line or, if the lanes go `across` lines, of a vector."""
        unit_cycles, estimate = max(unit_cycles, 1), self.context.estimate
        units = max(int(TILE_CYCLES / unit_cycles), 1)
        if across:
            self.lane = self.outer.pop()
            self.columns = sizes.ceildiv(extent_of(self.lane), self.context.lanes)
            self.tile_columns = max(units, least_columns)
        self.rows = sizes.product(i.extent for i in self.outer)
        self.tile_rows = max(units // max(estimate(self.columns), 1), 1)
        self.cycles = unit_cycles * estimate(self.rows * self.columns)

    def define_row(self, code: Function, row: Size) -> None:
        values = unflatten(row, [i.extent for i in self.outer])
        for variable, value in zip(self.outer, values, strict=True):
            code.define(variable, "outer", value)
