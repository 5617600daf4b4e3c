"""Pools and resizes: each line of the operand is computed into scratch memory, and read from there.

The lanes go across the channels, if those follow the window's axis. Otherwise they go across a
block of lines, which is transposed on the way in and on the way out. Either way, a tap's position
and weight are the same in all lanes, so no load is a gather.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Buffer, Context
from graphkiln.backends.cpu.costs import units_per_tile
from graphkiln.backends.cpu.template import Chaining, Epilogue, Region, Template, aligned
from graphkiln.backends.cpu.templates.footprint import Footprint
from graphkiln.decisions import sizes_text
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Expr, Fold, Load
from graphkiln.ir.rewrite import Rewriter, bind, replace_loads, substitute
from graphkiln.ir.sizes import Atom, Index, Shape, Size
from graphkiln.plan.facts import operations_in
from graphkiln.plan.groups import Group

_MOST_UNROLLED_TAPS = 4
# A long line is transposed in parts of so many elements, which stay in the cache.
_PART = 1024
_TRANSPOSING_WORK = 10


def stencil(group: Group, context: Context) -> Template:
    op = group.anchor.op
    assert isinstance(op, primitives.Stencil)
    channels = context.estimate(sizes.product(group.anchor.shape[op.axis + 1 :]))
    return (AcrossChannels if 2 * channels >= context.lanes else AcrossLines)(group, context)


def _unrolled(node: Expr) -> Expr:
    """A short fold, written out, needs no loop and no first step from the identity."""
    if not isinstance(node, Fold) or not sizes.at_most(
        sizes.product(node.sizes), _MOST_UNROLLED_TAPS
    ):
        return node
    extents = [extent for extent in node.sizes if isinstance(extent, int)]
    if len(extents) < len(node.sizes):
        return node
    points = itertools.product(*map(range, extents))
    terms = (substitute(node.body, bind(node.variables, point)) for point in points)
    return functools.reduce(functools.partial(expr.call, node.combine), terms)


class _Stencil(Template):
    name = "stencil"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op, shape = group.anchor.op, group.anchor.shape
        assert isinstance(op, primitives.Stencil)
        self.op, self.extents, self.inner_extents = op, shape[: op.axis], shape[op.axis + 1 :]
        self.outer = tuple(map(self.variable, self.extents))
        self.line_count, self.channels = map(sizes.product, (self.extents, self.inner_extents))
        self.length, self.width = op.lines.shape[op.axis], shape[op.axis]
        self.title = self.titled(*shape)
        self.structure = self.structure_key(
            self.name, [sizes_text(op.lines.shape)], sizes_text(shape)
        )
        self.operations = operations_in(op.body)
        if op.lines in group.views:
            for dtype, count in operations_in(*op.lines.op.expressions).items():
                self.operations[dtype] += count

    @property
    def keeps_denormals(self) -> bool:
        return True

    def _indices(self, position: Size, channel: Size) -> Shape:
        return (*self.outer, position, *unflatten(channel, self.inner_extents))

    def _element(self, position: Size, channel: Size) -> Expr:
        """Of a line."""
        return Rewriter(visit=_unrolled).expr(
            self.operand(self.op.lines, self._indices(position, channel))
        )

    def _result(self, position: Size, channel: Size, staged: Buffer, step: int, lane: Size) -> Expr:
        """A line's elements lie `step` apart in `staged`, from `lane` on."""

        def from_scratch(load: Load) -> Expr:
            if load.tensor is not self.op.lines:
                return load
            return staged.at((load.indices[self.op.axis] * self.channels + channel) * step + lane)

        at = bind(self.group.anchor.indices, self._indices(position, channel))
        body = replace_loads(substitute(self.op.body, at), from_scratch)
        return self.context.lower(Rewriter(visit=_unrolled).expr(body))

    def _line_cycles(self, element: Expr, extra_work: float) -> float:
        """For one vector of channels, or of lines."""
        estimate = self.context.estimate
        staging = (estimate.work(element) + 1 + extra_work) * estimate(self.length)
        sliding = estimate.work(self.op.body) + self.epilogue.work + 1 + extra_work
        return (staging + sliding * estimate(self.width)) / 2

    @contextmanager
    def _each_line(self, code: Function, first: Size, count: Size) -> Iterator[Size]:
        """Counts like an odometer: lines may be so short that divisions would show."""
        with code.block():
            for variable, start in zip(self.outer, unflatten(first, self.extents), strict=True):
                code.define(variable, "outer", start)
            with code.loop("line", 0, count, unroll=False) as line:
                with code.block():
                    yield line
                counters = [v for v in self.outer if isinstance(v, Index)]
                with ExitStack() as carries:
                    for v in reversed(counters[1:]):
                        carries.enter_context(
                            code.block(f"if (++{code.size(v)} == {code.size(v.extent)})")
                        )
                        code.line(f"{code.size(v)} = 0;")
                    for v in counters[:1]:
                        code.line(f"{code.size(v)}++;")


