"""Winograd convolution, F(2,3) and F(4,3): fewer multiplications, paid for with larger weights.

Each tile of the image is transformed into points. Every point is a GEMM of its own, over
the channels, and the points of a tile are then transformed back into its pixels. In a dilated
convolution a tile's pixels lie as far apart as the taps do, so neighbouring tiles interleave.

The transforms mix a tile's pixels, so one that dwarfs its neighbours, such as a raster's mark for
missing data, would swamp results whose windows do not hold it. Such a tile is convolved directly.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from graphkiln.backends.cpu.codegen.transposes import Span
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.gemm import tiles
from graphkiln.backends.cpu.gemm.blocking import BlockedTemplate, Problem
from graphkiln.backends.cpu.gemm.micro_kernel import micro_kernel_for
from graphkiln.backends.cpu.gemm.panels import STRIP, Panels
from graphkiln.backends.cpu.template import Chaining, Epilogue, Region, Template, aligned
from graphkiln.backends.cpu.templates.lines import ImageLines
from graphkiln.ir import primitives, sizes
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group

# Points on both sides of 1 lose fewer digits than the usual 1 and 2. winograd.h has them too.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_GAPS = (_POINTS[:, None] - _POINTS + np.eye(len(_POINTS))).prod(1, keepdims=True)
_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.vstack([np.vander(_POINTS, 3, increasing=True) / _GAPS, [0, 0, 1]]),
}
TILE_SIZES = tuple(_WEIGHT_TRANSFORMS)
# For each point of a vector of channels. Stores to the second-level cache dominate.
_INPUT_CYCLES = 5
_OUTPUT_CYCLES = 4

_MOST_OPEN_DILATION = 4

# A tile's image, and the line and the column of its first result.
Corner: TypeAlias = tuple[Size, Size, Size]


def suits_winograd(group: Group, template: Template) -> bool:
    op = group.anchor.op
    assert isinstance(op, primitives.Conv)
    return (
        op.weights.shape[:-2] == (3, 3)
        and op.strides == (1, 1)
        and all(map(_fills_tiles, group.anchor.shape[1:3], op.dilations))
        and group.anchor.dtype == FLOAT32
        and op.weights.value is not None
        and op.weights.size != 0
        and template.strided(op.image)[1].strides[-1] == 1
        # A transform would turn an infinite weight into NaN.
        and bool(np.isfinite(op.weights.value).all())
    )


def _fills_tiles(extent: Size, dilation: int) -> bool:
    """An open side may be so short that each tile of a wide dilation holds a single pixel."""
    return isinstance(extent, int) or dilation <= _MOST_OPEN_DILATION


def _tiles_along(extent: Size, tile: int, dilation: int) -> Size:
    """Each stretch of `tile * dilation` pixels is shared among `dilation` tiles."""
    if dilation == 1:
        return sizes.ceildiv(extent, tile)
    stretch = tile * dilation
    return extent // stretch * dilation + sizes.minimum(extent % stretch, dilation)


class Winograd(BlockedTemplate):
    """A row is one line of tiles, and a column is one panel of one group."""

    def __init__(self, group: Group, context: Context, tile: int) -> None:
        super().__init__(group, context)
        op, estimate, lanes = group.anchor.op, context.estimate, context.lanes
        assert isinstance(op, primitives.Conv)
        self.name = f"winograd{tile}"
        self.op, self.tile, self.points = op, tile, (tile + 2) ** 2
        batch, self.height, self.width, filters = group.anchor.shape
        down = _tiles_along(self.height, tile, op.dilations[0])
        self.lines = replace(ImageLines.of(group.anchor, tile), written=down)
        self.rows, self.across = batch * down, _tiles_along(self.width, tile, op.dilations[1])
        self.channels, self.depth = estimate(op.image.shape[3]), estimate(op.weights.shape[2])
        self.groups = self._groups()
        self.filters = estimate(filters) // self.groups
        self.at = tuple(map(self.variable, (*group.anchor.shape[:3], self.filters)))
        self.member = self.variable(self.groups)
        self.epilogue = Epilogue(
            group, context, (*self.at[:3], self.member * self.filters + self.at[3])
        )
        # Points that lay a multiple of 512 bytes apart would crowd a few sets of the cache.
        padded = -(-self.channels // lanes) * lanes
        self.point_stride = padded + 16 if padded % 128 == 0 else padded

        points = estimate(self.rows * self.across) * self.points
        problem = Problem(
            micro_kernel_for(FLOAT32, context.target),
            rows=estimate(self.rows),
            row_height=estimate(self.across),
            depth=self.depth,
            columns=self.filters,
            groups=self.groups,
            left_bytes=points * padded * 4,
            finishing_cycles=self.epilogue.cycles
            + points * estimate(filters) / lanes * _OUTPUT_CYCLES,
            repeats=self.points,
            staging_cycles=points * padded / lanes * _INPUT_CYCLES,
        )
        self.block(problem, self.filters, self.groups)
        self.points_ahead = self.setting("points_ahead", (1, 2, 0))
        products = self.rows * self.across * self.points * self.depth * filters
        self.operations = {FLOAT32: 2 * products}
        self.title = self.titled(self.depth, filters, at=(self.height, self.width))
        if self.lines.can_chain and op.dilations[0] == 1:
            even = batch == 1 or self.height % tile == 0
            source = self.strided(op.image)[0] if self.is_dense(op.image) else None
            length = tile * self.width * filters if even else None
            self.chaining = Chaining(length, source, self.lines, problem.weight_bytes)

    def _groups(self) -> int:
        """How many sets of filters have panels of their own."""
        return self.op.groups

    def _by_group(self, weights: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """From [..., filters] to [groups, terms, a group's filters]."""
        return weights.reshape(-1, self.groups, self.filters).swapaxes(0, 1)

    def bytes_read(self, operand: Tensor) -> Size:
        is_weights = operand is self.op.weights
        return self.problem.weight_bytes if is_weights else super().bytes_read(operand)

    def _input_bytes(self, most_rows: Size) -> Size:
        return aligned(most_rows * self.across * self.points * self.point_stride * 4)

    def _product_bytes(self, most_rows: Size) -> Size:
        return aligned(most_rows * self.across * self.points * self.panels.width * 4)

    def scratch_bytes(self, most_rows: Size) -> Size:
        flags = aligned(most_rows * self.across)
        return self._input_bytes(most_rows) + self._product_bytes(most_rows) + flags

    def _weights(self) -> np.ndarray[Any, Any]:
        weights, transform = self.op.weights.value, _WEIGHT_TRANSFORMS[self.tile]
        assert weights is not None
        points = np.kron(transform, transform) @ weights.reshape(9, -1)
        points = self._by_group(points.astype(np.float32))
        return self.panels.pack(points, flush_denormals=self.keeps_denormals)

    def _channel_gains(self) -> np.ndarray[Any, Any]:
        """Each channel's share of the squared weights, over filters that are scaled alike."""
        assert self.op.weights.value is not None
        squares = np.square(self.op.weights.value, dtype=np.float64).sum((0, 1))
        shares = squares / np.maximum(squares.sum(0), np.finfo(np.float64).tiny)
        shares = shares.reshape(self.depth, self.op.groups, -1).mean(2).T.ravel()
        return np.pad(shares.astype(np.float32), (0, -self.channels % STRIP))

    def emit(self, code: Function, region: Region) -> None:
        code.unit.include("winograd.h")
        count = code.let("tiles", (region.rows[1] - region.rows[0]) * self.across)
        code.line("float *points = (float *)scratch;")
        offset = self._input_bytes(region.most_rows)
        code.line(f"float *products = (float *)(scratch + {code.size(offset)});")
        offset += self._product_bytes(region.most_rows)
        code.line(f"char *has_outlier = scratch + {code.size(offset)};")
        with code.block("if (!staged)"), code.loop("tile", 0, count) as tile:
            self._transform_input(code, tile, self._corner(code, region, tile))
        weights = code.packed(self._weights())
        with code.loop("panel", *region.columns) as position:
            panel: Size = position
            if self.groups > 1:
                panel = code.let("part", position % self.panels.count)
                code.define(self.member, "group", position // self.panels.count)
            start = code.let("first_filter", panel * self.panels.width)
            skipped = self.member * self.panels.padded_columns + start
            address = f"{weights} + {code.size(skipped * self.points * self.depth)}"
            for header, vectors, filters in self.panels.cases(code.size(panel)):
                with code.block(header):
                    self._multiply(code, region, count, address, vectors)
                    with code.loop("tile", 0, count) as tile:
                        corner = self._corner(code, region, tile)
                        span = Span(self.at[3], start, start + filters)
                        code.define(self.at[0], "image", corner[0])
                        with code.block(f"if (__builtin_expect(has_outlier[{tile}], 0))"):
                            self._convolve_directly(code, corner, span)
                        with code.block("else"):
                            self._transform_output(code, tile, corner, vectors, span)

    def _corner(self, code: Function, region: Region, tile: Size) -> Corner:
        image, line = self.lines.split(code.let("line", region.rows[0] + tile // self.across))
        top, side = (
            k // dilation * dilation * self.tile + k % dilation
            for k, dilation in zip((line, tile % self.across), self.op.dilations, strict=True)
        )
        return image, code.let("top", top), code.let("side", side)

    def _pixel(self, corner: Corner, axis: int, offset: Size) -> Size:
        return corner[axis] + offset * self.op.dilations[axis - 1]

    def _find_pixels(self, code: Function, corner: Corner, *, unroll: bool) -> None:
        """Declares `pixels`, a pointer to each pixel that a tile reads."""
        source, layout = self.strided(self.op.image)
        side = self.tile + 2
        zeros = code.packed(np.zeros(self.channels, np.float32))
        code.line(f"const float *pixels[{self.points}];")
        with (
            code.loop("y", 0, side, unroll=False) as y,
            code.loop("x", 0, side, unroll=unroll) as x,
        ):
            above, beside = self.op.padding
            at = (self._pixel(corner, 1, y) - above, self._pixel(corner, 2, x) - beside)
            inside = " & ".join(
                f"((uint64_t)({code.size(position)}) < (uint64_t)({code.size(extent)}))"
                for position, extent in zip(at, self.op.image.shape[1:3], strict=True)
            )
            pointer = code.pointer(self.context.buffer(source))
            pixel = f"{pointer} + {code.size(layout.at((corner[0], *at, 0)))}"
            code.line(f"pixels[{y} * {side} + {x}] = {inside} ? {pixel} : {zeros};")

    def _transform_input(self, code: Function, tile: Size, corner: Corner) -> None:
        self._find_pixels(code, corner, unroll=True)
        to = f"points + {code.size(tile * self.points * self.point_stride)}, {self.point_stride}"
        lanes, rest = self.context.lanes, self.channels % self.context.lanes
        gains = code.packed(self._channel_gains())
        call = f"gk_winograd_input({self.tile}, pixels, {{}}, {{}}, first_lanes({rest}), {to}"
        call += f", {gains}, &energy);"
        code.line("gk_tile_energy energy = {0};")
        with code.loop("channel", 0, self.channels - rest, lanes, unroll=False) as channel:
            code.line(call.format(channel, 0))
        if rest:
            code.line(call.format(self.channels - rest, 1))
        room = (self.height - corner[1], self.width - corner[2])
        left = ", ".join(map(code.size, map(sizes.ceildiv, room, self.op.dilations)))
        found = f"gk_has_outlier({self.tile}, &energy, pixels, {gains}, {self.channels}, {left})"
        code.line(f"has_outlier[{tile}] = {found};")

    def _multiply(
        self, code: Function, region: Region, count: Size, panel: str, vectors: int
    ) -> None:
        context, width = self.context, vectors * self.context.lanes
        most = tiles.tallest(context.target, self.problem.micro_kernel, vectors)
        rows = min(context.estimate(region.most_rows), max(self.problem.rows, 1))
        typical = max(-(-rows * self.problem.row_height // most.height), 1)
        counts = None
        if region.row_counts and isinstance(self.across, int):
            counts = [x * self.across for x in region.row_counts]
        with code.loop("point", 0, self.points) as point:
            weights = f"{panel} + {code.size(point * self.depth * width)}"
            ahead = f"{weights} + {self.points_ahead * self.depth * width}"
            passes = sizes.ceildiv(count, most.height)
            prefetches = []
            if self.points_ahead:
                prefetches.append(tiles.prefetch_panel(code, ahead, width * 4, passes, typical))

            def tile_at(row: Size, height: int) -> None:
                def left(r: Size) -> str:
                    position = (row + r) * self.points + point
                    channel = self.member * self.depth
                    return f"points + {code.size(position * self.point_stride + channel)}"

                tile, terms = tiles.Tile(height, vectors), [tiles.Terms(self.depth, 1)]
                sums = tiles.multiply(
                    code,
                    self.problem.micro_kernel,
                    tile,
                    left=left,
                    loops=terms,
                    panel=weights,
                    prefetches=prefetches,
                )
                to = f"products + {code.size((row * self.points + point) * width)}"
                tiles.spill(code, FLOAT32, tile, sums, to, self.points * width)

            tiles.over_rows(code, (0, count), counts, most.height, tile_at)

    def _transform_output(
        self, code: Function, tile: Size, corner: Corner, vectors: int, filters: Span
    ) -> None:
        width, column = vectors * self.context.lanes, filters.variable
        offset = tile * self.points * width + (column - filters.start if column != 0 else 0)

        def transform() -> None:
            products = f"products + {code.size(offset)}"
            code.line(f"gk_winograd_output({self.tile}, {products}, {width}, results);")

        unroll = self.epilogue.is_short and not self.epilogue.is_scattered(column)
        self._finish(code, corner, filters, transform, unroll=unroll)

    def _convolve_directly(self, code: Function, corner: Corner, filters: Span) -> None:
        """The plain weights lie in strips, which are read only for such tiles."""
        weights, column = self.op.weights.value, filters.variable
        assert weights is not None
        layout = Panels(self.filters, 1, STRIP)
        strips = code.packed(layout.pack(self._by_group(weights)))
        skipped = self.member * layout.padded_columns + column // STRIP * STRIP
        offset = skipped * 9 * self.depth + column % STRIP
        self._find_pixels(code, corner, unroll=False)

        def convolve() -> None:
            taps = f"{strips} + {code.size(offset)}, {STRIP}"
            channels = f"{code.size(self.member * self.depth)}, {self.depth}"
            code.line(f"gk_direct_tile({self.tile}, pixels, {channels}, {taps}, results);")

        self._finish(code, corner, filters, convolve, unroll=False)

    def _finish(
        self,
        code: Function,
        corner: Corner,
        filters: Span,
        compute: Callable[[], None],
        *,
        unroll: bool,
    ) -> None:
        """`compute` writes the code that fills `results` for one vector of filters."""
        values = Values(code)

        def inside(axis: int, offset: Size) -> str:
            extent = self.group.anchor.shape[axis]
            position = self._pixel(corner, axis, offset)
            code.define(self.at[axis], "at", position)
            test = f"if ({code.size(position)} < {code.size(extent)})"
            return "" if extent % (self.tile * self.op.dilations[axis - 1]) == 0 else test

        def vector() -> None:
            code.line(f"vf32 results[{self.tile**2}];")
            compute()
            values.hoist(self.epilogue.body, self.at[1:3])
            with (
                code.loop("y", 0, self.tile, unroll=unroll) as y,
                code.block(inside(1, y)),
                code.loop("x", 0, self.tile, unroll=unroll) as x,
                code.block(inside(2, x)),
            ):
                self.epilogue.finish(values, f"results[{y} * {self.tile} + {x}]")

        values.vector_loop(filters.variable, "filter", filters.start, filters.stop, vector)
