"""GEMV: a matrix by a few vectors. Each of its elements is read once, so it is never packed.

If the matrix is contiguous along the terms, each result is a dot product with the terms across the
lanes. Otherwise the results run across the lanes, and each term adds a multiple of a row to them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.folds import TERMS_IN_A_BLOCK
from graphkiln.backends.cpu.codegen.transposes import Span
from graphkiln.backends.cpu.codegen.unit import vector_type
from graphkiln.backends.cpu.codegen.values import Values
from graphkiln.backends.cpu.context import Buffer, Context
from graphkiln.backends.cpu.gemm.micro_kernel import micro_kernel_for
from graphkiln.backends.cpu.gemm.tiles import Tile, each_sum
from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import extent_of
from graphkiln.ir.dtypes import short_name
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.sizes import Index, Size

MOST_VECTORS = 8
# The runs of addresses that a hardware prefetcher follows at once, and that L1's ways can hold.
_STREAMS = 8
_PAGE = 4096
_MOST_SUMS_IN_A_ROW = 8
# Rows no longer than this are as good as one run of addresses, so many are summed in registers.
_SHORT_ROW = 128
_SHORT_ROWS_AT_ONCE = 64
# In instructions, for each dot product's share of adding up the lanes.
_SUMMING_LANES = 4


def _is_contiguous(element: Expr, variable: Size) -> bool:
    if not isinstance(element, Load) or not isinstance(variable, Index):
        return False
    return sizes.slope_of(element.indices[0], variable) == 1


@dataclass(frozen=True)
class Gemv:
    """For each `member` and `position`, the sum over `term` of `matrix` times `vector`.

    Both are loads by address. `vector` ignores the position, and `matrix` the member, whose extent
    is a number.
    """

    matrix: Expr
    vector: Expr
    member: Size
    position: Size
    term: Size

    @property
    def members(self) -> int:
        count = extent_of(self.member)
        assert isinstance(count, int)
        return count

    @property
    def by_dots(self) -> bool:
        return _is_contiguous(self.matrix, self.term)

    @property
    def reads_in_order(self) -> bool:
        return self.by_dots or _is_contiguous(self.matrix, self.position)

    @property
    def copies_vectors(self) -> bool:
        return self.by_dots and not _is_contiguous(self.vector, self.term)

    def scratch_elements(self, positions: Size, lanes: int) -> Size:
        """For a span of at most so many positions."""
        if self.by_dots:
            return self.members * extent_of(self.term) if self.copies_vectors else 0
        return 2 * self.members * sizes.ceildiv(positions, lanes) * lanes

    def vector_cycles(self, context: Context) -> float:
        """For as many positions as there are lanes."""
        terms = context.estimate(extent_of(self.term))
        if self.by_dots:
            terms = (-(-terms // context.lanes) + _SUMMING_LANES) * context.lanes
        return terms * (self.members + 1) / 2

    def least_span(self, context: Context, matrices: int) -> int:
        """In vectors. Scaled rows are read in runs of a page, if that leaves each thread some."""
        if self.by_dots:
            return 1
        vectors = context.estimate(sizes.ceildiv(extent_of(self.position), context.lanes))
        sharing = -(-context.threads // max(matrices, 1))
        return max(min(_PAGE // context.target.vector_bytes, -(-vectors // sharing)), 1)

    def emit(
        self,
        values: Values,
        span: Span,
        scratch: Buffer,
        write: Callable[[str], None],
        has_copied: str = "0",
    ) -> None:
        """`write` takes a member's results, with the positions across the lanes.

        `has_copied` is the C condition under which `scratch` was last used for the same vectors.
        """
        writer = _Writer(self, values, span, scratch, write)
        with values.code.block():
            if self.by_dots:
                writer.dot_products(has_copied)
            else:
                writer.scaled_rows()


class _Writer:
    def __init__(
        self, gemv: Gemv, values: Values, span: Span, scratch: Buffer, write: Callable[[str], None]
    ) -> None:
        self.gemv, self.values, self.code = gemv, values, values.code
        self.span, self.scratch, self.write = span, scratch, write
        self.dtype, self.terms, target = (
            scratch.dtype,
            extent_of(gemv.term),
            self.code.context.target,
        )
        self.c_type, self.zero = vector_type(self.dtype), f"splat_{short_name(self.dtype)}(0)"
        self.step = micro_kernel_for(self.dtype, target).step
        self.registers = target.vector_registers * 4 // self.dtype.itemsize

    @contextmanager
    def _each_member(self, *, unroll: bool = False) -> Iterator[Size]:
        with self.code.loop("member", 0, self.gemv.members, unroll=unroll) as member:
            self.code.define(self.gemv.member, "at", member)
            yield member

    def _zeros(self, hint: str, tile: Tile) -> str:
        name = self.code.fresh(hint)
        self.code.line(f"{self.c_type} {name}[{tile.height}][{tile.vectors}];")
        with each_sum(self.code, tile) as (r, v):
            self.code.line(f"{name}[{r}][{v}] = {self.zero};")
        return name

    def _member_values(self, vector: Expr) -> str:
        name = self.code.fresh("factors")
        self.code.line(f"{self.c_type} {name}[{self.gemv.members}];")
        with self._each_member(unroll=True) as member:
            self.code.line(f"{name}[{member}] = {self.values.value(vector)};")
        return name

    def _accumulate(self, sums: str, column: Size, factors: str) -> None:
        element = self.values.value(self.gemv.matrix)
        with self.code.loop("member", 0, self.gemv.members, unroll=True) as member:
            total = f"{sums}[{member}][{column}]"
            self.code.line(f"{total} = {self.step(element, f'{factors}[{member}]', total)};")

    @contextmanager
    def _blocks(self, length: int) -> Iterator[tuple[Size, Size]]:
        """Ranges of terms. A long sum keeps its digits if each is summed from zero."""
        if sizes.at_most(self.terms, length):
            yield 0, self.terms
            return
        with self.code.loop("first_term", 0, self.terms, length) as first:
            yield first, self.code.let("last_term", sizes.minimum(first + length, self.terms))

    def dot_products(self, has_copied: str) -> None:
        gemv, code, values, span = self.gemv, self.code, self.values, self.span
        vector, members = gemv.vector, gemv.members
        if gemv.copies_vectors:
            vector = self.scratch.at(gemv.member * self.terms + gemv.term)
            with code.block(f"if (!({has_copied}))"), self._each_member():
                values.store_along(gemv.term, "term", self.terms, vector, gemv.vector)
        fitting = min((self.registers - 1) // members - 1, _STREAMS, values.width)
        if isinstance(count := extent_of(gemv.position), int):
            fitting = min(fitting, count)
        if values.width < code.context.estimate(self.terms) < _PAGE // self.dtype.itemsize:
            # Side by side, rows within one page make no run that the prefetcher can follow.
            fitting = min(fitting, members, 2)
        tile = Tile(members, 1 << max(fitting.bit_length() - 1, 0))
        code.unit.include("dots.h")

        def square() -> None:
            first, mask = code.symbol(code.size(gemv.position)), values.mask
            count = code.let("count", span.stop - first) if mask else values.width
            count = count if isinstance(gemv.position, Index) else 1
            totals = self._zeros("totals", Tile(members, values.width))
            with (
                code.loop("row", 0, count, tile.vectors, unroll=False) as row,
                self._blocks(TERMS_IN_A_BLOCK * values.width) as terms,
            ):
                sums = self._zeros("sums", tile)

                def add_terms() -> None:
                    factors = self._member_values(vector)
                    with code.loop("r", 0, tile.vectors, unroll=True) as r:
                        # The last tile repeats its last row, rather than needing code of its own.
                        at = sizes.minimum(row + r, count - 1) if mask else row + r
                        code.define(gemv.position, "at", first + at)
                        self._accumulate(sums, r, factors)

                values.vector_loop(gemv.term, "term", *terms, add_terms)
                with each_sum(code, tile) as (member, r):
                    adds = "=" if terms[0] == 0 else "+="
                    code.line(f"{totals}[{member}][{row} + {r}] {adds} {sums}[{member}][{r}];")
            with self._each_member() as member:
                self.write(code.declare(self.c_type, "dots", f"GK_SUM_EACH({totals}[{member}])"))

        values.vector_loop(gemv.position, "position", span.start, span.stop, square)

    def scaled_rows(self) -> None:
        gemv, code, values, span = self.gemv, self.code, self.values, self.span
        length = code.let(
            "length", sizes.ceildiv(span.stop - span.start, values.width) * values.width
        )
        offset = gemv.position - span.start if gemv.position != 0 else 0
        partial = self.scratch.at(gemv.member * length + offset)
        whole = self.scratch.at((gemv.members + gemv.member) * length + offset)
        zero = expr.const(0, self.dtype)

        def assign(place: Load, body: Expr) -> None:
            with self._each_member():
                values.store_along(gemv.position, "position", span.stop, place, body, span.start)

        is_short = sizes.at_most(extent_of(gemv.position), _SHORT_ROW)
        run = _SHORT_ROWS_AT_ONCE if is_short else _STREAMS
        is_blocked = not sizes.at_most(self.terms, TERMS_IN_A_BLOCK * run)
        if is_blocked:
            assign(whole, zero)
        with self._blocks(TERMS_IN_A_BLOCK * run) as (first, last):
            assign(partial, zero)
            with code.loop("terms", first, last, run) as start:
                self._add_rows(start, code.let("stop", sizes.minimum(start + run, last)), partial)
            if is_blocked:
                assign(whole, whole + partial)
        result = whole if is_blocked else partial

        def finish() -> None:
            self.write(values.value(result))

        with self._each_member():
            values.vector_loop(gemv.position, "position", span.start, span.stop, finish)

    def _add_rows(self, start: Size, stop: Size, place: Load) -> None:
        gemv, code, values, span = self.gemv, self.code, self.values, self.span
        lanes = values.width

        def add_tile(first: Size, vectors: int) -> None:
            sums = self._zeros("sums", Tile(gemv.members, vectors))

            @contextmanager
            def each_vector() -> Iterator[Size]:
                with code.loop("v", 0, vectors, unroll=True) as v:
                    code.define(gemv.position, "at", first + v * lanes)
                    yield v

            with code.loop("term", start, stop, unroll=False) as term:
                code.define(gemv.term, "at", term)
                factors = self._member_values(gemv.vector)
                with each_vector() as v:
                    self._accumulate(sums, v, factors)
            with self._each_member(unroll=True) as member, each_vector() as v:
                values.store(place, f"{values.value(place)} + {sums}[{member}][{v}]")

        vectors = max(min((self.registers - 1) // (gemv.members + 1), _MOST_SUMS_IN_A_ROW), 1)
        if isinstance(count := extent_of(gemv.position), int):
            present = max(count // lanes, 1)
            vectors = present // -(-present // vectors)
        bulk = span.start
        if vectors > 1:
            bulk = code.let("bulk", span.stop - (span.stop - span.start) % (vectors * lanes))
            with (
                code.loop("position", span.start, bulk, vectors * lanes) as first,
                values.across(gemv.position),
            ):
                add_tile(first, vectors)

        def add_vector() -> None:
            add_tile(code.symbol(code.size(gemv.position)), 1)

        values.vector_loop(gemv.position, "position", bulk, span.stop, add_vector)
