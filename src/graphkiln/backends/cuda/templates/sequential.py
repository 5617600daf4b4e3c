"""Kernels whose elements depend on one another: scan, sort and scatter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from graphkiln.backends.cuda.codegen.code import Code
from graphkiln.backends.cuda.codegen.map_reduce import MapReduce
from graphkiln.backends.cuda.codegen.values import COMBINERS, Values, literal, needs_compensation
from graphkiln.backends.cuda.context import Buffer, Context, Scratch, power_of_two
from graphkiln.backends.cuda.template import Launch, Template
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.addressing import flatten, indices_of, unflatten
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.expr import Const, Expr
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Atom, Index, Shape, Size
from graphkiln.plan.groups import Group

_ELEMENTS_IN_A_TILE = 1024
_UPDATES_IN_A_TILE = 256
# Beyond this many updates that may collide, finding the last by atomics beats taking turns.
_MOST_TURNS = 16


class _AlongAxis(Template, ABC):
    """A line is the elements that differ only along the operation's axis."""

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result = group.result
        assert isinstance(result.op, primitives.Scan | primitives.Sort)
        self.source, self.axis = result.op.operand, result.op.axis
        self.others = result.shape[: self.axis] + result.shape[self.axis + 1 :]
        self.lines, self.length = sizes.product(self.others), result.shape[self.axis]
        self.title, self.launches = self.titled(*result.shape), [Launch(self._write)]

    @abstractmethod
    def _write(self, code: Code) -> Size: ...

    def at(self, line: Size, position: Size) -> Shape:
        outer = unflatten(line, self.others)
        return (*outer[: self.axis], position, *outer[self.axis :])

    def lanes(self, count: Size, most: int) -> int:
        return min(max(power_of_two(self.context.estimate(count)), 2), most)


