"""Runs a chain of kernels depth-first, a band of rows at a time, so that what lies between them
stays in the cache and never gets a place in the arena.

A row of the chain is a row of its last link. Each earlier link keeps, in scratch memory, the rows
that the next one needs for the band. A thread that goes on from the band before moves the rows that
both bands share to the front, and computes only the rest.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

from graphkiln.backends.cpu.codegen.unit import KERNEL_NAME, Function, Unit, element_type
from graphkiln.backends.cpu.template import Region, SourceBounds, Template, aligned
from graphkiln.ir import sizes
from graphkiln.ir.sizes import Size

Range = tuple[Size, Size]
_ANY_ROW = sizes.Symbol("row", serial=-1)


def row_length(link: Template) -> Size:
    assert link.chaining is not None
    assert link.chaining.row_length is not None
    return link.chaining.row_length


def bounds(link: Template) -> SourceBounds:
    assert link.chaining is not None
    assert link.chaining.bounds is not None
    return link.chaining.bounds


class Chain:
    """A band has at most `band` rows. Open rows make near-equal bands, as many for each thread."""

    def __init__(self, links: Sequence[Template], band: int) -> None:
        self.links, self.band, self.rows = links, band, links[-1].rows
        self.threads = max(link.context.threads for link in links)
        self.most_rows: list[Size] = [band]
        for link, reader in reversed(list(itertools.pairwise(links))):
            span, length = bounds(reader).source_span(self.most_rows[0]), row_length(link)
            start = bounds(reader).source_range(_ANY_ROW, _ANY_ROW + 1)[0]
            partial_row = 0 if sizes.mod(start, length) == 0 else 1
            self.most_rows.insert(0, sizes.ceildiv(span, length) + partial_row)

    @cached_property
    def bands(self) -> Size:
        if isinstance(self.rows, int) or self.threads == 1:
            return sizes.ceildiv(self.rows, self.band)
        turns = sizes.ceildiv(self.rows, self.threads * self.band)
        return sizes.minimum(self.threads * turns, self.rows)

    def kept_bytes(self) -> list[Size]:
        """The scratch memory for the rows of each link but the last."""
        return [
            aligned(rows * row_length(link) * link.group.result.dtype.itemsize)
            for link, rows in zip(self.links[:-1], self.most_rows, strict=False)
        ]

    def scratch_bytes(self) -> Size:
        own: Size = 0
        for link, rows in zip(self.links, self.most_rows, strict=True):
            own = sizes.maximum(own, link.scratch_bytes(rows))
        return sizes.total(self.kept_bytes()) + own

    def ranges(self, band: Size, code: Function | None = None) -> list[Range]:
        """The rows that each link must hold for a band."""

        def named(begin: Size, end: Size) -> Range:
            return (code.let("begin", begin), code.let("end", end)) if code else (begin, end)

        if code is None or isinstance(self.rows, int):
            result = [named(band * self.band, sizes.minimum((band + 1) * self.band, self.rows))]
        else:
            rows, bands = code.let("rows", self.rows, 1), code.let("bands", self.bands, 1)
            result = [named(band * rows // bands, (band + 1) * rows // bands)]
        for link, reader in reversed(list(itertools.pairwise(self.links))):
            begin, end = bounds(reader).source_range(*result[0])
            length = row_length(link)
            result.insert(0, named(begin // length, sizes.ceildiv(end, length)))
        return result

    def _row_counts(self) -> list[frozenset[int] | None]:
        unknown: list[frozenset[int] | None] = [None] * len(self.links)
        if not isinstance(self.bands, int) or self.bands > 1000:
            return unknown
        counts: list[set[Size]] = [set() for _ in self.links]
        before: list[Range] = [(0, 0)] * len(self.links)
        for band in range(self.bands):
            now = self.ranges(band)
            for found, (begin, end), (_, done) in zip(counts, now, before, strict=True):
                found.update((end - begin, end - sizes.maximum(begin, done)))
            before = now
        if any(sizes.free_of(*found) for found in counts):
            return unknown
        return [frozenset(x for x in found if isinstance(x, int) and x > 0) for found in counts]

    def emit(self, code: Function, band: Size) -> None:
        names = [self._emit_link(code.unit, *item) for item in enumerate(self._row_counts())]
        now = self.ranges(band, code)
        before = self.ranges(code.let("before", sizes.maximum(band - 1, 0)), code)
        code.line(f"const int goes_on = {band} > 0 && work->previous == {band} - 1;")
        offsets = list(itertools.accumulate(self.kept_bytes(), initial=0))
        own, source = f"scratch + {code.size(offsets[-1])}", "0"
        for position, link in enumerate(self.links):
            (begin, end), result = now[position], "0"
            if link is not self.links[-1]:
                row_bytes = row_length(link) * link.group.result.dtype.itemsize
                kept = code.declare("char *", "kept", f"scratch + {code.size(offsets[position])}")
                result = code.declare(
                    "char *", "rows", f"{kept} - ({code.size(begin * row_bytes)})"
                )
                old_begin, old_end = before[position]
                shared = code.let(
                    "shared", f"goes_on ? {code.size(sizes.maximum(old_end - begin, 0))} : 0"
                )
                moved = f"{kept} + {code.size((begin - old_begin) * row_bytes)}"
                code.line(f"gk_move_down({kept}, {moved}, {code.size(shared * row_bytes)});")
                begin += shared
            arguments = f"work, {own}, {code.size(begin)}, {code.size(end)}, {source}, {result}"
            code.line(f"if ({code.size(begin)} < {code.size(end)}) {names[position]}({arguments});")
            source = result

    def _emit_link(self, unit: Unit, position: int, counts: frozenset[int] | None) -> str:
        link, code = self.links[position], Function(unit)
        code.line("const int staged = 0;")
        passed = {"source": self.links[position - 1]} if position else {}
        passed |= {"result": link} if link is not self.links[-1] else {}
        for name, owner in passed.items():
            tensor = owner.group.result
            pointer = code.declare(f"{element_type(tensor.dtype)} *", name, f"{name}_rows")
            code.names[unit.context.buffer(tensor)] = pointer
        rows = (code.symbol("row_begin"), code.symbol("row_end", 1))
        shifts = link is not self.links[-1]
        link.write(code, Region(rows, (0, link.columns), self.most_rows[position], counts, shifts))
        name = f"{KERNEL_NAME}_{position}_{link.name}"
        rest = "int64_t row_begin, int64_t row_end, void *source_rows, void *result_rows"
        unit.add(f"GK_REGION {name}(gk_work *work, char *scratch, {rest})", code)
        return name
