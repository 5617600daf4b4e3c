"""Greedy non-maximum suppression."""

from graphkiln.backends.common.sort_keys import sort_key
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Buffer, Context
from graphkiln.backends.cpu.costs import TILE_CYCLES
from graphkiln.backends.cpu.template import Region, Template, aligned
from graphkiln.backends.cpu.templates.nonzero import list_where
from graphkiln.backends.cpu.templates.sort import sort_scratch, write_keys
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import unflatten
from graphkiln.ir.dtypes import INT32, INT64, short_name
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Size
from graphkiln.ops.image.nms import box_iou
from graphkiln.plan.groups import Group


class Nms(Template):
    """A row is one class of one image.

    Of the boxes that pass the threshold only the best few are sorted, and more if those run out.
    Each is compared with the boxes taken so far, a vector of them at a time.
    """

    name = "nms"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        op = group.result.op
        assert isinstance(op, primitives.Nms)
        self.op, self.title = op, self.titled(*op.scores.shape)
        *self.outer, self.box = op.scores.indices
        self.count, self.most = op.scores.shape[-1], group.result.shape[-1]
        self.corners = [context.lower(x) for x in op.corners]
        self.score = self.operand(op.scores, op.scores.indices)
        self.key = sort_key(self.score, descending=True)
        vectors = sizes.ceildiv(self.most, context.lanes)
        self.taken_bytes = aligned(vectors * context.lanes * self.corners[0].dtype.itemsize)

        self.rows = sizes.product(op.scores.shape[:-1])
        row_cycles = 500 + context.estimate(self.count) // 2 + 20 * context.estimate(self.most)
        self.cycles = row_cycles * context.estimate(self.rows)
        self.tile_rows = max(TILE_CYCLES // row_cycles, 1)

    def scratch_bytes(self, most_rows: Size) -> Size:
        return (
            sort_scratch(self.count, self.key.dtype)
            + 4 * self.taken_bytes
            + aligned(8 * self.count)
        )

    def emit(self, code: Function, region: Region) -> None:
        values, key, most = Values(code), self.key.dtype, code.size(self.most)
        *starts, end = (sort_scratch(self.count, key) + k * self.taken_bytes for k in range(5))
        passed = code.local_buffer("passed", INT64, f"scratch + {code.size(end)}")
        kept = [
            code.local_buffer("corners", corner.dtype, f"scratch + {code.size(start)}")
            for corner, start in zip(self.corners, starts, strict=True)
        ]
        with code.loop("row", *region.rows) as row:
            at = unflatten(row, self.op.scores.shape[:-1])
            for variable, value in zip(self.outer, at, strict=True):
                code.define(variable, "outer", value)
            candidates = self._write_keys(values, passed)
            taken, tried = code.let("taken", "0"), code.let("tried", "0")
            with code.block(f"for (int64_t wanted = 2 * (int64_t){most} + 16;; wanted *= 4)"):
                among = f"scratch, {code.size(candidates)}, wanted"
                order = code.declare("gk_order", "order", f"gk_sort_{short_name(key)}({among})")
                with code.block(f"for (; {tried} < {order}.count && {taken} < {most}; {tried}++)"):
                    box = f"{order}.positions[{tried}]"
                    is_filtered = self.op.least_score is not None
                    code.define(
                        self.box, "box", f"{code.pointer(passed)}[{box}]" if is_filtered else box
                    )
                    self._try_box(values, kept, taken)
                code.line(f"if ({taken} == {most} || {order}.count < wanted) break;")
            left = code.let("left", self.most - taken)
            unused = self.variable(left)
            place = self.context.place(self.group.result, (*self.outer, taken + unused))
            values.store_along(unused, "unused", left, place, expr.const(-1, INT32))

    def _write_keys(self, values: Values, passed: Buffer) -> Size:
        """For the boxes that have `passed` the threshold, if there is one. Gives their number."""
        if self.op.least_score is None:
            write_keys(values, self.key, self.box)
            return self.count
        passes = expr.call("lt", self.context.lower(self.op.least_score), self.score)
        count = list_where(values, passes, self.box, values.code.pointer(passed), self.count)
        candidate = self.variable(count)
        box = expr.lookup(passed.at(candidate), self.count, None)
        write_keys(values, substitute(self.key, bind([self.box], [box])), candidate)
        return count

    def _try_box(self, values: Values, kept: list[Buffer], taken: Size) -> None:
        code, other = values.code, self.variable(self.most + 1)
        corners = [values.value(x) for x in self.corners]
        overlap = box_iou([x.at(other) for x in kept], self.corners)
        suppresses = expr.call("lt", self.context.lower(self.op.most_overlap), overlap)
        first = code.let("first", "0")
        with code.block(f"for (; {first} < {taken}; {first} += GK_LANES)"):
            code.define(other, "other", first)
            # The arrays are padded to whole vectors.
            with values.across(other):
                found = values.value(suppresses)
            code.line(f"if (any_lane({found} & first_lanes({taken} - {first}))) break;")
        with code.block(f"if ({first} >= {taken})"):
            for buffer, corner in zip(kept, corners, strict=True):
                values.store(buffer.at(taken), corner)
            place = self.context.place(self.group.result, (*self.outer, taken))
            values.store(place, values.value(expr.size_value(self.box, INT32)))
            code.line(f"{taken}++;")
