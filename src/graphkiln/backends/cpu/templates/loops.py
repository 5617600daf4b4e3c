"""Element-wise work, reductions and copies: any map, as a vectorised loop nest."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from graphkiln.backends.cpu.codegen.column_folds import column_folds, store_by_blocks
from graphkiln.backends.cpu.codegen.folds import FoldWriter
from graphkiln.backends.cpu.codegen.partition import SteadyState, store_partitioned
from graphkiln.backends.cpu.codegen.transposes import Span, by_squares, parts_to_transpose
from graphkiln.backends.cpu.codegen.unit import Function, vector_type
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.costs import TILE_CYCLES, units_per_tile
from graphkiln.backends.cpu.template import ALIGNMENT, Chaining, Region, Template
from graphkiln.backends.cpu.templates.footprint import Footprint
from graphkiln.backends.cpu.templates.loop_schedule import LoopSchedule
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import extent_of, unflatten
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.expr import Expr, Fold, Load
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import substitute
from graphkiln.ir.sizes import Atom, Index, Size
from graphkiln.ir.tensor import Tensor
from graphkiln.passes.matching import replaced
from graphkiln.plan.facts import operations_in
from graphkiln.plan.groups import Group

_TILES_FOR_A_THREAD = 2
# For bytes. Vectors of wider elements fill more of a register, so they keep up for longer.
_LONG_COPY = 64


class Loops(Template):
    """A row is one run of the innermost loop, and a column is one vector of it."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result, estimate, lanes = group.result, context.estimate, context.lanes
        assert isinstance(result.op, Map)
        self.schedule = schedule = LoopSchedule(result, context)
        self.length = length = extent_of(schedule.inner)
        # A transpose reads whole cache lines.
        narrowest = min((x.dtype.itemsize for x in expr.loads(schedule.body)), default=ALIGNMENT)
        self.strip = 1 if schedule.transposed is None else max(ALIGNMENT // narrowest, lanes)
        self.extents = [
            sizes.ceildiv(v.extent, self.strip) if v == schedule.transposed else v.extent
            for v in schedule.outer
        ]
        self.rows = sizes.product(self.extents)
        is_copy = isinstance(schedule.body, Load)
        self.name = "reduce" if schedule.folds else "copy" if is_copy else "map"
        self.title = self.titled(*result.shape)

        each = schedule.vector_work * self.strip
        vectors = -(-estimate(length) // lanes)
        row_cycles = max((schedule.row_work + each * vectors) / 2, 4)
        self.cycles = row_cycles * estimate(self.rows)
        self.operations = operations_in(result.op.body)
        self.tile_rows = self._per_tile(self.rows, row_cycles)
        # A row's own reductions would be repeated in every tile that had a part of the row.
        self.splits_rows = not schedule.shared and (row_cycles > TILE_CYCLES or self.rows == 1)
        is_plain = schedule.unrolled is None
        self.by_blocks = is_plain and bool(column_folds(schedule.body, schedule.inner, context))
        if self.splits_rows:
            self.columns = sizes.ceildiv(length, lanes)
            self.tile_columns = self._per_tile(self.columns, each / 2)
            if self.by_blocks:
                self.tile_columns = max(self.tile_columns, self._wide_tile())

        if schedule.outer and schedule.transposed is None:
            stored = (x for x in group.reads if x.value is None)
            source = max(stored, key=lambda x: estimate(x.size), default=None)
            bounds = None
            if source is not None:
                bounds = Footprint.of(schedule.body, context.buffer(source), schedule.outer)
            row_length = length * extent_of(schedule.unrolled or 0)
            self.chaining = Chaining(row_length, source if bounds else None, bounds)

    def bytes_read(self, operand: Tensor) -> Size:
        """A gather reads only the part of its table that it looks up."""
        loads = (x for x in self.group.result.op.loads if x.tensor is operand)
        counts = (sizes.product(v.extent for v in x.free if isinstance(v, Index)) for x in loads)
        return sizes.minimum(sizes.total(counts), operand.size) * operand.dtype.itemsize

    def _per_tile(self, count: Size, unit_cycles: float) -> int:
        if isinstance(count, int):
            return units_per_tile(count, unit_cycles, self.context.threads)
        return max(int(TILE_CYCLES / unit_cycles), 1)

    def _wide_tile(self) -> int:
        """The columns of tiles that read their operand in long runs, but keep the threads busy."""
        estimate = self.context.estimate
        across = -(-_TILES_FOR_A_THREAD * self.context.threads // max(estimate(self.rows), 1))
        return -(-estimate(self.columns) // across)

    def emit(self, code: Function, region: Region) -> None:
        values, lanes, schedule = Values(code), self.context.lanes, self.schedule
        body, place, inner = schedule.body, schedule.place, schedule.inner
        columns, store = Span.whole(inner), partial(self._store, values)
        if self.splits_rows:
            stop = code.let("stop", sizes.minimum(region.columns[1] * lanes, self.length))
            columns = Span(inner, region.columns[0] * lanes, stop)
        with self._each_row(values, region) as strip:
            if schedule.transposed is not None:
                first = code.let("first", strip * self.strip)
                last = sizes.minimum(first + self.strip, schedule.transposed.extent)
                lines = Span(schedule.transposed, first, code.let("last", last))
                estimate = self.context.estimate
                parts = (
                    parts_to_transpose(x, lines.variable, inner, estimate) for x in schedule.members
                )
                by_squares(values, [*itertools.chain(*parts)], lines, columns, store)
                return
            if schedule.kept is not None:
                values.hoist(schedule.kept.body, schedule.kept.variables)
                body = self._keep_terms(values, schedule.kept)
            if isinstance(inner, Atom):
                values.hoist_divisions([body], ())
                values.hoist(body, [inner, schedule.unrolled or 0])
            if schedule.unrolled is not None:
                values.vector_loop(inner, "column", columns.start, columns.stop, store)
            elif self.by_blocks:
                store_by_blocks(values, columns, place, body)
            elif isinstance(body, Load) and self._copies_runs(body):
                code.define(inner, "column", columns.start)
                values.move(place, body, columns.stop - columns.start)
            elif not schedule.folds and (steady := SteadyState.of(body, inner, self.context)):
                store_partitioned(values, columns, place, body, steady)
            else:
                values.store_along(inner, "column", columns.stop, place, body, columns.start)

    @contextmanager
    def _each_row(self, values: Values, region: Region) -> Iterator[Size]:
        """Defines the outer variables, but for the transposed one, whose strip it gives.

        They count on from the region's first row, like an odometer, so no row needs a division.
        """
        code, schedule = values.code, self.schedule
        begin, end = region.rows
        counters: list[Size] = []

        def count_with(counter: Size) -> None:
            variable = schedule.outer[len(counters)]
            counters.append(counter)
            if variable != schedule.transposed:
                code.names[variable] = code.size(counter)

        with ExitStack() as nest:
            if len(self.extents) > 1:
                *upper, first = (
                    code.declare("int64_t", "outer", code.size(position))
                    for position in unflatten(begin, self.extents)
                )
                left = code.declare("int64_t", "rows_left", code.size(end - begin))
                nest.enter_context(code.block(f"for (; {left} > 0; {first} = 0)"))
                nest.callback(self._carry, code, upper)
                for name in upper:
                    count_with(code.symbol(name))
                begin = code.symbol(first)
                end = code.let(
                    "run_end", f"gk_min({first} + {left}, {code.size(self.extents[-1])})"
                )
                code.line(f"{left} -= {end} - {first};")
                values.hoist_divisions([schedule.body], ())
            row = nest.enter_context(code.loop("row", begin, end))
            if self.extents:
                count_with(row)
            yield counters[schedule.outer.index(schedule.transposed)] if schedule.transposed else 0

    def _carry(self, code: Function, counters: list[str]) -> None:
        """Adds one to the last counter."""
        with ExitStack() as nest:
            for name, extent in reversed(list(zip(counters, self.extents, strict=False))[1:]):
                nest.enter_context(code.block(f"if (++{name} == {code.size(extent)})"))
                code.line(f"{name} = 0;")
            code.line(f"{counters[0]}++;")

    def _copies_runs(self, body: Load) -> bool:
        """Whether a row is a plain copy, and long enough for the C library's to be the fastest."""
        inner = self.schedule.inner
        if not isinstance(inner, Index) or body.dtype == BOOL:
            return False
        is_long = self.context.estimate(inner.extent) >= _LONG_COPY * body.dtype.itemsize**2
        loads = (body, self.schedule.place)
        return is_long and all(sizes.slope_of(x.indices[0], inner) == 1 for x in loads)

    def _keep_terms(self, values: Values, fold: Fold) -> Expr:
        """Reduce, leaving the terms in the result's row. Gives the body that reads them there."""
        schedule, (term,) = self.schedule, fold.variables
        assert isinstance(schedule.inner, Index)
        place = substitute(schedule.place, {schedule.inner: term})
        assert isinstance(place, Load)
        total = FoldWriter(values, fold, None, keep_at=place).across_lanes()
        values.code.names[fold] = values.code.declare(vector_type(fold.dtype), "total", total)
        terms = substitute(fold.body, {term: schedule.inner})
        return replaced(schedule.body, {terms: schedule.place, fold: fold})

    def _store(self, values: Values) -> None:
        """One vector, or one for each position along a short last axis."""
        schedule = self.schedule
        vectors = [values.value(member) for member in schedule.members]
        if schedule.unrolled is None:
            values.store(schedule.place, *vectors)
        else:
            values.code.define(schedule.unrolled, "member", 0)
            values.store_interleaved(schedule.place, vectors)
