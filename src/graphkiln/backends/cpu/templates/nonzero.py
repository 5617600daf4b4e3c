"""The coordinates at which a mask holds."""

from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.template import Region, Template
from graphkiln.ir import primitives, sizes
from graphkiln.ir.addressing import extent_of
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.plan.groups import Group

_WORD = 64


def list_where(values: Values, holds: Expr, variable: Size, to: str, room: Size) -> Size:
    """Write the values of an index at which a condition holds, and give their number."""
    code, length = values.code, extent_of(variable)
    code.unit.include("bits.h")
    listed = code.let("listed", "0")

    def word(first: Size, count: Size) -> None:
        bits = code.declare("uint64_t", "bits", "0")

        def gather_bits() -> None:
            lanes = f"(uint64_t)gk_lane_bits({values.value(holds)})"
            code.line(f"{bits} |= {lanes} << ({code.size(variable - first)});")

        values.vector_loop(variable, "position", first, first + count, gather_bits)
        found = f"{bits} & gk_first_bits({code.size(count)}), {code.size(first)}"
        listing = f"gk_list_bits({to} + {listed}, {code.size(room - listed)}, {found})"
        code.line(f"if ({bits}) {listed} += {listing};")

    rest = sizes.mod(length, _WORD)
    if rest != length:
        with code.loop("first", 0, length - rest, _WORD) as first:
            word(first, _WORD)
    if rest != 0:
        word(code.let("first", length - rest), code.let("rest", rest))
    return listed


class NonZero(Template):
    """Lists flat positions in the last row, 64 elements at a time, and then takes them apart."""

    name = "nonzero"
    rows = 1

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        assert isinstance(group.result.op, primitives.NonZero)
        self.op, self.count = group.result.op, group.result.shape[1]
        self.title = self.titled(*self.op.extents)
        self.cycles = context.estimate(self.op.mask.size) / 2

    def emit(self, code: Function, region: Region) -> None:
        mask, rows = self.op.mask, [self._row(code, axis) for axis in range(len(self.op.extents))]
        holds = self.operand(mask, mask.indices)
        list_where(Values(code), holds, mask.indices[0], rows[-1], self.count)
        for axis in reversed(range(1, len(rows))):
            self._carry(code, rows[axis], rows[axis - 1], self.op.extents[axis])

    def _row(self, code: Function, axis: int) -> str:
        first = self.context.place(self.group.result, (axis, 0))
        address = f"{code.pointer(first.tensor, 'result')} + {code.size(first.indices[0])}"
        return code.declare("int64_t *", "coordinates", address)

    def _carry(self, code: Function, row: str, outer_row: str, extent: Size) -> None:
        """Positions ascend, so only the first on each line needs a division."""
        line, start = code.declare("int64_t", "line", "0"), code.declare("int64_t", "start", "0")
        length = code.declare("const int64_t", "length", code.size(sizes.maximum(extent, 1)))
        with code.loop("found", 0, self.count) as k:
            with code.block(f"if ({row}[{k}] - {start} >= {length})"):
                code.line(f"{line} = (uint64_t){row}[{k}] / {length};")
                code.line(f"{start} = {line} * {length};")
            code.line(f"{outer_row}[{k}] = {line};")
            code.line(f"{row}[{k}] -= {start};")
