"""Reductions down the columns of a matrix, which read it row by row.

One vector of columns at a time would take a cache line from each of many rows. That defeats the
prefetcher, and rows a power of two apart evict one another. Here a block of columns has its totals
in an array, which stays in L1, and each row's part of the block is read in one piece.
"""

from collections.abc import Callable, Iterator

from graphkiln.backends.cpu.codegen.folds import TERMS_IN_A_BLOCK, Clipped, FoldWriter
from graphkiln.backends.cpu.codegen.transposes import Span
from graphkiln.backends.cpu.codegen.unit import vector_type
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Context
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import extent_of, loop_variables
from graphkiln.ir.expr import Expr, Fold, Guarded, Load
from graphkiln.ir.sizes import Index, Size

_COLUMNS_IN_A_BLOCK = 1024
# With fewer vectors each total waits for its last store, and so few rows are few enough streams.
_LEAST_VECTORS = 4
_FEW_ROWS = 8
_CACHED_BYTES = 2**19


def column_folds(body: Expr, column: Size, context: Context) -> list[Fold]:
    """The outermost reductions of a body that are best taken row by row."""
    if not isinstance(column, Index):
        return []
    if context.estimate.batched(column.extent) < _LEAST_VECTORS * context.lanes:
        return []
    folds = (x for x in _outermost(body, lambda x: isinstance(x, Fold)) if isinstance(x, Fold))
    return [fold for fold in folds if _runs_down(fold, column, context)]


def _runs_down(fold: Fold, column: Index, context: Context) -> bool:
    body = Clipped.of(fold, column).body
    if context.estimate.batched(sizes.product(fold.sizes)) <= _FEW_ROWS:
        return False
    terms = [x for x in expr.walk(body) if not x.free.isdisjoint(fold.variables)]
    if any(isinstance(x, Guarded | Fold) for x in terms):
        return False
    # A window's terms overlap those of its neighbours, and so are in the cache already.
    return any(
        sizes.slope_of(x.indices[0], column) == 1
        and all(sizes.slope_of(x.indices[0], v) not in (1, -1) for v in fold.variables)
        for x in terms
        if isinstance(x, Load) and not _stays_cached(x, context)
    )


def _stays_cached(load: Load, context: Context) -> bool:
    """If so, the order of the reads matters less than keeping the totals in registers."""
    count = sizes.product(v.extent for v in loop_variables(*load.indices))
    return sizes.at_most(count * load.dtype.itemsize, _CACHED_BYTES)


def _outermost(body: Expr, wanted: Callable[[Expr], bool]) -> Iterator[Expr]:
    """The largest subexpressions that are wanted, and that no guard holds."""
    stack, seen = [body], set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if wanted(node):
                yield node
            elif not isinstance(node, Guarded):
                stack.extend(reversed(node.children))


def store_by_blocks(values: Values, columns: Span, place: Load, body: Expr) -> None:
    """Store a body that holds `column_folds`."""
    code, least = values.code, _LEAST_VECTORS * values.width
    if sizes.at_most(least, extent_of(columns.variable)):
        _store_blocks(values, columns, place, body)
        return
    with code.block(f"if ({code.size(extent_of(columns.variable))} < {least})"):
        values.store_along(columns.variable, "column", columns.stop, place, body, columns.start)
    with code.block("else"):
        _store_blocks(values, columns, place, body)


def _store_blocks(values: Values, columns: Span, place: Load, body: Expr) -> None:
    code = values.code
    if sizes.at_most(columns.stop - columns.start, _COLUMNS_IN_A_BLOCK):
        _Block(values, columns).store(place, body)
        return
    with code.loop("block", columns.start, columns.stop, _COLUMNS_IN_A_BLOCK) as start:
        stop = code.let("block_end", sizes.minimum(start + _COLUMNS_IN_A_BLOCK, columns.stop))
        _Block(values, Span(columns.variable, start, stop)).store(place, body)


class _Block:
    """`arrays` holds the expressions whose values are known for every vector of the block."""

    def __init__(self, values: Values, columns: Span) -> None:
        self.values, self.code, self.columns = values, values.code, columns
        self.arrays: dict[Expr, str] = {}
        count = sizes.ceildiv(columns.stop - columns.start, values.width)
        self.count = self.code.let("vectors", count)
        self.most = count if isinstance(count, int) else _COLUMNS_IN_A_BLOCK // values.width

    def store(self, place: Load, body: Expr) -> None:
        self._reduce_within(body)
        self._each_vector(lambda _: self.values.store(place, self.values.value(body)))

    def _each_vector(self, write: Callable[[str], None]) -> None:
        """`write` takes the vector's position in the block."""
        code, columns = self.code, self.columns

        def vector() -> None:
            offset = code.size(columns.variable - columns.start)
            position = code.declare("uint64_t", "vector", f"(uint64_t)({offset}) / GK_LANES")
            code.names.update({node: f"{x}[{position}]" for node, x in self.arrays.items()})
            write(position)

        self.values.vector_loop(columns.variable, "column", columns.start, columns.stop, vector)

    def _array(self, c_type: str, hint: str) -> str:
        name = self.code.fresh(hint)
        self.code.line(f"{c_type} {name}[{self.most}];")
        return name

    def _reduce_within(self, body: Expr) -> None:
        for fold in column_folds(body, self.columns.variable, self.code.context):
            if fold not in self.arrays:
                self._reduce(fold)

    def _keep(self, node: Expr) -> None:
        self._reduce_within(node)
        if node not in self.arrays:
            kept, value = self._array(vector_type(node.dtype), "kept"), self.values.value
            self._each_vector(lambda at: self.code.line(f"{kept}[{at}] = {value(node)};"))
            self.arrays[node] = kept

    def _reduce(self, fold: Fold) -> None:
        code, column = self.code, self.columns.variable
        assert isinstance(column, Index)
        writer = FoldWriter(self.values, fold, column)
        totals = self._array(vector_type(fold.dtype), "totals")
        with code.loop("k", 0, self.count) as k:
            code.line(f"{totals}[{k}] = {writer.identity};")
        outer_arrays = dict(self.arrays)
        with writer.if_any_term():
            for node in _outermost(writer.body, lambda x: x.free.isdisjoint(fold.variables)):
                if column in node.free and not _is_contiguous(node, column):
                    self._keep(node)
            if writer.clipped.needs_blocks(sizes.product(fold.sizes)):
                self._add_in_blocks(writer, totals)
            else:
                with writer.nest(fold.variables, [column]):
                    self._each_vector(lambda at: writer.accumulate(f"{totals}[{at}]"))
        self.arrays = (outer_arrays if writer.clipped.ranges else self.arrays) | {fold: totals}

    def _add_in_blocks(self, writer: FoldWriter, totals: str) -> None:
        code, earlier = self.code, self._array("vf64", "earlier")
        rows, count = code.declare("int64_t", "rows", "0"), code.size(self.count)
        with writer.nest(writer.fold.variables, [self.columns.variable]):
            self._each_vector(lambda at: writer.accumulate(f"{totals}[{at}]"))
            with code.block(f"if (++{rows} % {TERMS_IN_A_BLOCK} == 0)"):
                is_first = f"{rows} == {TERMS_IN_A_BLOCK}"
                code.line(f"gk_add_blocks({earlier}, {totals}, {count}, {is_first});")
        code.line(f"if ({rows} >= {TERMS_IN_A_BLOCK}) gk_sum_totals({earlier}, {totals}, {count});")


def _is_contiguous(node: Expr, column: Index) -> bool:
    return isinstance(node, Load) and sizes.slope_of(node.indices[0], column) == 1
