"""Kernels whose elements depend on one another: scan, sort and scatter."""

import math

from graphkiln.backends.cpu.codegen.unit import Function, vector_type
from graphkiln.backends.cpu.codegen.values import TERMS_IN_A_BLOCK, Values
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.costs import TILE_CYCLES
from graphkiln.backends.cpu.template import Region, Template, aligned
from graphkiln.ir import dtypes, expr, primitives, sizes
from graphkiln.ir.addressing import indices_of, unflatten
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64, short_name
from graphkiln.ir.sizes import Shape, Size
from graphkiln.plan.groups import Group


def _define_all(code: Function, variables: Shape, extents: Shape, position: Size) -> None:
    for variable, value in zip(variables, unflatten(position, extents), strict=True):
        code.define(variable, "outer", value)


class _AlongAxis(Template):
    """A row is one line along an axis; the lanes, if they are used, take adjacent lines."""

    def __init__(
        self, group: Group, context: Context, use_lanes: bool, element_cycles: float
    ) -> None:
        super().__init__(group, context)
        result = group.result
        assert isinstance(result.op, primitives.Scan | primitives.Sort)
        axis, at = result.op.axis, result.indices
        others = [k for k in range(result.rank) if k != axis]
        lane_axis = others.pop() if use_lanes and axis != result.rank - 1 else None
        self.along, self.length = at[axis], result.shape[axis]
        self.lane = 0 if lane_axis is None else at[lane_axis]
        self.width = 1 if lane_axis is None else result.shape[lane_axis]
        self.outer = tuple(at[k] for k in others)
        self.outer_extents = tuple(result.shape[k] for k in others)
        self.rows = sizes.product(self.outer_extents)
        self.title = self.titled(*result.shape)
        self.source = self.operand(result.op.operand, at)
        self.place = context.place(result, at)
        vectors = -(-context.estimate(self.width) // context.lanes)
        row_cycles = max(context.estimate(self.length) * vectors * element_cycles, 1)
        self.cycles = row_cycles * context.estimate(self.rows)
        self.tile_rows = max(int(TILE_CYCLES / row_cycles), 1)


class Scan(_AlongAxis):
    name = "scan"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context, use_lanes=True, element_cycles=4)

    def emit(self, code: Function, region: Region) -> None:
        values, op, dtype = Values(code), self.group.result.op, self.place.dtype
        assert isinstance(op, primitives.Scan)

        # A long running sum would lose its terms' digits in float32.
        is_long = not sizes.at_most(self.length, TERMS_IN_A_BLOCK)
        wide = FLOAT64 if is_long and op.combine == "add" and dtype == FLOAT32 else dtype

        def line() -> None:
            running = expr.Placeholder("total", wide)
            start = values.value(expr.identity_of(op.combine, wide))
            total = code.names[running] = code.declare(vector_type(wide), "total", start)
            with code.over(self.along, "step"):
                term = values.value(expr.cast(self.source, wide))
                code.line(f"{total} = {op.combine}_{short_name(wide)}({total}, {term});")
                values.store(self.place, values.value(expr.cast(running, dtype)))

        with code.loop("row", *region.rows) as row:
            _define_all(code, self.outer, self.outer_extents, row)
            values.vector_loop(self.lane, "column", 0, self.width, line)


class Sort(_AlongAxis):
    """Elements become integer keys of the same order, so one merge sort serves every type."""

    name = "sort"

    def __init__(self, group: Group, context: Context) -> None:
        count = max(context.estimate(group.result.size), 2)
        super().__init__(group, context, use_lanes=False, element_cycles=12 * math.log2(count))

    def scratch_bytes(self, most_rows: Size) -> Size:
        return aligned(self.length * 32)

    def emit(self, code: Function, region: Region) -> None:
        values, op, source = Values(code), self.group.result.op, self.source
        assert isinstance(op, primitives.Sort)
        kind = "float" if dtypes.is_float(source.dtype) else "signed"
        kind = "unsigned" if source.dtype == dtypes.UINT64 else kind
        if kind == "float" and source.dtype.itemsize < 4:
            source = expr.cast(source, FLOAT32)
        code.line("gk_keyed *items = (gk_keyed *)scratch;")
        with code.loop("row", *region.rows) as row:
            _define_all(code, self.outer, self.outer_extents, row)
            with code.over(self.along, "position"):
                key = f"gk_{kind}_key({values.scalar(source)})"
                key = f"~{key}" if op.descending else key
                position = code.size(self.along)
                code.line(f"items[{position}] = (gk_keyed){{{key}, {position}}};")
            code.line(f"const gk_keyed *sorted = gk_sort(items, {code.size(self.length)});")
            with code.over(self.along, "position"):
                found = f"sorted[{code.size(self.along)}].position"
                values.store(self.place, f"splat_{short_name(INT64)}({found})")


class Scatter(Template):
    """One tile, because updates to one element must be applied in order."""

    name = "scatter"
    rows = 1

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        assert isinstance(group.result.op, primitives.Scatter)
        self.op, self.title = group.result.op, self.titled(*group.result.shape)
        updates = context.estimate(sizes.product(self.op.extents))
        self.cycles = context.estimate(group.result.size) / context.lanes + 8 * updates

    def emit(self, code: Function, region: Region) -> None:
        values, op, result, lower = Values(code), self.op, self.group.result, self.context.lower
        at, shape = result.indices or (0,), result.shape or (1,)
        base = self.operand(op.base, result.indices)
        place = self.context.place(result, result.indices)
        with code.loop("row", 0, sizes.product(shape[:-1])) as row:
            _define_all(code, at[:-1], shape[:-1], row)
            values.store_along(at[-1], "column", shape[-1], place, base)
        with code.loop("update", 0, sizes.product(op.extents)) as update:
            _define_all(code, indices_of(op.extents), op.extents, update)
            with code.block(f"if ({values.scalar(lower(op.when))})"):
                position = [code.let("at", values.scalar(lower(x))) for x in op.position]
                place, value = self.context.place(result, position), lower(op.update)
                value = expr.call(op.combine, place, value) if op.combine else value
                values.store(place, values.value(value))
