"""Any map or reduction, as a grid of rows by columns of which each program takes a tile.

- Element-wise work is one long row.
- A transposition or a short reduction takes tiles, with the result's last axis across them.
- A long reduction takes whole rows: it runs across the columns, and then the result does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.backends.cuda.codegen.code import Code
from graphkiln.backends.cuda.codegen.values import Values
from graphkiln.backends.cuda.context import power_of_two
from graphkiln.backends.cuda.template import Launch, Template
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import indices_of, unflatten
from graphkiln.ir.expr import Expr, Fold, Load
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Atom, Shape, Size

_FEWEST_TERMS_ACROSS = 32
# With this many results, each lane can have one to itself and the GPU is still full.
_MANY_RESULTS = 2**16
_WIDEST_ROW = 4096
# The first word of the key under which banks hold the tile.
_ASPECT = "sweep"
_ELEMENTS_FOR_A_WARP = 256


@dataclass(frozen=True)
class ReduceTile:
    rows: int
    columns: int
    warps: int

    def __str__(self) -> str:
        return f"tile={self.rows}x{self.columns} warps={self.warps}"


class MapReduce:
    """Its `launch` stores each value at its place. Both use the indices of `shape`."""

    def __init__(
        self,
        owner: Template,
        shape: Shape,
        stores: Sequence[tuple[Load, Expr]],
        aspect: str = _ASPECT,
    ) -> None:
        self.shape, self.stores, self.context = shape, stores, owner.context
        self.at, self.estimate = indices_of(shape), owner.context.estimate
        self.axes = [axis for axis, index in enumerate(self.at) if index != 0]
        nodes = list(expr.walk(*(value for _, value in stores)))
        self.folds = [x for x in nodes if isinstance(x, Fold)]
        self.loads = [x for x in nodes if isinstance(x, Load)]
        self.terms = max((self.estimate(sizes.product(x.sizes)) for x in self.folds), default=1)
        self.takes_rows = False
        tiles = self._whole_rows() or self._tiles()
        work = sum(self.estimate.work(value) for _, value in stores)
        self.tile = owner.choose(f"{aspect} for {self.terms} terms and work {work:.0f}", tiles)
        self.launch = Launch(self._write, self.tile.warps)

    def _split(self, column_axes: Sequence[int], last_row_axis: int | None = None) -> None:
        self.column_axes = list(column_axes)
        others = (axis for axis in self.axes if axis not in column_axes)
        self.row_axes = sorted(others, key=lambda axis: axis == last_row_axis)
        self.rows = sizes.product(self.shape[axis] for axis in self.row_axes)
        self.columns = sizes.product(self.shape[axis] for axis in self.column_axes)

    def _is_adjacent(self, load: Load, variable: Size) -> bool:
        return isinstance(variable, Atom) and sizes.slope_of(load.indices[0], variable) == 1

    def _whole_rows(self) -> list[ReduceTile]:
        """Tiles that reduce across the lanes. Empty if each lane should reduce on its own."""
        own = (x for x in self.folds if all(y in self.at for y in x.free if y.operands))
        longest = max(own, key=lambda x: self.estimate(sizes.product(x.sizes)), default=None)
        if longest is None:
            return []
        free = [axis for axis in self.axes if self.at[axis] in longest.free]
        self._split([axis for axis in self.axes if axis > max(free, default=-1)])
        rows, columns = self.estimate(self.rows), self.estimate(self.columns)
        terms = [x for x in self.loads if not x.free.isdisjoint(longest.variables)]
        along = any(self._is_adjacent(x, longest.variables[-1]) for x in terms)
        if self.column_axes:
            self.takes_rows = columns <= max(8 * self.terms, 1024)
        else:
            is_long = self.terms >= _FEWEST_TERMS_ACROSS
            self.takes_rows = is_long and (along or rows < _MANY_RESULTS)
        if not self.takes_rows:
            return []
        width = min(max(power_of_two(max(self.terms, columns)), 2), _WIDEST_ROW)
        if not along and free and any(self._is_adjacent(x, self.at[free[-1]]) for x in terms):
            shapes = [(count, min(width, 2048 // count)) for count in (32, 16, 64, 128)]
        else:
            filling = power_of_two(rows // self.context.gpu.multiprocessors + 1) // 2
            count = max(min(1024 // width, filling), 1)
            shapes = [(count, width), (2 * count, width), (max(count // 2, 1), width)]
            if width > 1024:
                shapes.append((1, 1024))
        return self._with_warps(shapes)

    def _tiles(self) -> list[ReduceTile]:
        last = self.axes[-1:]
        transposed = self._transposed_axis()
        self._split(last if self.folds or transposed is not None else self.axes, transposed)
        rows, columns = self.estimate(self.rows), self.estimate(self.columns)
        # A lane that has a reduction to do is better off with fewer elements.
        counts = [1024, 512, 256, 128] if self.terms == 1 else [512, 256, 128]
        enough = [x for x in counts if rows * columns >= x * self.context.gpu.multiprocessors]
        shapes = []
        for count in (enough[0] if enough else counts[-1], *counts, 2048):
            if not self.row_axes:
                shapes.append((1, count))
                continue
            width = min(power_of_two(columns), 64 if transposed is None else 32)
            # Lanes beyond the last column do nothing, so prefer a width that divides them.
            width = next((x for x in (width, 32, 16) if x <= width and columns % x == 0), width)
            height = min(power_of_two(rows), count // width)
            shapes.append((height, min(power_of_two(columns), count // height)))
        return self._with_warps(shapes)

    def _transposed_axis(self) -> int | None:
        """An axis along which an operand is contiguous, if it is strided along the last one."""
        for load in self.loads if len(self.axes) > 1 else ():
            last = self.at[self.axes[-1]]
            assert isinstance(last, Atom)
            if sizes.slope_of(load.indices[0], last) not in (0, 1, -1, None):
                for axis in self.axes[:-1]:
                    if self._is_adjacent(load, self.at[axis]):
                        return axis
        return None

    def _with_warps(self, shapes: Sequence[tuple[int, int]]) -> list[ReduceTile]:
        per_warp = _ELEMENTS_FOR_A_WARP // (2 if self.terms > 1 and not self.takes_rows else 1)
        usual = [min(max(rows * columns // per_warp, 1), 8) for rows, columns in shapes]
        tiles = [ReduceTile(*shape, warps) for shape, warps in zip(shapes, usual, strict=True)]
        return tiles + [ReduceTile(*shapes[0], x) for x in (2 * usual[0], max(usual[0] // 2, 1))]

    def _write(self, code: Code) -> Size:
        tile, row, column = self.tile, sizes.index(-2, self.rows), sizes.index(-3, self.columns)
        values = Values(code, tile.columns if self.takes_rows else None)
        moved: dict[Atom, Size] = {}
        for index, axes in ((row, self.row_axes), (column, self.column_axes)):
            parts = unflatten(index, [self.shape[axis] for axis in axes])
            moved |= bind([self.at[axis] for axis in axes], parts)
        stores = [(substitute(x, moved), substitute(y, moved)) for x, y in self.stores]
        down = sizes.ceildiv(self.rows, tile.rows)
        across = 1 if self.takes_rows else sizes.ceildiv(self.columns, tile.columns)
        first_row, first_column = unflatten(code.program(down * across), (down, across))
        if tile.rows == 1:
            code.bind(row, code.let("row", code.as_index(code.size(first_row))))
        else:
            code.lanes(row, "row", code.size(first_row * tile.rows), (tile.rows, 1))

        def finish() -> None:
            # All are read before any is stored, since a result may replace an operand.
            for place, value in [(x, values.value(y)) for x, y in stores]:
                assert isinstance(place, Load)
                values.store(place, value, over=(row, column))

        if self.takes_rows:
            for _, body in stores:
                values.hoist(body, [column])
            width = min(max(power_of_two(int(sizes.interval(self.columns)[1])), 2), tile.columns)
            with values.block_loop(column, "column", (1, width)):
                finish()
        else:
            code.lanes(column, "column", code.size(first_column * tile.columns), (1, tile.columns))
            finish()
        return down * across
