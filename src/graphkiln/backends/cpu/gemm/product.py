"""What matmul and convolution share: register tiles over panels of the right operand."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from graphkiln.backends.common.indices import extent_of
from graphkiln.backends.cpu.codegen.transposes import Span, rearrange
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.gemm import tiles
from graphkiln.backends.cpu.gemm.blocking import Problem, banded_cycles, choose_blocking
from graphkiln.backends.cpu.gemm.dequantize import Dequantizer
from graphkiln.backends.cpu.gemm.micro_kernel import micro_kernel_for
from graphkiln.backends.cpu.gemm.panel_writer import PanelWriter, choose_prefetches
from graphkiln.backends.cpu.gemm.panels import STRIP, Panels, Slice, Strips, strip_steps
from graphkiln.backends.cpu.gemm.tiles import Terms
from graphkiln.backends.cpu.template import Epilogue, Region, Template, aligned
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import flatten
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Expr
from graphkiln.ir.quantized_matrix import QuantizedMatrix
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import constant
from graphkiln.plan.groups import Group

_PANEL_SHARE_OF_L2 = 5
# Smaller weights are never cut into strips, which leaves every target all its register tiles.
_LEAST_IN_STRIPS = 2**14
_FEW_PASSES = 10
_SLICE_BYTES_FOR_A_PASS = 8192
_LEAST_SLICE_BYTES = 8192
# A float32 sum that may have more terms is taken in slices, each from zero, to keep its digits.
_LONG_SUM = 8192
_LONG_SUM_SLICE = 1024


@dataclass(frozen=True)
class Operands:
    """A product in terms of a template's own variables.

    `terms` are the sum's variables, outermost first, and `strides` the left operand's steps along
    them. `right` is one element by address or, if it is known at compile time, all of it: coded, or
    as an array of [groups, *terms, columns]. If there is a `line`, it counts the template's rows,
    and `row` counts within one; otherwise `row` counts through them all. `zero` is the left
    operand's code for nothing.
    """

    group: Size
    line: Size | None
    row: Size
    column: Size
    terms: Shape
    strides: Shape
    right: Expr | np.ndarray[Any, Any] | QuantizedMatrix
    result: Shape
    zero: int = 0


class Product(Template):
    """A row is `row_height` rows of the matrices, and a column is one panel of one group."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        left = group.anchor.op.direct_operands[0]
        self.micro_kernel = micro_kernel_for(left.dtype, context.target)

    def configure(
        self, operands: Operands, row_height: Size, left_bytes: Size, staging_cycles: float = 0
    ) -> None:
        context, estimate = self.context, self.context.estimate
        self.operands, self.row_height, self.dtype = operands, row_height, self.group.anchor.dtype
        self.epilogue = Epilogue(self.group, context, operands.result)
        self.terms = tiles.merged(map(Terms, map(extent_of, operands.terms), operands.strides))
        *outer, last = self.terms
        if (count := self.micro_kernel.terms) > 1:
            if last.stride != 1 and last.extent != 1:
                outer, last = self.terms.copy(), Terms(1, 1)
                self.terms.append(last)
            last = Terms(sizes.ceildiv(last.extent, count), count)
        self.loops = [*outer, last]
        self.depth = sizes.product(loop.extent for loop in self.loops)
        groups, columns = extent_of(operands.group), extent_of(operands.column)
        right_vectors = estimate(groups * self.depth * columns) / context.lanes
        right = operands.right
        self.dequantizer = (
            Dequantizer(right, context) if isinstance(right, QuantizedMatrix) else None
        )
        vector_cycles = self.dequantizer.cycles if self.dequantizer else 4 * isinstance(right, Expr)
        # Strips that are one vector wide rule out no tile, and memory serves them faster.
        self.in_strips = (
            (context.shares_weights or context.lanes == STRIP)
            and isinstance(right, np.ndarray)
            and right.size >= _LEAST_IN_STRIPS
            and right.shape[-1] >= STRIP
        )
        self.stored_steps = strip_steps(self.depth) if self.in_strips else self.depth
        self.problem = problem = Problem(
            self.micro_kernel,
            rows=estimate(self.rows),
            row_height=estimate(row_height),
            depth=estimate(self.depth),
            columns=estimate(columns),
            groups=estimate(groups),
            left_bytes=estimate(left_bytes),
            finishing_cycles=self.epilogue.cycles,
            staging_cycles=staging_cycles,
            packing_cycles=vector_cycles * right_vectors,
            compression=self.dequantizer.compression if self.dequantizer else 1,
            granule=STRIP // context.lanes if self.in_strips else 1,
            is_open=not isinstance(self.rows, int),
        )
        blocking = choose_blocking(self, problem)
        self.panels = Panels(columns, blocking.vectors, context.lanes)
        self.columns, self.tile_columns = groups * self.panels.count, blocking.panels
        self.tile_rows = self.rows_for_any_size(blocking.rows, problem.rows, problem.left_bytes)
        self.cycles = blocking.cycles * context.threads
        anchor, terms = self.group.anchor, sizes.product(x.extent for x in self.terms)
        self.operations = {anchor.op.direct_operands[0].dtype: 2 * anchor.size * terms}
        self.is_long = self.dtype == FLOAT32 and not sizes.at_most(self.depth, _LONG_SUM)
        self.slice = self._slice()
        self.prefetches = choose_prefetches(self)
        self.in_registers = (
            not self.slice
            and isinstance(columns, int)
            and self.epilogue.is_short
            and not self.epilogue.is_scattered(operands.column)
        )
        self.bias: Expr | None = None
        if self.micro_kernel.terms > 1:
            self.bias = self.epilogue.take_bias(operands.column) + self._correction()
        elif self.in_registers:
            self.bias = self.epilogue.take_bias(operands.column)

    def _correction(self) -> Expr:
        """What a sum lacks because the tile's codes for nothing are not 0."""
        operands, excess = self.operands, self.operands.zero - self.micro_kernel.shift
        if excess == 0:
            return expr.const(0, self.dtype)
        weights = operands.right
        assert isinstance(weights, np.ndarray)
        totals = weights.sum(tuple(range(1, weights.ndim - 1)), self.dtype)
        table = self.context.buffer(constant(totals * -excess))
        return table.at(operands.group * weights.shape[-1] + operands.column)

    def arithmetic(self, rows: int) -> float:
        return banded_cycles(self.problem, self.context.target, self.panels.vectors, rows)

    def _slice(self) -> int | None:
        """How much of the outermost loop to run at once, if a whole panel is too much.

        A slice must leave room in the cache. Weights are prefetched a slice ahead, so each thread
        also fetches one slice in vain, which counts when there are few rows.
        """
        extent, estimate = self.loops[0].extent, self.context.estimate
        panel_bytes = estimate(self.depth) * self.panels.width * self.micro_kernel.panel.itemsize
        most = self.context.target.l2_bytes // _PANEL_SHARE_OF_L2
        tile = tiles.tallest(self.context.target, self.micro_kernel, self.panels.vectors)
        passes = -(-self.problem.rows * self.problem.row_height // tile.height)
        if 1 < passes <= _FEW_PASSES:
            most = min(most, passes * _SLICE_BYTES_FOR_A_PASS)
        if self.dequantizer and passes <= _FEW_PASSES:
            most = self.context.target.l1_bytes // 2
        if not isinstance(extent, int):
            return _LONG_SUM_SLICE if self.is_long else None
        granule = 4 if extent % 4 == 0 and len(self.loops) == 1 else 1
        granule = self.dequantizer.run if self.dequantizer else granule
        fewest = -(-estimate(self.depth) // (_LONG_SUM // 2)) if self.is_long else 1
        best = max(-(-panel_bytes // most), fewest)
        others = (
            x
            for x in (2 * best, -(-best // 2), 4 * best, 1)
            if fewest <= x <= best or best < x <= panel_bytes // _LEAST_SLICE_BYTES
        )
        lengths = [-(-extent // (x * granule)) * granule if x > 1 else 0 for x in (best, *others)]
        return self.setting(f"slice for {self.panels.vectors} vectors", lengths) or None

    @abstractmethod
    def left_rows(self, code: Function, region: Region, scratch: str) -> Callable[[], str]:
        """Make the left operand ready. The result gives the address of the current row."""

    def staging_bytes(self, most_rows: Size) -> Size:
        return 0

    def _scratch_parts(self, most_rows: Size) -> list[Size]:
        row_bytes = self.panels.width * self.dtype.itemsize
        made = self.depth if isinstance(self.operands.right, Expr) else 0
        if self.dequantizer:
            made = (
                self.slice or sizes.ceildiv(self.depth, self.dequantizer.run) * self.dequantizer.run
            )
        return [
            aligned(made * row_bytes),
            aligned(most_rows * self.row_height * row_bytes) if self.slice else 0,
            # The last step of a row may reach beyond it, where it meets weights of 0.
            aligned(self.staging_bytes(most_rows) + 4 * (self.micro_kernel.terms > 1)),
        ]

    def scratch_bytes(self, most_rows: Size) -> Size:
        return sizes.total(self._scratch_parts(most_rows))

    def emit(self, code: Function, region: Region) -> None:
        operands, panels = self.operands, self.panels
        packing, sums, _ = self._scratch_parts(region.most_rows)
        left = self.left_rows(code, region, f"scratch + {code.size(packing + sums)}")
        source = self._source(code)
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
                    writer = PanelWriter(self, code, region, left, vectors, start, stop)
                    slices = partial(source, Span(operands.column, start, stop), vectors)
                    writer.emit(slices, f"scratch + {code.size(packing)}")

    def _source(self, code: Function) -> Callable[[Span, int, Size, Size], Slice]:
        """Gives a panel's slice, by its columns and vectors and turns of the outermost loop."""
        if self.dequantizer:
            return self.dequantizer.source(code, self.panels)
        if isinstance(self.operands.right, Expr):
            return partial(self._rearranged, code, self.operands.right)
        weights = self.operands.right
        assert isinstance(weights, np.ndarray)
        if self.micro_kernel.terms > 1:
            extents = [self.context.estimate(x.extent) for x in self.terms]
            weights = self.micro_kernel.grouped(weights.reshape(-1, *extents, weights.shape[-1]))
        layout = Panels(self.panels.columns, 1, STRIP) if self.in_strips else self.panels
        steps = self.context.estimate(self.stored_steps)
        packed = layout.pack(weights, steps, flush_denormals=self.keeps_denormals)
        return partial(self._stored, code, code.packed(packed), layout)

    def _before(self, width: int, turn: Size) -> Size:
        return turn * sizes.product(x.extent for x in self.loops[1:]) * width

    def _stored(
        self,
        code: Function,
        weights: str,
        layout: Panels,
        columns: Span,
        vectors: int,
        first: Size,
        count: Size,
    ) -> Slice:
        width, strips = vectors * self.context.lanes, None
        if self.in_strips:
            ends = f"{code.size(first + count)} == {code.size(self.loops[0].extent)}"
            width, strips = STRIP, Strips(-(-width // STRIP), STRIP * self.stored_steps, ends)
        panel = (self.operands.group * layout.padded_columns + columns.start) * self.stored_steps
        address = f"{weights} + {code.size(panel + self._before(width, first))}"
        return Slice(address, address, width * self.micro_kernel.panel.itemsize, strips)

    def _rearranged(
        self, code: Function, right: Expr, columns: Span, vectors: int, first: Size, count: Size
    ) -> Slice:
        """The whole panel is packed along with its first slice."""
        values, terms = Values(code), self.operands.terms
        packed = code.local_buffer("packed", self.dtype, "scratch")
        row = flatten(terms, [extent_of(term) for term in terms])
        offset = columns.variable - columns.start if columns.variable != 0 else 0
        place = packed.at(row * vectors * self.context.lanes + offset)
        with code.block(f"if ({code.size(first)} == 0)" * (first != 0)), ExitStack() as nest:
            for term in terms[:-1]:
                nest.enter_context(code.over(term, "term"))
            inner = Span.whole(terms[-1])
            rearrange(values, right, inner, columns, lambda x: values.store(place, x))
        skipped = self._before(vectors * self.context.lanes, first)
        return Slice(f"{code.pointer(packed)} + {code.size(skipped)}")
