"""Finds pools and resizes, and separates their last axis from the others.

A window of k by k then costs 2k steps. A CPU also needs this form where the windows slide along
the innermost axis, since its vectors would otherwise be gathered lane by lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import expr, scope, sizes
from graphkiln.ir.access import term_of
from graphkiln.ir.addressing import indices_of, loop_variables
from graphkiln.ir.dtypes import BOOL, FLOAT32
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Combine, Expr, Fold, Guarded, Load
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Map, Stencil
from graphkiln.ir.rewrite import replace_loads
from graphkiln.ir.sizes import Index, Shape, Size
from graphkiln.ir.tensor import Tensor
from graphkiln.passes.simplify.views import as_tensor

# With fewer than this, most lanes would be idle.
_LEAST_LINES = 4
_LEAST_CHANNELS = 8
# A line is staged whole, which pays if at least this share of it is read.
_LEAST_READ = 0.25
# Storing an element of a line and loading it again, in taps.
_STAGING_TAPS = 2
# Windows of this length that do not overlap are best reduced with the lanes along each.
_LONG_RUN = 16


def find_stencils(graph: Graph) -> None:
    estimate = Estimate.of(graph)
    # Readers first, so that the pass along an outer axis becomes the lines of the next one.
    staged: set[Tensor] = set()
    for tensor in reversed(graph.tensors()):
        window = None if tensor in staged else _Window.of(tensor)
        if window is None or not window.pays(estimate):
            continue
        with scope.origin(*tensor.nodes):
            if op := window.separated():
                staged.add(op.lines)
                stencil = Tensor(op, tensor.shape, FLOAT32)
                tensor.become(stencil.astype(tensor.dtype))


def _is_plain(position: Size, index: Size) -> bool:
    return not loop_variables(position - index)


def _slides(position: Size, index: Index) -> bool:
    """Whether a position comes from a window, a table or a shifted enlargement.

    A plain enlargement is a reshape of a broadcast, which needs no stencil.
    """
    kinds = {type(atom) for atom in sizes.atoms(position)}
    enlarges = sizes.Div in kinds and not kinds.isdisjoint((sizes.Min, sizes.Max))
    return loop_variables(position) != {index} or expr.Lookup in kinds or enlarges


@dataclass(frozen=True)
class _Window:
    """The `loads` of a map, which differ only at `place`, where they slide with its `axis`.

    `own` holds that axis's index, and the variables of its taps.
    """

    tensor: Tensor
    body: Expr
    axis: int
    place: int
    loads: tuple[Load, ...]
    own: frozenset[Index]

    @staticmethod
    def of(tensor: Tensor) -> "_Window | None":
        """Along the last axis, or along the one before the channels."""
        if not isinstance(tensor.op, Map):
            return None
        at = {i: axis for axis, i in enumerate(tensor.indices) if isinstance(i, Index)}
        loads = tuple(x for x in tensor.op.loads if len(x.free & at.keys()) > 1)
        if not loads or any(x.tensor is not loads[0].tensor for x in loads):
            return None
        if loads[0].tensor.value is not None or tensor.size == 0:
            return None
        indices = loads[0].indices
        places = [k for k, extent in enumerate(loads[0].tensor.shape) if extent != 1]
        for index, place in zip(reversed([*at][-2:]), reversed(places), strict=False):
            if all(_is_plain(x.indices[place], index) for x in loads):
                continue
            positions, others = [x.indices[place] for x in loads], _without(indices, place)
            own = frozenset(loop_variables(*positions))
            fits = (
                own & at.keys() == {index}
                and own.isdisjoint(loop_variables(*others))
                # An axis that is reduced whole has no window.
                and all(x & at.keys() for x in map(loop_variables, others) if x)
                and all(_without(x.indices, place) == others for x in loads)
                and any(_slides(position, index) for position in positions)
            )
            return _Window(tensor, tensor.op.body, at[index], place, loads, own) if fits else None
        return None

    @property
    def length(self) -> Size:
        return self.loads[0].tensor.shape[self.place]

    def pays(self, estimate: Estimate) -> bool:
        shape, source = self.tensor.shape, self.loads[0].tensor
        reads = len(self.loads) * estimate(sizes.product(v.extent for v in self.own))
        length = estimate(self.length)
        if estimate(sizes.product(shape[self.axis + 1 :])) < _LEAST_CHANNELS:
            lines = estimate(sizes.product(shape[: self.axis]))
            is_long_run = reads <= length and reads >= _LONG_RUN * estimate(shape[self.axis])
            return lines >= _LEAST_LINES and reads >= _LEAST_READ * length and not is_long_run
        if isinstance(self.body, Fold):
            others = (v.extent for v in self.body.variables if v not in self.own)
            taps = estimate(sizes.product(others))
        else:
            taps = 1
        if taps == 1 and isinstance(source.op, Map) and any(x.lookups for x in source.op.loads):
            # The pass before this one, which would otherwise be stored or repeated.
            return reads > length
        return length * (taps + _STAGING_TAPS) + reads < taps * reads

    def separated(self) -> Stencil | None:
        body, dtype = self.body, self.tensor.dtype
        selects = isinstance(body, Load) or (isinstance(body, Fold) and body.combine == "max")
        # Narrow values are exact in float32.
        if dtype != FLOAT32 and not (selects and dtype.itemsize <= 2 and dtype != BOOL):
            return None
        if isinstance(body, Fold) and (stencil := self._pool(body)):
            return stencil
        if self.loads[0].dtype != dtype or (dtype != FLOAT32 and not isinstance(body, Load)):
            return None
        guards = [x for x in expr.walk(body) if isinstance(x, Guarded)]
        if not all(self._is_own(condition) for guard in guards for condition in guard.conditions):
            return None
        if not loop_variables(*self.loads[0].indices) <= {*self.own, *self.tensor.indices}:
            return None
        lines = self._lines(self._along_line(self.loads[0]))
        reads = {load: self._read(lines, load) for load in self.loads}
        without = replace_loads(body, lambda x: self._mark(x) if x in reads else x)
        if not {x for x in without.free if isinstance(x, Index)} <= self.own:
            return None
        return Stencil(lines, self.axis, replace_loads(body, lambda x: reads.get(x, x)))

    def _pool(self, fold: Fold) -> Stencil | None:
        """For a fold whose terms depend on the window only through their load."""
        term, conditions = term_of(fold)
        if len(self.loads) != 1 or any(isinstance(x, Guarded | Fold) for x in expr.walk(term)):
            return None
        (load,) = self.loads
        outer = [x for x in conditions if self.own.isdisjoint(loop_variables(x))]
        inner = [x for x in conditions if x not in outer]
        unplaced = replace_loads(term, lambda x: expr.Placeholder("", x.dtype) if x is load else x)
        if not self.own.isdisjoint(unplaced.free) or not all(map(self._is_own, inner)):
            return None
        term = replace_loads(term, lambda x: self._along_line(x) if x is load else x)
        others = [v for v in fold.variables if v not in self.own]
        lines = self._lines(_guarded_fold(fold.combine, others, outer, term))
        taps = [v for v in fold.variables if v in self.own]
        body = _guarded_fold(fold.combine, taps, inner, self._read(lines, load))
        return Stencil(lines, self.axis, body)

    def _is_own(self, condition: Size) -> bool:
        variables = loop_variables(condition)
        return bool(variables) and variables <= self.own

    def _mark(self, load: Load) -> Expr:
        return expr.size_value(load.indices[self.place], load.dtype)

    @property
    def _line_shape(self) -> Shape:
        return _with(self.tensor.shape, self.axis, self.length)

    def _along_line(self, load: Load) -> Expr:
        return load.tensor[_with(load.indices, self.place, indices_of(self._line_shape)[self.axis])]

    def _lines(self, body: Expr) -> Tensor:
        return as_tensor(self._line_shape, expr.cast(body, FLOAT32))

    def _read(self, lines: Tensor, load: Load) -> Expr:
        return lines[_with(self.tensor.indices, self.axis, load.indices[self.place])]


def _guarded_fold(
    combine: Combine, variables: Sequence[Index], conditions: Sequence[Size], term: Expr
) -> Expr:
    nothing = expr.identity_of(combine, term.dtype)
    return expr.fold(combine, variables, expr.guarded(conditions, term, nothing))


def _with(parts: Shape, position: int, part: Size) -> Shape:
    return (*parts[:position], part, *parts[position + 1 :])


def _without(parts: Shape, position: int) -> Shape:
    return _with(parts, position, 0)
