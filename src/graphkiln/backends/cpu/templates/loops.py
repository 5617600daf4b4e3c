"""Element-wise work, reductions and copies: any map, as a vectorised loop nest."""

from collections.abc import Sequence
from functools import partial

from graphkiln.backends.cpu.codegen.transposes import Span, rearrange
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import Values, scattered_accesses
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.costs import TILE_CYCLES, units_per_tile
from graphkiln.backends.cpu.template import Chaining, Region, Template
from graphkiln.backends.cpu.templates.footprint import Footprint
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import extent_of, unflatten
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Expr, Fold, Load
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import Rewriter, substitute
from graphkiln.ir.sizes import Atom, Index, Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.facts import operations_in
from graphkiln.plan.groups import Group

_LONG_ROW = 4
_TRANSPOSING_WORK = 8


def _divisions(*roots: Expr) -> int:
    parts = {atom for node in expr.walk(*roots) for x in node.sizes for atom in sizes.atoms(x)}
    return sum(isinstance(atom, sizes.Div | sizes.Mod) for atom in parts)


def _collapse(
    variables: Sequence[Index], roots: Sequence[Expr], keep_last: bool = False
) -> tuple[list[Index], list[Expr]]:
    """Collapse two loops into one wherever that adds no division to an address."""
    loops, roots = list(variables), list(roots)
    for k in reversed(range(len(loops) - (2 if keep_last else 1))):
        outer, inner = loops[k : k + 2]
        both = Index(inner.number, outer.extent * inner.extent)
        parts = unflatten(both, (outer.extent, inner.extent))
        joined = [substitute(x, {outer: parts[0], inner: parts[1]}) for x in roots]
        if _divisions(*joined) <= _divisions(*roots):
            loops[k : k + 2], roots = [both], joined
    return loops, roots


def _collapse_fold(node: Expr) -> Expr:
    if not isinstance(node, Fold):
        return node
    variables, (body,) = _collapse(node.variables, [node.body])
    return expr.fold(node.combine, variables, body)


class Loops(Template):
    """A row is one run of the innermost loop, and a column is one vector of it."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result, estimate = group.result, context.estimate
        assert isinstance(result.op, Map)
        body = Rewriter(visit=_collapse_fold).expr(context.lower(result.op.body))
        variables = [i for i in result.indices if isinstance(i, Index)]
        # Rows that are long already stay apart, so that a chain can take them in bands.
        last = variables[-1].extent if variables else 1
        is_long = sizes.at_most(_LONG_ROW * context.lanes, last) and last % context.lanes == 0
        self.outer, (self.body, place) = _collapse(
            variables, [body, context.place(result, result.indices)], is_long
        )
        assert isinstance(place, Load)
        self.place = place
        folds = [node for node in expr.walk(self.body) if isinstance(node, Fold)]
        self.inner: Size = self.outer.pop() if self.outer and self._runs_across(folds) else 0
        self.length = length = extent_of(self.inner)
        self.transposed = None if folds else self._variable_to_transpose()
        self.extents = [
            sizes.ceildiv(v.extent, context.lanes) if v == self.transposed else v.extent
            for v in self.outer
        ]
        self.rows = sizes.product(self.extents)
        self.name = "reduce" if folds else "copy" if isinstance(self.body, Load) else "map"
        self.title = self.titled(*result.shape)

        shared = [fold for fold in folds if self.inner not in fold.free]
        once = sum(map(estimate.work, shared))
        each = max(estimate.work(self.body) - once, 0) + 1
        if self.transposed is None:
            each += context.lanes * scattered_accesses(self.body, self.inner, estimate)
        else:
            each = (each + _TRANSPOSING_WORK) * context.lanes
        vectors = -(-estimate(length) // context.lanes)
        row_cycles = max((once / context.lanes + each * vectors) / 2, 4)
        self.cycles = row_cycles * estimate(self.rows)
        self.operations = operations_in(result.op.body)
        self.tile_rows = self._per_tile(self.rows, row_cycles)
        # A row's own reductions would be repeated in every tile that had a part of the row.
        self.splits_rows = not shared and (row_cycles > TILE_CYCLES or self.rows == 1)
        if self.splits_rows:
            self.columns = sizes.ceildiv(length, context.lanes)
            self.tile_columns = self._per_tile(self.columns, each / 2)

        if self.outer and self.transposed is None:
            stored = (x for x in group.reads if x.value is None)
            source = max(stored, key=lambda x: estimate(x.size), default=None)
            bounds = None
            if source is not None:
                bounds = Footprint.of(self.body, context.buffer(source), self.outer)
            self.chaining = Chaining(length, source if bounds else None, bounds)

    def bytes_read(self, operand: Tensor) -> Size:
        """A gather reads only the part of its table that it looks up."""
        loads = (x for x in self.group.result.op.loads if x.tensor is operand)
        counts = (sizes.product(v.extent for v in x.free if isinstance(v, Index)) for x in loads)
        return sizes.minimum(sizes.total(counts), operand.size) * operand.dtype.itemsize

    def _variable_to_transpose(self) -> Index | None:
        """An outer variable along which loads are contiguous, if a transpose can use that."""
        estimate, enough = self.context.estimate, self.context.lanes // 2
        if self.body.dtype != FLOAT32 or estimate(self.length) < enough:
            return None
        plain = scattered_accesses(self.body, self.inner, estimate)
        wide = (v for v in reversed(self.outer) if estimate(v.extent) >= enough)
        return next((v for v in wide if scattered_accesses(self.body, v, estimate) < plain), None)

    def _per_tile(self, count: Size, unit_cycles: float) -> int:
        if isinstance(count, int):
            return units_per_tile(count, unit_cycles, self.context.threads)
        return max(int(TILE_CYCLES / unit_cycles), 1)

    def _runs_across(self, folds: Sequence[Fold]) -> bool:
        """Whether the lanes go along the result, rather than along its reductions."""
        last, estimate = self.outer[-1], self.context.estimate
        varying = [fold for fold in folds if last in fold.free]

        def cost(fold: Fold, variable: Index) -> float:
            others = estimate(
                sizes.product(v.extent for v in (last, *fold.variables) if v != variable)
            )
            vectors = -(-estimate(variable.extent) // self.context.lanes)
            gathers = scattered_accesses(fold.body, variable, estimate) * self.context.lanes
            finish = 0 if variable is last else 12 * estimate(last.extent)
            return others * vectors * (estimate.work(fold.body) + 1 + gathers) + finish

        along_result = sum(cost(fold, last) for fold in varying)
        return along_result <= sum(min(cost(fold, v) for v in fold.variables) for fold in varying)

    def emit(self, code: Function, region: Region) -> None:
        values, lanes = Values(code), self.context.lanes
        start, stop = 0, self.length  # type: Size, Size
        if self.splits_rows:
            start = region.columns[0] * lanes
            stop = code.let("stop", sizes.minimum(region.columns[1] * lanes, self.length))
        with code.loop("row", *region.rows) as row:
            at = dict(zip(self.outer, unflatten(row, self.extents), strict=True))
            for variable in self.outer:
                if variable != self.transposed:
                    code.define(variable, "outer", at[variable])
            if self.transposed is not None:
                first = code.let("first", at[self.transposed] * lanes)
                last = code.let("last", sizes.minimum(first + lanes, self.transposed.extent))
                spans = Span(self.transposed, first, last), Span(self.inner, start, stop)
                rearrange(values, self.body, *spans, partial(values.store, self.place))
                return
            if isinstance(self.inner, Atom):
                values.hoist(self.body, [self.inner])
            values.store_along(self.inner, "column", stop, self.place, self.body, start=start)
