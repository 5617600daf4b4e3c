"""Direct convolution that skips the taps in the padding, for windows that reach far past the edge.

Each tap is a GEMM of its own, whose rows are the pixels at which that tap lies inside the image.
Its products are added to those pixels' sums in scratch memory. The image is read where it lies.
"""

import math
from contextlib import ExitStack

import numpy as np

from graphkiln.backends.cpu.codegen.transposes import Span
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.gemm import tiles
from graphkiln.backends.cpu.gemm.blocking import BlockedTemplate, Problem
from graphkiln.backends.cpu.gemm.micro_kernel import micro_kernel_for
from graphkiln.backends.cpu.template import Epilogue, Region, aligned
from graphkiln.backends.cpu.templates.lines import ImageLines
from graphkiln.ir import primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group

# With fewer channels, fetching and storing the sums for each tap costs more than is saved.
_LEAST_DEPTH = 16
_MOST_INSIDE = 0.75
# So wide a padding may be much of an open side.
_WIDE_PADDING = 4
# The channels of one slice of a panel, which stays in the cache while a tap's pixels pass.
_MOST_IN_A_SLICE = 512
# Adding a register tile to the sums takes as long as this many terms.
_TERMS_FOR_A_SLICE = 6


def suits_clipping(result: Tensor, estimate: Estimate) -> bool:
    op = result.op
    assert isinstance(op, primitives.Conv)
    if result.dtype != FLOAT32 or op.weights.value is None or op.weights.size == 0:
        return False
    axes = zip(op.dilations, op.padding, strict=True)
    reaches_far = any(step > 1 and estimate(before) >= _WIDE_PADDING for step, before in axes)
    return estimate(op.weights.shape[-2]) >= _LEAST_DEPTH and (
        reaches_far or _share_inside(result, estimate) <= _MOST_INSIDE
    )


