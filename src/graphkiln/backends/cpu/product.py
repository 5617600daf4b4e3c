"""What matmul and convolution share: register tiles over panels of the right operand."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.backends.cpu import tiles
from graphkiln.backends.cpu.blocking import Problem, banded_cycles, choose_blocking
from graphkiln.backends.cpu.panels import Panels
from graphkiln.backends.cpu.template import Epilogue, Region, Template, aligned
from graphkiln.backends.cpu.tiles import Terms, Tile
from graphkiln.backends.cpu.transposes import Span, rearrange
from graphkiln.backends.cpu.unit import Function, element_type, vector_type
from graphkiln.backends.cpu.values import Values
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import affine, flatten
from graphkiln.ir.dtypes import short_name
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Index, Shape, Size
from graphkiln.plan.homes import byte_count

# An epilogue of up to this many instructions is written out for each sum, in registers.
_MOST_INLINED_WORK = 8
_PANEL_SHARE_OF_L2 = 5
_FEW_PASSES = 10
_SHORT_SUM = 384
_RANGE_OF_SIZES = 8
_SLICE_BYTES_FOR_A_PASS = 8192


@dataclass(frozen=True)
class Operands:
    """A product in terms of a template's own variables.

    `terms` are the sum's variables, outermost first, and `strides` the left operand's steps along
    them. `right` is one element by address. If it is known at compile time, `weights` holds all of
    it as [groups, *terms, columns]. If there is a `line`, it counts the template's rows, and `row`
    counts within one; otherwise `row` counts through them all.
    """

    group: Size
    line: Size | None
    row: Size
    column: Size
    terms: Shape
    strides: Shape
    right: Expr
    weights: np.ndarray[Any, Any] | None
    result: Shape


def extent_of(variable: Size) -> Size:
    return variable.extent if isinstance(variable, Index) else 1


class Product(Template):
    """A row is `row_height` rows of the matrices, and a column is one panel of one group."""

    def configure(
        self, operands: Operands, row_height: Size, left_bytes: Size, staging_cycles: float = 0
    ) -> None:
        context, estimate = self.context, self.context.estimate
        self.operands, self.row_height, self.dtype = operands, row_height, self.group.anchor.dtype
        self.epilogue = Epilogue(self.group, context, operands.result)
        self.loops = tiles.merged(map(Terms, map(extent_of, operands.terms), operands.strides))
        self.depth = sizes.product(loop.extent for loop in self.loops)
        groups, columns = extent_of(operands.group), extent_of(operands.column)
        right_vectors = estimate(groups * self.depth * columns) / context.lanes
        self.problem = problem = Problem(
            self.dtype,
            rows=estimate(self.rows),
            row_height=estimate(row_height),
            depth=estimate(self.depth),
            columns=estimate(columns),
            groups=estimate(groups),
            left_bytes=estimate(left_bytes),
            finishing_cycles=self.epilogue.cycles,
            staging_cycles=staging_cycles,
            packing_cycles=0 if operands.weights is not None else 4 * right_vectors,
        )
        structure = (self.rows, row_height, groups, self.depth, columns)
        blocking = choose_blocking(self, problem, structure)
        self.panels = Panels(columns, blocking.vectors, context.lanes)
        self.columns, self.tile_columns = groups * self.panels.count, blocking.panels
        self.tile_rows = self.rows_for_any_size(blocking.rows, problem.rows, problem.left_bytes)
        self.cycles = blocking.cycles * context.threads
        self.flops = 2 * estimate(self.group.anchor.size * self.depth)
        self.slice = self._slice()
        self.in_registers = (
            not self.slice
            and isinstance(columns, int)
            and self.epilogue.work <= _MOST_INLINED_WORK
            and not self.epilogue.is_scattered(operands.column)
        )
        self.bias = self.epilogue.take_bias(operands.column) if self.in_registers else None

    def arithmetic(self, rows: int) -> float:
        return banded_cycles(self.problem, self.context.target, self.panels.vectors, rows)

    def _slice(self) -> int | None:
        """How much of the outermost loop to run at once, if a whole panel is too much.

        A slice must leave room in the cache. Weights are prefetched a slice ahead, so each thread
        also fetches one slice in vain, which counts when there are few rows.
        """
        extent, estimate = self.loops[0].extent, self.context.estimate
        panel_bytes = estimate(self.depth) * self.panels.width * self.dtype.itemsize
        most = self.context.target.l2_bytes // _PANEL_SHARE_OF_L2
        tile = tiles.tallest(self.context.target, self.dtype, self.panels.vectors)
        passes = -(-self.problem.rows * self.problem.row_height // tile.height)
        if 1 < passes <= _FEW_PASSES:
            most = min(most, passes * _SLICE_BYTES_FOR_A_PASS)
        count = -(-panel_bytes // most)
        if count < 2 or not isinstance(extent, int):
            return None
        granule = 4 if extent % 4 == 0 and len(self.loops) == 1 else 1
        return -(-extent // (count * granule)) * granule

    @abstractmethod
    def left_rows(self, code: Function, region: Region, scratch: str) -> Callable[[], str]:
        """Make the left operand ready. The result gives the address of the current row."""

    def staging_bytes(self, most_rows: Size) -> Size:
        return 0

    def _scratch_parts(self, most_rows: Size) -> list[Size]:
        row_bytes = self.panels.width * self.dtype.itemsize
        return [
            aligned(self.depth * row_bytes) if self.operands.weights is None else 0,
            aligned(most_rows * self.row_height * row_bytes) if self.slice else 0,
            aligned(self.staging_bytes(most_rows)),
        ]

    def scratch_bytes(self, most_rows: Size) -> Size:
        return sizes.total(self._scratch_parts(most_rows))

    def emit(self, code: Function, region: Region) -> None:
        operands, panels = self.operands, self.panels
        packing, partial, _ = self._scratch_parts(region.most_rows)
        left = self.left_rows(code, region, f"scratch + {code.size(packing + partial)}")
        weights = None if operands.weights is None else code.packed(panels.pack(operands.weights))
        with code.loop("panel", *region.columns) as position:
            group, panel = 0, position  # type: Size, Size
            if operands.group != 0:
                group, panel = position // panels.count, code.let("part", position % panels.count)
                code.define(operands.group, "group", group)
            start = code.let("first_column", panel * panels.width)
            for header, kind in zip(panels.headers(code.size(panel)), panels.kinds, strict=True):
                with code.block(header):
                    vectors, count = kind
                    stop = start + count
                    if not isinstance(count, int):
                        stop = code.let("stop", sizes.minimum(start + panels.width, count))
                    if weights:
                        offset = (operands.group * panels.padded_columns + start) * self.depth
                        address = f"{weights} + {code.size(offset)}"
                    else:
                        address = self._pack(code, vectors, Span(operands.column, start, stop))
                    writer = _PanelWriter(self, code, region, left, vectors, start, stop)
                    writer.emit(address, f"scratch + {code.size(packing)}")

    def _pack(self, code: Function, vectors: int, columns: Span) -> str:
        values, terms = Values(code), self.operands.terms
        packed = code.local_buffer("packed", self.dtype, "scratch")
        row = flatten(terms, [extent_of(term) for term in terms])
        offset = columns.variable - columns.start if columns.variable != 0 else 0
        place = packed.at(row * vectors * self.context.lanes + offset)
        with ExitStack() as nest:
            for term in terms[:-1]:
                nest.enter_context(code.over(term, "term"))
            inner = Span.whole(terms[-1])
            rearrange(values, self.operands.right, inner, columns, lambda x: values.store(place, x))
        return code.pointer(packed)


class _PanelWriter:
    """Writes the loops over a region's rows for one panel."""

    def __init__(
        self,
        product: Product,
        code: Function,
        region: Region,
        left: Callable[[], str],
        vectors: int,
        start: Size,
        stop: Size,
    ) -> None:
        self.product, self.code, self.region, self.left = product, code, region, left
        self.values, self.dtype, self.lanes = Values(code), product.dtype, code.context.lanes
        self.tile = tiles.tallest(code.context.target, self.dtype, vectors)
        self.width, self.start, self.stop = vectors * self.lanes, start, stop
        self.rows = (region.rows[0] * product.row_height, region.rows[1] * product.row_height)
        # What to add to a tile's row to count it from the region's first.
        self.rows_before = -self.rows[0]

    def emit(self, panel: str, partial_sums: str) -> None:
        code, product, c_type = self.code, self.product, element_type(self.dtype)
        if not product.slice:
            spilled = code.fresh("spilled")
            if not product.in_registers:
                code.line(f"_Alignas(64) {c_type} {spilled}[{self.tile.height * self.width}];")
            self._rows(product.loops, panel, 0, lambda row: spilled, "", "")
            return
        first, *inner = product.loops
        partial = code.declare(f"{c_type} *", "partial", f"({c_type} *)({partial_sums})")
        with code.loop("slice", 0, first.extent, product.slice) as done:
            count = code.let("terms", sizes.minimum(first.extent - done, product.slice))
            skipped = done * sizes.product(loop.extent for loop in inner) * self.width
            self._rows(
                [Terms(count, first.stride), *inner],
                f"{panel} + {code.size(skipped)}",
                done * first.stride,
                lambda row: f"{partial} + {code.size((row + self.rows_before) * self.width)}",
                code.size(done),
                f"if ({code.size(done + count)} == {code.size(first.extent)})",
            )

    def _rows(
        self,
        loops: Sequence[Terms],
        panel: str,
        offset: Size,
        spilled: Callable[[Size], str],
        resumed: str,
        when_complete: str,
    ) -> None:
        code, product, name = self.code, self.product, short_name(self.dtype)
        prefetch = self._prefetch(panel, sizes.product(loop.extent for loop in loops))
        divisor = None
        if product.slice and len(loops) == 1 and isinstance(product.loops[0].extent, int):
            divisor = int(np.gcd(product.slice, product.loops[0].extent))

        def tile_at(row: Size, height: int) -> None:
            def left(r: Size) -> str:
                code.define(product.operands.row, "left_row", row + r)
                return f"{self.left()} + {code.size(offset)}"

            def start(r: Size, v: Size) -> str:
                at = f"{spilled(row)} + {code.size(r * self.width + v * self.lanes)}"
                return f"{resumed} ? load_{name}({at}) : splat_{name}(0)"

            tile, first_value = Tile(height, self.tile.vectors), start if resumed else None
            if product.bias is not None:
                biases = code.fresh("biases")
                code.line(f"{vector_type(self.dtype)} {biases}[{tile.vectors}];")
                for vector in self._each_vector():
                    code.line(f"{biases}[{vector}] = {self.values.value(product.bias)};")
                first_value = lambda r, v: f"{biases}[{v}]"  # noqa: E731
            sums = tiles.multiply(
                *(code, self.dtype, tile, left, loops, panel),
                unroll_within=divisor,
                start=first_value,
                prefetches=[*prefetch, *self._prefetch_results(row + height)],
            )
            if product.in_registers:
                self._finish_in_registers(row, tile, sums)
            else:
                tiles.spill(code, self.dtype, tile, sums, spilled(row), self.width)

        def finish(row: Size, height: Size) -> None:
            with code.block(when_complete):
                self._finish_from_memory(row, height, spilled(row))

        counts, scale = self.region.row_counts, product.row_height
        then = None if product.in_registers else finish
        if product.operands.line is None:
            known = [x * scale for x in counts] if counts and isinstance(scale, int) else None
            tiles.over_rows(code, self.rows, known, self.tile.height, tile_at, then)
            return
        with code.loop("line", *self.region.rows) as line:
            code.define(product.operands.line, "at", line)
            self.rows_before = (line - self.region.rows[0]) * scale
            known = [scale] if isinstance(scale, int) else None
            tiles.over_rows(code, (0, scale), known, self.tile.height, tile_at, then)

    def _prefetch(self, panel: str, terms: Size) -> list[tiles.Prefetch]:
        product, context = self.product, self.code.context
        problem = product.problem
        rows = min(context.estimate(self.region.most_rows), max(problem.rows, 1))
        stay_cached = problem.weight_bytes < context.target.l2_bytes / 4
        if product.operands.weights is None or (stay_cached and problem.rows > 8 * rows):
            return []
        passes = tiles.tile_count(self.rows[1] - self.rows[0], self.tile)
        if not isinstance(product.rows, int):
            # Prefetches matter most at the small end of an open size, and cost little at the other.
            rows = min(rows, max(problem.rows // _RANGE_OF_SIZES, context.least(product.rows)))
        typical = max(-(-rows * problem.row_height // self.tile.height), 1)
        distance = terms * self.width
        if typical == 1:
            distance = _SLICE_BYTES_FOR_A_PASS // self.dtype.itemsize
        following = f"{panel} + {self.code.size(distance)}"
        row_bytes = self.width * self.dtype.itemsize
        return [tiles.prefetch_panel(self.code, following, row_bytes, passes, typical)]

    def _prefetch_results(self, row: Size) -> list[tiles.Prefetch]:
        """A short sum cannot hide the wait for a large result, or for a skip connection."""
        code, product, context = self.code, self.product, self.code.context
        operands, epilogue = product.operands, product.epilogue
        own_bytes = context.estimate(byte_count(product.group.result)) / context.threads
        short = len(product.loops) == 1 and sizes.at_most(product.depth, _SHORT_SUM)
        if not short or own_bytes < context.target.l2_bytes / 2:
            return []
        places = []
        for load in (epilogue.place, *expr.loads(epilogue.body)):
            form = affine(load.indices[0], (operands.row, operands.column))
            is_far = load.tensor not in code.names and load.dtype == self.dtype
            if is_far and form and form.strides[0] != 0 and form.strides[1] == 1:
                start = f"{code.pointer(load.tensor)} + {code.size(form.at((row, self.start)))}"
                places.append((start, form.strides[0]))
        return [tiles.prefetch_rows(code, places, self.dtype, self.width)]

    def _each_vector(self) -> Iterator[int]:
        """The caller's loop body is written within a block for each vector of the panel."""
        column = self.product.operands.column
        for vector in range(self.tile.vectors):
            first = self.start + vector * self.lanes
            valid = self.stop - first
            mask = None if sizes.at_most(self.lanes, valid) else f"first_lanes({valid})"
            with self.code.block(), self.values.across(column, mask):
                self.code.define(column, "column", first)
                yield vector

    def _finish_in_registers(self, row: Size, tile: Tile, sums: str) -> None:
        code, operands, epilogue = self.code, self.product.operands, self.product.epilogue
        for vector in self._each_vector():
            self.values.hoist(epilogue.body, [operands.row])
            with code.loop("r", 0, tile.height, unroll=True) as r:
                code.define(operands.row, "result_row", row + r)
                epilogue.finish(self.values, f"{sums}[{r}][{vector}]")

    def _finish_from_memory(self, row: Size, height: Size, spilled: str) -> None:
        code, operands = self.code, self.product.operands
        with code.loop("r", 0, height, unroll=False) as r:
            code.define(operands.row, "result_row", row + r)

            def finish() -> None:
                column = operands.column - self.start if operands.column != 0 else 0
                at = f"{spilled} + {code.size(r * self.width + column)}"
                self.product.epilogue.finish(self.values, f"load_{short_name(self.dtype)}({at})")

            self.values.sweep(operands.column, "column", self.start, self.stop, finish)
