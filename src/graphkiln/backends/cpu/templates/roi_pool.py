"""Pooling of regions of an image into bins: RoiAlign and RoiPool."""

from graphkiln.backends.cpu.codegen.unit import Function, element_type, vector_type
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.costs import TILE_CYCLES
from graphkiln.backends.cpu.template import Region, Template, aligned
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import extent_of
from graphkiln.ir.dtypes import short_name
from graphkiln.ir.sizes import Size
from graphkiln.plan.groups import Group

# The sizes of `gk_taps` and `gk_tap`.
_LIST_BYTES = 24
_TAP_BYTES = 16
_TYPICAL_TAPS = 12


class RoiPool(Template):
    """A row is one region. Its taps are listed once, and then serve every vector of channels."""

    name = "roi_pool"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result = group.result
        assert isinstance(result.op, primitives.RoiPool)
        self.op, self.title = result.op, self.titled(*result.shape)
        self.region, *self.bins, self.channel = result.indices
        self.rows, self.is_sum = result.shape[0], self.op.combine == "add"
        self.place = context.place(result, result.indices)
        # A sum keeps two accumulators for each vector.
        self.vectors = 8 if context.lanes == 16 and result.dtype.itemsize == 4 else 4
        elements = context.estimate(sizes.product(result.shape[1:]))
        row_cycles = 500 + 2 * _TYPICAL_TAPS * elements // context.lanes
        self.cycles = row_cycles * context.estimate(self.rows)
        self.tile_rows = max(TILE_CYCLES // row_cycles, 1)

    def _bytes_for(self, axis: int) -> Size:
        each = _LIST_BYTES + extent_of(self.op.taps[axis]) * _TAP_BYTES
        return aligned(extent_of(self.bins[axis]) * each)

    def scratch_bytes(self, most_rows: Size) -> Size:
        return self._bytes_for(0) + self._bytes_for(1)

    def emit(self, code: Function, region: Region) -> None:
        values, channels = Values(code), extent_of(self.channel)
        code.unit.include("taps.h")
        step = self.vectors * self.context.lanes
        bulk = channels - sizes.mod(channels, step)
        with code.loop("row", *region.rows) as row:
            code.define(self.region, "region", row)
            owner = code.let("owner", values.scalar(self.context.lower(self.op.owner)))
            lists = [self._list_taps(values, axis) for axis in range(2)]
            with code.over(self.bins[0], "bin"), code.over(self.bins[1], "bin"):
                rows, columns = (
                    code.declare("const gk_taps", "taps", f"{name}[{code.size(own)}]")
                    for name, own in zip(lists, self.bins, strict=True)
                )
                if bulk != 0:
                    with code.loop("channels", 0, bulk, step) as first, values.across(self.channel):
                        code.define(self.channel, "channel", first)
                        self._pool(values, owner, rows, columns, self.vectors)
                if bulk != channels:
                    values.vector_loop(
                        self.channel,
                        "channel",
                        bulk,
                        channels,
                        lambda: self._pool(values, owner, rows, columns, 1),
                    )

    def _list_taps(self, values: Values, axis: int) -> str:
        """Gives the name of an array with the taps of each bin along one axis."""
        code, op, lower = values.code, self.op, self.context.lower
        own, tap = self.bins[axis], op.taps[axis]
        start = f"(gk_taps *)(scratch + {code.size(axis * self._bytes_for(0))})"
        lists = code.declare("gk_taps *", "lists", start)
        with code.over(own, "bin"):
            taps, room = f"{lists}[{code.size(own)}]", code.size(own * extent_of(tap))
            first = f"(gk_tap *)({lists} + {code.size(extent_of(own))}) + {room}"
            code.line(f"{taps} = (gk_taps){{{first}, 0, 0}};")
            count = code.let("count", values.scalar(lower(op.counts[axis])))
            count = code.let("count", sizes.minimum(count, extent_of(tap)))
            with code.loop("taps", 0, count, self.context.lanes) as done, values.across(tap):
                code.define(tap, "tap", done)
                position, weight = (
                    values.value(lower(x[axis])) for x in (op.positions, op.weights)
                )
                left = sizes.minimum(count - done, self.context.lanes)
                with code.loop("lane", 0, left, unroll=False) as lane:
                    listed = f"{position}[{lane}], {weight}[{lane}], {int(self.is_sum)}"
                    code.line(f"gk_add_tap(&{taps}, {listed});")
        return lists

    def _pool(self, values: Values, owner: Size, rows: str, columns: str, vectors: int) -> None:
        """One bin, for some vectors of channels. A sum is taken a row at a time, to keep digits."""
        code, dtype, lanes = values.code, self.place.dtype, self.context.lanes
        name, vector = short_name(dtype), vector_type(dtype)
        zero, start = (values.value(expr.identity_of(x, dtype)) for x in ("add", self.op.combine))
        if not self.is_sum:
            has_zero = (f"!{x}.count || {x}.has_zero" for x in (rows, columns))
            start = f"({' || '.join(has_zero)} ? {zero} : {start})"
        totals = [code.declare(vector, "total", start) for _ in range(vectors)]

        def splat(weight: str) -> str:
            return code.declare(
                vector, "weight", f"splat_{name}(({element_type(dtype)})({weight}))"
            )

        with code.loop("y", 0, code.let("height", f"{rows}.count"), unroll=False) as y:
            top = code.let("top", f"{rows}.listed[{y}].position")
            down = f"{rows}.listed[{y}].weight"
            parts = [code.declare(vector, "part", zero) for _ in totals if self.is_sum]
            with code.loop("x", 0, code.let("width", f"{columns}.count"), unroll=False) as x:
                left = code.let("left", f"{columns}.listed[{x}].position")
                weight = splat(f"{columns}.listed[{x}].weight{'' if self.is_sum else f' * {down}'}")
                for k, total in enumerate(totals):
                    pixel = values.value(self._pixel((owner, top, left), k * lanes))
                    if self.is_sum:
                        code.line(f"{parts[k]} = fma_{name}({weight}, {pixel}, {parts[k]});")
                    else:
                        code.line(f"{total} = max_{name}({total}, {weight} * {pixel});")
            if self.is_sum:
                weight = splat(down)
                for total, part in zip(totals, parts, strict=True):
                    code.line(f"{total} = fma_{name}({weight}, {part}, {total});")
        for k, total in enumerate(totals):
            address = self.place.indices[0] + k * lanes
            values.store(self.context.buffer(self.group.result).at(address), total)

    def _pixel(self, at: tuple[Size, Size, Size], offset: int) -> expr.Expr:
        source, layout = self.strided(self.op.image)
        return self.context.buffer(source).at(layout.at((*at, self.channel + offset)))