def _share_inside(result: Tensor, estimate: Estimate) -> float:
    """Of all the taps of all the windows."""
    op, share = result.op, 1.0
    assert isinstance(op, primitives.Conv)
    for axis, (stride, dilation) in enumerate(zip(op.strides, op.dilations, strict=True)):
        count, extent = estimate(result.shape[axis + 1]), estimate(op.image.shape[axis + 1])
        starts = np.arange(estimate(op.weights.shape[axis])) * dilation - estimate(op.padding[axis])
        first, stop = (np.clip(-((starts - end) // stride), 0, count) for end in (0, extent))
        share *= float(np.mean(stop - first)) / count if count else 1
    return share


class ClippedConvolution(BlockedTemplate):
    """A row is a position on the first spatial axis, and a column is one panel of one group."""

    name = "clipped_conv"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op, estimate = group.anchor.op, context.estimate
        assert isinstance(op, primitives.Conv)
        batch, *spatial, filters = group.anchor.shape
        *self.window, self.depth, _ = map(estimate, op.weights.shape)
        self.op, self.lines, self.filters = (
            op,
            ImageLines.of(group.anchor),
            estimate(filters) // op.groups,
        )
        self.rows, self.row_height = batch * spatial[0], sizes.product(spatial[1:])
        self.at = tuple(map(self.variable, (batch, *spatial)))
        self.member, self.column = self.variable(op.groups), self.variable(self.filters)
        self.epilogue = Epilogue(
            group, context, (*self.at, self.member * self.filters + self.column)
        )
        longest = min(self.depth, _MOST_IN_A_SLICE)
        divisors = (n for n in range(longest, longest // 4, -1) if self.depth % n == 0)
        self.slice = next(divisors, self.depth)

        taps = math.prod(self.window) * _share_inside(group.anchor, estimate)
        problem = Problem(
            micro_kernel_for(FLOAT32, context.target),
            rows=estimate(self.rows),
            row_height=estimate(self.row_height),
            depth=math.ceil(taps * self.depth * (1 + _TERMS_FOR_A_SLICE / self.slice)),
            columns=self.filters,
            groups=op.groups,
            left_bytes=estimate(context.byte_count(op.image)),
            finishing_cycles=self.epilogue.cycles,
        )
        self.block(problem, self.filters, op.groups)
        self.operations = {FLOAT32: 2 * group.anchor.size * round(taps * self.depth)}
        self.title = self.titled(*self.window, self.depth, filters, at=spatial)

    def _sum_bytes(self, most_rows: Size) -> Size:
        return aligned(most_rows * self.row_height * self.panels.width * FLOAT32.itemsize)

    def scratch_bytes(self, most_rows: Size) -> Size:
        return self._sum_bytes(most_rows) + aligned(most_rows * self.row_height * 16)

    def emit(self, code: Function, region: Region) -> None:
        panels, taps, weights = self.panels, math.prod(self.window), self.op.weights.value
        assert weights is not None
        by_group = weights.reshape(-1, self.op.groups, self.filters).swapaxes(0, 1)
        packed = code.packed(panels.pack(by_group, flush_denormals=self.keeps_denormals))
        code.line("float *totals = (float *)scratch;")
        listed = f"(void *)(scratch + {code.size(self._sum_bytes(region.most_rows))})"
        code.line(f"struct {{ const float *pixel; float *total; }} *inside = {listed};")
        pixels = (region.rows[1] - region.rows[0]) * self.row_height
        with code.loop("panel", *region.columns) as position:
            panel = code.let("part", position % panels.count)
            code.define(self.member, "group", position // panels.count)
            start = code.let("first_filter", panel * panels.width)
            skipped = (self.member * panels.padded_columns + start) * taps * self.depth
            code.line(f"__builtin_memset(totals, 0, {code.size(pixels * panels.width * 4)});")
            with code.loop("tap", 0, taps, unroll=False) as tap:
                count = self._list_pixels(code, region, unflatten(tap, self.window))
                for header, vectors, _ in panels.cases(code.size(panel)):
                    with code.block(header):
                        offset = skipped + tap * self.depth * vectors * self.context.lanes
                        self._multiply(
                            code, region, count, f"{packed} + {code.size(offset)}", vectors
                        )
            for header, _, filters in panels.cases(code.size(panel)):
                with code.block(header):
                    self._finish(code, region, Span(self.column, start, start + filters))

    def _each_pixel(self, code: Function, region: Region, nest: ExitStack) -> str:
        """Opens the loops over a region's pixels, and gives the pointer to one's sums."""
        following = code.declare("float *", "following", "totals")
        line = nest.enter_context(code.loop("line", *region.rows, unroll=False))
        for variable, value in zip(self.at, self.lines.split(line), strict=False):
            code.define(variable, "at", value)
        for variable in self.at[2:]:
            nest.enter_context(code.over(variable, "at", unroll=False))
        total = code.declare("float *", "total", following)
        code.line(f"{following} += {self.panels.width};")
        return total

    def _list_pixels(self, code: Function, region: Region, tap: Shape) -> Size:
        """Fills `inside` for one tap, and gives the length of that list."""
        op, count = self.op, code.declare("int64_t", "count", "0")
        source, layout = self.strided(op.image)
        image = code.pointer(self.context.buffer(source))
        axes = zip(self.at[1:], op.strides, tap, op.dilations, op.padding, strict=True)
        read = [i * stride + k * dilation - before for i, stride, k, dilation, before in axes]
        with ExitStack() as nest:
            total = self._each_pixel(code, region, nest)
            holds = " && ".join(
                f"(uint64_t)({code.size(position)}) < (uint64_t)({code.size(extent)})"
                for position, extent in zip(read, op.image.shape[1:-1], strict=True)
            )
            with code.block(f"if ({holds})"):
                offset = code.size(layout.at((self.at[0], *read, self.member * self.depth)))
                code.line(f"inside[{count}].pixel = {image} + {offset};")
                code.line(f"inside[{count}++].total = {total};")
        return code.symbol(count)

    def _multiply(
        self, code: Function, region: Region, count: Size, panel: str, vectors: int
    ) -> None:
        context, micro_kernel = self.context, self.problem.micro_kernel
        width, step = vectors * context.lanes, self.strided(self.op.image)[1].strides[-1]
        most = tiles.tallest(context.target, micro_kernel, vectors).height
        typical = max(context.estimate(region.most_rows * self.row_height) // (2 * most), 1)
        with code.loop("slice", 0, self.depth, self.slice, unroll=False) as first:
            weights = f"{panel} + {code.size(first * width)}"
            passes = sizes.maximum(sizes.ceildiv(count, most), 1)
            ahead = tiles.prefetch_panel(
                code, f"{weights} + {self.slice * width}", width * 4, passes, typical
            )

            def tile_at(row: Size, height: Size) -> None:
                tile = tiles.tile_of(height, vectors)
                sums = tiles.multiply(
                    code,
                    micro_kernel,
                    tile,
                    left=lambda r: (
                        f"inside[{code.size(row + r)}].pixel + {code.size(first * step)}"
                    ),
                    loops=[tiles.Terms(self.slice, step)],
                    panel=weights,
                    prefetches=[ahead],
                )
                with tiles.each_sum(code, tile) as (r, v):
                    place = f"inside[{code.size(row + r)}].total + {code.size(v * context.lanes)}"
                    code.line(f"store_f32({place}, load_f32({place}) + {sums}[{r}][{v}]);")

            tiles.over_rows(code, (0, count), None, most, tile_at, edge=tile_at)

    def _finish(self, code: Function, region: Region, filters: Span) -> None:
        values, column = Values(code), self.column - filters.start if self.column != 0 else 0
        with ExitStack() as nest:
            total = self._each_pixel(code, region, nest)

            def vector() -> None:
                self.epilogue.finish(values, f"load_f32({total} + {code.size(column)})")

            values.vector_loop(self.column, "filter", filters.start, filters.stop, vector)