class Scan(_AlongAxis):
    name = "scan"

    def _write(self, code: Code) -> Size:
        values, result = Values(code), self.group.result
        op = result.op
        assert isinstance(op, primitives.Scan)
        is_last = sizes.product(result.shape[self.axis + 1 :]) == 1
        width = self.lanes(self.length, _ELEMENTS_IN_A_TILE // (2 if is_last else 32))
        height = self.lanes(self.lines, _ELEMENTS_IN_A_TILE // width)
        count = sizes.ceildiv(self.lines, height)
        line, position = Index(-2, self.lines), Index(-3, self.length)
        code.lanes(line, "line", code.size(code.program(count) * height), (height, 1))
        identity, combine = expr.identity_of(op.combine, result.dtype), COMBINERS[op.combine]
        assert isinstance(identity, Const)
        first = literal(identity.value, result.dtype, (height, 1))
        is_long = needs_compensation(op.combine, result.dtype, self.length, width)
        before, lost = code.variable("before", first), is_long and code.variable("lost", first)
        with values.block_loop(position, "position", (1, width)):
            at = self.at(line, position)
            terms = values.filled(self.operand(self.source, at), (height, width))
            within = f"tl.associative_scan({terms}, 1, {combine})"
            within = code.variable("within", f"{lost} + {within}" if lost else within)
            running = code.let("running", f"{combine}({before}, {within})")
            values.store(self.context.place(result, at), running, over=(line, position))
            is_end = f"tl.arange(0, {width})[None, :] == {width - 1}"
            last = f"tl.where({is_end}, {within}, {values.value(identity)})"
            last = code.variable("last", f"tl.reduce({last}, 1, {combine}, keep_dims=True)")
            if lost:
                code.line(f"{lost} = gk.lost({before}, {last})")
            code.line(f"{before} = {combine}({before}, {last})")
        return count


class Sort(_AlongAxis):
    """A rank sort: each element counts those that come before it, which gives its place."""

    name = "sort"

    def _write(self, code: Code) -> Size:
        values, result, lanes = Values(code), self.group.result, self.lanes(self.length, 64)
        op = result.op
        assert isinstance(op, primitives.Sort)
        grid = (self.lines, sizes.ceildiv(self.length, lanes))
        line, block = unflatten(code.program(sizes.product(grid)), grid)
        own, other, place = (Index(number, self.length) for number in (-2, -3, -4))
        code.lanes(own, "position", code.size(block * lanes), (lanes, 1))
        mine = values.value(self.operand(self.source, self.at(line, own)))
        counts = code.variable("counts", literal(0, code.index_type, (lanes, lanes)))
        with values.block_loop(other, "other", (1, lanes)):
            theirs = values.value(self.operand(self.source, self.at(line, other)))
            a, b = (mine, theirs) if op.descending else (theirs, mine)
            is_earlier = f"({code.size(other)} < {code.size(own)}) & ~gk.is_before({b}, {a})"
            precedes = code.let("precedes", f"gk.is_before({a}, {b}) | ({is_earlier})")
            exists = code.bound[other].mask
            counted = f"({precedes} & {exists})" if exists else precedes
            code.line(f"{counts} += {code.as_index(counted)}")
        code.bind(place, code.let("place", f"tl.sum({counts}, 1, keep_dims=True)"), (lanes, 1))
        values.store(self.context.place(result, self.at(line, place)), code.size(own), over=[own])
        return sizes.product(grid)


class Scatter(Template):
    """The result is as if the updates were applied in order, and the same in every run.

    Updates that differ along an axis which is also one of the position's never collide, and run
    in parallel. The rest take turns or, where the last one wins, first find that by an atomic max.
    """

    name = "scatter"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        result = group.result
        op = result.op
        assert isinstance(op, primitives.Scatter)
        self.op, self.title, self.point = op, self.titled(*result.shape), indices_of(op.extents)
        self.apart = [k for k, index in enumerate(self.point) if self._tells_apart(index)]
        self.in_turn = [k for k in range(len(op.extents)) if k not in self.apart]
        copy = [(context.place(result, result.indices), self.operand(op.base, result.indices))]
        steps = [self._take_turns]
        if op.combine is None and context.estimate(self._count(self.in_turn)) > _MOST_TURNS:
            self.winners = Buffer(Scratch(), INT64)
            self.scratch_bytes = result.size * INT64.itemsize
            none = expr.const(-1, INT64)
            copy.append((self.winners.at(flatten(result.indices, result.shape)), none))
            steps = [self._claim, self._write_winners]
        self.launches = [MapReduce(self, result.shape, copy).launch]
        self.launches += map(Launch, steps if sizes.product(op.extents) != 0 else ())

    def _tells_apart(self, index: Size) -> bool:
        for position in map(expr.as_size, self.op.position):
            if position is not None and isinstance(index, Atom):
                slope = sizes.slope_of(position, index)
                others = sizes.free_of(position - index * (slope or 0))
                if isinstance(slope, int) and slope and others.isdisjoint(self.point):
                    return True
        return False

    def _count(self, axes: Sequence[int]) -> Size:
        return sizes.product(self.op.extents[axis] for axis in axes)

    def _spread(self, variable: Size, axes: Sequence[int]) -> dict[Atom, Size]:
        parts = unflatten(variable, [self.op.extents[axis] for axis in axes])
        return bind([self.point[axis] for axis in axes], parts)

    def _lanes(self, code: Code, axes: Sequence[int]) -> tuple[Index, Size]:
        update = Index(-2, self._count(axes))
        width = min(max(power_of_two(self.context.estimate(update.extent)), 2), _UPDATES_IN_A_TILE)
        count = sizes.ceildiv(update.extent, width)
        code.lanes(update, "update", code.size(code.program(count) * width), (1, width))
        return update, count

    def _each(
        self,
        values: Values,
        lanes: Index,
        moved: dict[Atom, Size],
        apply: Callable[[Shape, Expr], None],
    ) -> None:
        """Call `apply` with the position and the value of those updates that take place."""

        def lowered(part: Expr) -> Expr:
            return self.context.lower(substitute(part, moved))

        code, bound = values.code, values.code.bound[lanes]
        wanted = values.filled(lowered(self.op.when), bound.block)
        wanted = code.let("wanted", f"{wanted} & {bound.mask}" if bound.mask else wanted)
        with values.guard(wanted, bound.block):
            at = []
            for axis, part in enumerate(self.op.position):
                at.append(Index(-10 - axis, self.group.result.shape[axis]))
                given = code.as_index(values.filled(lowered(part), bound.block))
                code.bind(at[-1], code.let("position", given), bound.block)
            apply(tuple(at), lowered(self.op.update))

    def _take_turns(self, code: Code) -> Size:
        values, op = Values(code), self.op
        lanes, count = self._lanes(code, self.apart)

        def apply(at: Shape, update: Expr) -> None:
            place = self.context.place(self.group.result, at)
            value = expr.call(op.combine, place, update) if op.combine else update
            values.store(place, values.value(value))

        turn = sizes.index(-3, self._count(self.in_turn))
        with values.loop("turn", self._count(self.in_turn)) as position:
            code.bind(turn, position)
            moved = self._spread(lanes, self.apart) | self._spread(turn, self.in_turn)
            self._each(values, lanes, moved, apply)
            # The thread that reads an element in the next turn may not be the one that wrote it.
            code.line("tl.debug_barrier()")
        return count

    def _claim(self, code: Code) -> Size:
        values, axes = Values(code), range(len(self.op.extents))
        lanes, count = self._lanes(code, axes)

        def apply(at: Shape, _: Expr) -> None:
            winner = self.winners.at(flatten(at, self.group.result.shape))
            address, mask = values.access(winner, "winners")
            number = f"{code.size(lanes)}.to(tl.int64)"
            code.line(f'tl.atomic_max({address}, {number}, {mask}, sem="relaxed")')

        self._each(values, lanes, self._spread(lanes, axes), apply)
        return count

    def _write_winners(self, code: Code) -> Size:
        values, axes, result = Values(code), range(len(self.op.extents)), self.group.result
        lanes, count = self._lanes(code, axes)

        def apply(at: Shape, update: Expr) -> None:
            winner = values.value(self.winners.at(flatten(at, result.shape)))
            value, block = values.value(update), code.bound[lanes].block
            with values.guard(code.let("is_last", f"{winner} == {code.size(lanes)}"), block):
                values.store(self.context.place(result, at), value)

        self._each(values, lanes, self._spread(lanes, axes), apply)
        return count