class AcrossChannels(_Stencil):
    """A row is one line, and a column is one vector of channels."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        estimate = context.estimate
        self.read, self.written, self.channel = map(
            self.variable, (self.length, self.width, self.channels)
        )
        self.element = self._element(self.read, self.channel)
        self.epilogue = Epilogue(group, context, self._indices(self.written, self.channel))
        self.rows, self.columns = self.line_count, sizes.ceildiv(self.channels, context.lanes)
        rows, columns = max(estimate(self.rows), 1), max(estimate(self.columns), 1)
        self.cycles = self._line_cycles(self.element, 0) * rows * columns
        self.tile_rows = units_per_tile(rows, self.cycles / rows, context.threads)
        self.tile_columns = (
            self.columns if isinstance(self.columns, int) else sizes.maximum(self.columns, 1)
        )
        if rows < context.threads:
            self.tile_columns = units_per_tile(
                columns, self.cycles / rows / columns, context.threads
            )
        self.chaining = self._chaining()

    def _chaining(self) -> Chaining:
        length, outer = self.width * self.channels, [v for v in self.outer if isinstance(v, Index)]
        late = {x for member in (self.group.anchor, self.group.result) for x in member.op.operands}
        staged = [x for x in self.group.reads if x.value is None and x not in late]
        if outer and staged:
            source = max(staged, key=lambda x: self.context.estimate(x.size))
            if bounds := Footprint.of(self.element, self.context.buffer(source), outer):
                return Chaining(length, source, bounds)
        return Chaining(length, None, None)

    def reads_only_as_source(self) -> bool:
        return True

    def scratch_bytes(self, most_rows: Size) -> Size:
        return aligned(self.length * self.channels * FLOAT32.itemsize)

    def emit(self, code: Function, region: Region) -> None:
        values, lanes, channel = Values(code), self.context.lanes, self.channel
        start, stop = (
            region.columns[0] * lanes,
            code.let("stop", sizes.minimum(region.columns[1] * lanes, self.channels)),
        )
        staged = code.local_buffer("staged_line", FLOAT32, "scratch")
        result = self._result(self.written, channel, staged, 1, 0)
        with self._each_line(code, region.rows[0], region.rows[1] - region.rows[0]):
            values.hoist(self.element, [self.read, channel])
            with code.over(self.read, "read", unroll=False):
                values.hoist(self.element, [channel])
                place = staged.at(self.read * self.channels + channel)
                values.store_along(channel, "channel", stop, place, self.element, start=start)
            with code.over(self.written, "written", unroll=False):
                for body in (result, self.epilogue.body):
                    values.hoist(body, [channel])
                values.vector_loop(
                    channel,
                    "channel",
                    start,
                    stop,
                    lambda: self.epilogue.finish(values, values.value(result)),
                )


class AcrossLines(_Stencil):
    """A row is a block of as many lines as there are lanes."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        estimate, lanes = context.estimate, context.lanes
        self.read_count, self.written_count = (
            self.length * self.channels,
            self.width * self.channels,
        )
        self.read, self.written, self.lane = map(
            self.variable, (self.read_count, self.written_count, lanes)
        )
        self.element = self._element(*unflatten(self.read, (self.length, self.channels)))
        self.at = unflatten(self.written, (self.width, self.channels))
        self.epilogue = Epilogue(group, context, self._indices(*self.at))
        self.rows = sizes.ceildiv(self.line_count, lanes)
        rows = max(estimate(self.rows), 1)
        row_cycles = self._line_cycles(self.element, _TRANSPOSING_WORK) * estimate(self.channels)
        self.cycles = row_cycles * rows
        self.tile_rows = units_per_tile(rows, row_cycles, context.threads)
        longest = min(
            max(sizes.interval(x)[1] for x in (self.read_count, self.written_count)), _PART
        )
        # An odd number of vectors, so that a block's lines lie in different sets of the cache.
        self.pitch = (-(-int(longest) // lanes) | 1) * lanes

    def scratch_bytes(self, most_rows: Size) -> Size:
        lanes = self.context.lanes
        columns = sizes.ceildiv(self.read_count, lanes) * lanes
        return aligned((self.pitch + lanes + columns) * lanes * FLOAT32.itemsize)

    def emit(self, code: Function, region: Region) -> None:
        code.unit.include("stencil.h")
        lanes = self.context.lanes
        lines = code.local_buffer("lines", FLOAT32, "scratch")
        square = code.local_buffer(
            "square", FLOAT32, f"{code.pointer(lines)} + {self.pitch * lanes}"
        )
        columns = code.local_buffer("columns", FLOAT32, f"{code.pointer(square)} + {lanes**2}")
        with code.loop("block", *region.rows, unroll=False) as block:
            first = code.let("first_line", block * lanes)
            count = (
                lanes
                if self.line_count % lanes == 0
                else code.let("line_count", sizes.minimum(self.line_count - first, lanes))
            )
            with self._each_part(code, self.read_count) as part:
                self._stage(code, (first, count), part, lines)
                to = f"{code.pointer(columns)} + {code.size(part[0] * lanes)}"
                block_shape = f"{self.pitch}, {code.size(count)}, {code.size(part[1] - part[0])}"
                code.line(f"gk_lines_to_columns({code.pointer(lines)}, {block_shape}, {to});")
            with self._each_part(code, self.written_count) as part:
                self._slide(code, part, columns, square, lines)
                self._finish(code, (first, count), part, lines)

    @contextmanager
    def _each_part(self, code: Function, count: Size) -> Iterator[tuple[Size, Size]]:
        if sizes.at_most(count, _PART):
            yield 0, count
            return
        with code.loop("part", 0, count, _PART, unroll=False) as start:
            yield start, code.let("stop", sizes.minimum(start + _PART, count))

    def _stage(
        self, code: Function, block: tuple[Size, Size], part: tuple[Size, Size], lines: Buffer
    ) -> None:
        values = Values(code)
        with self._each_line(code, *block) as line:
            if isinstance(self.read, Atom):
                values.hoist(self.element, [self.read])
            place = lines.at(line * self.pitch + self.read - part[0])
            values.store_along(self.read, "read", part[1], place, self.element, start=part[0])

    def _slide(
        self,
        code: Function,
        part: tuple[Size, Size],
        columns: Buffer,
        square: Buffer,
        lines: Buffer,
    ) -> None:
        values, lanes = Values(code), self.context.lanes
        result = self._result(self.at[0], self.at[1], columns, lanes, self.lane)
        with code.loop("first", *part, lanes, unroll=False) as first:
            stop = code.let("last", sizes.minimum(first + lanes, part[1]))
            with code.loop("column", first, stop, unroll=False) as column, values.across(self.lane):
                code.define(self.written, "written", column)
                code.define(self.lane, "first_lane", 0)
                values.store(square.at((column - first) * lanes + self.lane), values.value(result))
            to = f"{code.pointer(lines)} + {code.size(first - part[0])}"
            code.line(f"gk_transpose_square({code.pointer(square)}, {lanes}, {to}, {self.pitch});")

    def _finish(
        self, code: Function, block: tuple[Size, Size], part: tuple[Size, Size], lines: Buffer
    ) -> None:
        values = Values(code)
        with self._each_line(code, *block) as line:
            if isinstance(self.written, Atom):
                values.hoist(self.epilogue.body, [self.written])
            raw = lines.at(line * self.pitch + self.written - part[0])
            values.vector_loop(
                self.written,
                "written",
                *part,
                lambda: self.epilogue.finish(values, values.value(raw)),
            )
