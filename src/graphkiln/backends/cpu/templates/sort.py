"""Sorting, and selecting the first few of a sort: top-k."""

from graphkiln.backends.common.sort_keys import sort_key
from graphkiln.backends.cpu.codegen.transposes import Span, rearrange
from graphkiln.backends.cpu.codegen.unit import Function, vector_type
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.template import Region, aligned
from graphkiln.backends.cpu.templates.along_axis import AlongAxis
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import extent_of
from graphkiln.ir.dtypes import INT32, INT64, DType, short_name
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Size
from graphkiln.plan.groups import Group

# As in sort.h: the bytes of its table of digits, and the multiple to which it pads its arrays.
_TABLE_BYTES = 8 << 11
_WORD = 64
_MOST_INSERTED = 16
_LONGEST_TRANSPOSED = 512


def sort_scratch(count: Size, key: DType) -> Size:
    """The bytes that `gk_sort` needs."""
    return _TABLE_BYTES + (sizes.ceildiv(count, _WORD) + 1) * _WORD * (2 * key.itemsize + 24)


def write_keys(values: Values, key: Expr, variable: Size) -> None:
    """Put a key for each value of an index where `gk_sort` expects them."""
    code = values.code
    code.unit.include("sort.h")
    code.unit.dtypes.add(INT64)
    keys = code.pointer(code.local_buffer("keys", key.dtype, "gk_sort_keys(scratch)"))

    def write() -> None:
        value = values.value(key)
        code.line(f"store_{short_name(key.dtype)}({keys} + {code.size(variable)}, {value});")

    values.vector_loop(variable, "position", 0, extent_of(variable), write)


class Sort(AlongAxis):
    """Each line is filtered by a bound that few more than the wanted keys meet, and then sorted.

    Where few are wanted of short or adjacent lines, each lane keeps one line's best in registers.
    """

    name = "sort"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result, op = group.result, group.result.op
        assert isinstance(op, primitives.Sort)
        self.descending, self.wanted = op.descending, result.shape[op.axis]
        self.key = sort_key(self.source, op.descending)
        self.rank = self.variable(self.wanted)
        at = (*self.at[: op.axis], self.rank, *self.at[op.axis + 1 :])
        self.place = context.place(result, at)

        length, wanted, lanes = (*map(context.estimate, (self.length, self.wanted)), context.lanes)
        words = self.key.dtype.itemsize // 4
        filtering = 250 + 30 * wanted + length * (8 * words / lanes + (0 if self.is_last else 3))
        inserting = length * words * (2.5 * wanted + (6 if self.is_last else 2))
        self.inserts = self._may_insert() and inserting < filtering * self._busy_lanes()
        self.divide(inserting if self.inserts else filtering, across=self.inserts)

    def _may_insert(self) -> bool:
        is_few = isinstance(self.wanted, int) and 0 < self.wanted <= _MOST_INSERTED
        longest = _LONGEST_TRANSPOSED if self.is_last else sizes.MAX_AXIS
        return is_few and bool(self.outer) and sizes.at_most(self.length, longest)

    def _busy_lanes(self) -> float:
        return min(sizes.interval(self.outer[-1].extent)[1], self.context.lanes)

    def scratch_bytes(self, most_rows: Size) -> Size:
        if not self.inserts:
            return sort_scratch(self.length, self.key.dtype)
        staged = self.length * self.context.lanes * self.source.dtype.itemsize
        return aligned(staged) if self.is_last else 0

    def emit(self, code: Function, region: Region) -> None:
        values = Values(code)
        with code.loop("row", *region.rows) as row:
            self.define_row(code, row)
            if self.inserts:
                self._insert(values, region)
            else:
                self._filter_and_sort(values)

    def _filter_and_sort(self, values: Values) -> None:
        code, dtype = values.code, self.key.dtype
        write_keys(values, self.key, self.along)
        counts = f"{code.size(self.length)}, {code.size(self.wanted)}"
        call = f"gk_sort_{short_name(dtype)}(scratch, {counts})"
        order = code.local_buffer("order", INT64, f"{call}.positions")
        values.store_along(self.rank, "rank", self.wanted, self.place, order.at(self.rank))

    def _insert(self, values: Values, region: Region) -> None:
        code, lanes = values.code, self.context.lanes
        code.unit.include("sort.h")
        with code.loop("column", *region.columns) as column:
            first = code.let("first", column * lanes)
            stop = code.let("stop", sizes.minimum(first + lanes, extent_of(self.lane)))
            mask = None
            if sizes.mod(extent_of(self.lane), lanes) != 0:
                mask = code.declare("vbool", "mask", f"first_lanes({code.size(stop - first)})")
            source = self._transposed(values, first, stop) if self.is_last else self.source
            code.define(self.lane, "line", first)
            best, places, count = code.fresh("best"), code.fresh("places"), self.wanted
            code.line(f"{vector_type(self.key.dtype)} {best}[{count}] = {{0}};")
            code.line(f"vi32 {places}[{count}] = {{0}};")
            with (
                code.over(self.along, "position", unroll=False),
                values.across(self.lane, None if self.is_last else mask),
            ):
                key = f"{values.value(sort_key(source, self.descending))}, {code.size(self.along)}"
                code.line(
                    f"gk_insert_{short_name(self.key.dtype)}({best}, {places}, {count}, {key});"
                )
            with code.over(self.rank, "rank", unroll=True), values.across(self.lane, mask):
                found = expr.Placeholder("found", INT32)
                code.names[found] = f"{places}[{code.size(self.rank)}]"
                values.store(self.place, values.value(expr.cast(found, INT64)))

    def _transposed(self, values: Values, first: Size, stop: Size) -> Expr:
        """Copy some lines to scratch memory, side by side, and give their element there."""
        code, dtype = values.code, self.source.dtype
        staged = code.local_buffer("staged", dtype, "scratch")
        start = self.along * self.context.lanes

        def write(value: str) -> None:
            address = f"{code.pointer(staged)} + {code.size(start)}"
            code.line(f"store_{short_name(dtype)}({address}, {value});")

        with code.block():
            spans = Span.whole(self.along), Span(self.lane, first, stop)
            rearrange(values, self.source, *spans, write)
        return staged.at(start + self.lane - first)
