"""Scalar expressions as Triton blocks.

An index is bound to a scalar or runs along an axis of the block, and Triton broadcasts the rest.
Loads are by address (`Context.lower`). The 16-bit floats are float32 in registers.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from graphkiln.backends.common.indices import out_of_range_text, runs_at_most_once
from graphkiln.backends.cuda.codegen.code import Block, Code, broadcast, type_name
from graphkiln.backends.cuda.context import Buffer, FaultRecord, Weights, power_of_two
from graphkiln.backends.cuda.precision import HALVES
from graphkiln.ir import dtypes, expr, sizes
from graphkiln.ir.addressing import extent_of, unflatten
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64, DType
from graphkiln.ir.expr import Call, Cast, Const, Expr, Fold, Guarded, Load, Lookup, SizeValue
from graphkiln.ir.functions import FUNCTIONS
from graphkiln.ir.rewrite import bind, substitute
from graphkiln.ir.sizes import Index, Size

# A reduction of up to this many terms is written out, so that its loads are in flight together.
_MOST_UNROLLED = 25
# A float32 sum that may take more steps than this, one after another, is compensated.
_MOST_PLAIN_STEPS = 128
COMBINERS = {"add": "gk.add", "mul": "gk.mul", "max": "gk.maximum", "min": "gk.minimum"}


def in_registers(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def literal(value: expr.Number, dtype: DType, block: Block = ()) -> str:
    dtype = in_registers(dtype)
    if not dtypes.is_float(dtype):
        return f"tl.full({list(block)}, {int(value)}, {type_name(dtype)})"
    if math.isfinite(value) and (value or math.copysign(1, value) > 0):
        return f"tl.full({list(block)}, {float(value)!r}, {type_name(dtype)})"
    bits = np.asarray(value, dtype).view(f"u{dtype.itemsize}")
    return f"{literal(int(bits), bits.dtype, block)}.to({type_name(dtype)}, bitcast=True)"


def needs_compensation(combine: str, dtype: DType, terms: Size, lanes: int = 1) -> bool:
    is_long = not sizes.at_most(terms, _MOST_PLAIN_STEPS * lanes)
    return is_long and combine == "add" and in_registers(dtype) == FLOAT32


class Values:
    """With a `width`, a reduction runs along the block's last axis wherever that is free."""

    def __init__(self, code: Code, width: int | None = None) -> None:
        self.code, self.width = code, width
        self.names: ChainMap[Expr, str] = ChainMap()
        # Only where all of these hold is anything read, written or reported.
        self._guards: list[tuple[str, Block]] = []

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        with self.code.scope():
            yield
        self.names = self.names.parents

    @contextmanager
    def loop(self, hint: str, stop: Size, step: int = 1) -> Iterator[str]:
        with self.code.loop(hint, self.size(stop), step) as position, self.scope():
            yield position

    @contextmanager
    def block_loop(self, variable: Size, hint: str, block: Block) -> Iterator[None]:
        """All values of an index, a block at a time."""
        extent = extent_of(variable)
        if sizes.at_most(1, extent) and sizes.at_most(extent, max(block)):
            with self.scope():
                self.code.lanes(variable, hint, "0", block)
                yield
        else:
            with self.loop(f"first_{hint}", extent, max(block)) as start:
                self.code.lanes(variable, hint, start, block)
                yield

    @contextmanager
    def guard(self, mask: str, block: Block) -> Iterator[None]:
        self._guards.append((mask, block))
        with self.scope():
            yield
        self._guards.pop()

    def conditions(self, conditions: Sequence[Size]) -> tuple[str, Block]:
        self._look_up(*conditions)
        mask = self.code.let("holds", " & ".join(map(self.code.holds, conditions)))
        return mask, self.code.block_of(sizes.free_of(*conditions))

    def size(self, size: Size) -> str:
        self._look_up(size)
        return self.code.size(size)

    def value(self, node: Expr) -> str:
        if node not in self.names:
            hint = node.name if isinstance(node, Call) else type(node).__name__.lower()
            self.names[node] = self.code.let(hint, self._compute(node))
        return self.names[node]

    def filled(self, node: Expr, block: Block) -> str:
        """A value with the whole shape of a block."""
        return self.code.let("block", f"tl.broadcast_to({self.value(node)}, {list(block)})")

    def operand(self, node: Expr, dtype: DType, block: Block) -> str:
        """For `tl.dot`. A plain load stays one, so that Triton can copy it ahead of its use."""
        if isinstance(node, Guarded) and node.otherwise is expr.const(0, node.dtype):
            with self.guard(*self.conditions(node.conditions)):
                if isinstance(node.value, Load | Guarded):
                    return self.operand(node.value, dtype, block)
        text = self._load(node) if isinstance(node, Load) else self.value(node)
        if self._guards and not isinstance(node, Load):
            text = f"tl.where({' & '.join(x for x, _ in self._guards)}, {text}, 0)"
        return self.code.let(
            "operand", f"tl.broadcast_to({text}.to({type_name(dtype)}), {list(block)})"
        )

    def store(self, place: Load, value: str, over: Iterable[Size] = ()) -> None:
        """`over` are indices along which the value runs, even if the address does not."""
        address, mask = self.access(place, "result", over, (1, 1))
        self.code.line(f"tl.store({address}, {value}{f', {mask}' if mask else ''})")

    def access(
        self, place: Load, hint: str, over: Iterable[Size] = (), least: Block = ()
    ) -> tuple[str, str]:
        """An element's pointer, and the lanes in which it may be used. Empty text means all."""
        buffer, code, over = place.tensor, self.code, sizes.free_of(*over)
        assert isinstance(buffer, Buffer)
        self._look_up(address := place.indices[0])
        if any(isinstance(x, Lookup) for x in sizes.atoms(address)):
            code.tables.add(buffer.memory)
        mask, block = self._mask([*sizes.atoms(address), *place.free, *over])
        least = broadcast(least, code.block_of(over))
        pointer = code.pointer(buffer, "weights" if isinstance(buffer.memory, Weights) else hint)
        text = f"{pointer} + ({code.terms(address)})" if address != 0 else pointer
        if (whole := broadcast(block, least, own := code.block_of(place.free))) != own:
            text = f"{text} + {literal(0, code.index_type, whole)}"
        return text, mask

    def hoist(self, body: Expr, variables: Iterable[Size]) -> None:
        """Loop-invariant code motion: compute now the reductions free of these variables."""
        stack, seen = [(body, frozenset(variables))], set()
        while stack:
            node, changing = stack.pop()
            if node in seen or node in self.names or any(map(runs_at_most_once, changing)):
                continue
            seen.add(node)
            if isinstance(node, Fold) and node.free.isdisjoint(changing):
                self.value(node)
            elif not isinstance(node, Guarded):
                inner = changing.union(node.variables) if isinstance(node, Fold) else changing
                children = (*(lookup.value for lookup in node.lookups), *node.children)
                stack.extend((child, inner) for child in reversed(children))

    def _mask(self, atoms: Iterable[sizes.Atom]) -> tuple[str, Block]:
        bounds = (self.code.bound[x] for x in atoms if x in self.code.bound)
        masks = dict(sorted({*self._guards, *((x.mask, x.block) for x in bounds if x.mask)}))
        text = self.code.let("mask", " & ".join(masks)) if masks else ""
        return text, broadcast(*masks.values())

    def _block(self, node: Expr | Lookup) -> Block:
        """A block shape to which a value certainly broadcasts."""
        return broadcast(self.code.block_of(node.free), *(block for _, block in self._guards))

    def _compute(self, node: Expr) -> str:
        kind = type_name(in_registers(node.dtype))
        match node:
            case Const():
                return literal(node.value, node.dtype)
            case SizeValue():
                return f"tl.cast({self.size(node.size)}, {kind})"
            case Load():
                assert isinstance(node.tensor, Buffer)
                is_same = node.tensor.stored == in_registers(node.dtype) != BOOL
                return self._load(node) + ("" if is_same else f".to({kind})")
            case Call():
                return FUNCTIONS[node.name].triton.format(*map(self.value, node.arguments))
            case Cast():
                return self._cast(
                    self.value(node.value), in_registers(node.value.dtype), node.dtype
                )
            case expr.BitCast():
                stored = f"{self.value(node.value)}.to({type_name(node.value.dtype)})"
                return f"{stored}.to({type_name(node.dtype)}, bitcast=True).to({kind})"
            case Guarded():
                return self._guarded(node)
            case Fold() if self.width and self._block(node)[-1:] in ((), (1,)):
                return self._fold_across_lanes(node, self.width)
            case Fold():
                return self._fold_in_each_lane(node)
        raise AssertionError(f"{node} has no value here")

    def _load(self, node: Load) -> str:
        address, mask = self.access(node, "source")
        return self.code.let("loaded", f"tl.load({address}{f', {mask}, 0' if mask else ''})")

    def _cast(self, value: str, source: DType, dtype: DType) -> str:
        if dtype in HALVES:
            return f"{value}.to(tl.float32).to({type_name(dtype)}).to(tl.float32)"
        if dtypes.is_float(source) and dtypes.is_integer(dtype):
            low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
            limits = literal(low, dtype), literal(high, dtype), literal(float(high + 1), source)
            return f"gk.saturated({value}, {', '.join(limits)})"
        return value if dtype == source else f"{value}.to({type_name(dtype)})"

    def _guarded(self, node: Guarded) -> str:
        holds, block = self.conditions(node.conditions)
        with self.guard(holds, block):
            value = self.value(node.value)
        is_plain = isinstance(node.otherwise, Const)
        with self.guard(holds if is_plain else self.code.let("fails", f"~{holds}"), block):
            otherwise = self.value(node.otherwise)
        return f"tl.where({holds}, {value}, {otherwise})"

    def _look_up(self, *parts: Size) -> None:
        for atom in (atom for part in parts for atom in sizes.atoms(part)):
            if isinstance(atom, Lookup) and atom not in self.code.bound:
                self._bind_lookup(atom)

    def _bind_lookup(self, lookup: Lookup) -> None:
        """A bad index is reported and then clamped, so that no kernel ever reads out of bounds."""
        code, given, block = self.code, self.value(lookup.value), self._block(lookup)
        extent = code.let("extent", f"tl.cast({self.size(lookup.extent)}, tl.int64)")
        if lookup.node is not None:
            record = Buffer(FaultRecord(out_of_range_text(lookup.node)), INT64)
            least = f"-{extent}" if lookup.from_end else "0"
            wrong = code.let("wrong", f"({given} < {least}) | ({given} >= {extent})")
            with self.guard(wrong, block):
                self.store(record.at(0), given, over=[lookup])
                self.store(record.at(1), f"{extent} + 1", over=[lookup])
            given = code.let("position", f"tl.where({given} < 0, {given} + {extent}, {given})")
        clamped = f"tl.maximum(tl.minimum({given}, {extent} - 1), 0)"
        mask = None if sizes.at_most(1, lookup.extent) else code.let("is_filled", f"{extent} > 0")
        code.bind(lookup, code.let("position", code.as_index(clamped)), block, mask)

    def _combined(self, node: Fold, total: str, term: Expr) -> str:
        if node.combine == "add" and isinstance(term, Call) and term.name == "mul":
            return FUNCTIONS["fma"].triton.format(*map(self.value, term.arguments), total)
        return FUNCTIONS[node.combine].triton.format(total, self.value(term))

    def _start(self, node: Fold, block: Block, lanes: int = 1) -> tuple[str, str | None]:
        """The running total and, for a long sum, its Kahan compensation."""
        identity = expr.identity_of(node.combine, node.dtype)
        assert isinstance(identity, Const)
        first = literal(identity.value, node.dtype, block)
        is_long = needs_compensation(node.combine, node.dtype, sizes.product(node.sizes), lanes)
        total = self.code.variable("total", first)
        return total, self.code.variable("lost", first) if is_long else None

    def _accumulate(
        self, node: Fold, total: str, lost: str | None, term: Expr, exists: str | None = None
    ) -> None:
        combined = self._combined(node, lost or total, term)
        if exists:
            combined = f"tl.where({exists}, {combined}, {lost or total})"
        if lost:
            addend = self.code.variable("addend", combined)
            self.code.line(f"{lost} = gk.lost({total}, {addend})")
            combined = f"{total} + {addend}"
        self.code.line(f"{total} = {combined}")

    def _fold_in_each_lane(self, node: Fold) -> str:
        total, lost = self._start(node, self._block(node))
        is_plain = not any(isinstance(x, Fold) for x in expr.walk(node.body))
        width, self.width = self.width, None

        def nest(variables: Sequence[Index]) -> None:
            extents = [x.extent for x in variables if isinstance(x.extent, int)]
            is_short = len(extents) == len(variables) and math.prod(extents) <= _MOST_UNROLLED
            if not variables or (is_short and is_plain):
                for point in itertools.product(*map(range, extents)):
                    term = substitute(node.body, bind(variables, point))
                    self._accumulate(node, total, lost, term)
                return
            self.hoist(node.body, variables)
            with self.loop("term", variables[0].extent) as position:
                self.code.bind(variables[0], position)
                nest(variables[1:])

        nest(node.variables)
        self.width = width
        return total

    def _fold_across_lanes(self, node: Fold, width: int) -> str:
        self.hoist(node.body, node.variables)
        count = sizes.product(node.sizes)
        lanes = (1, min(max(power_of_two(int(sizes.interval(count)[1])), 2), width))
        term = Index(node.variables[0].number, count)
        body = substitute(node.body, bind(node.variables, unflatten(term, node.sizes)))
        total, lost = self._start(node, broadcast(self._block(node), lanes), lanes[1])
        with self.block_loop(term, "term", lanes):
            self._accumulate(node, total, lost, body, self.code.bound[term].mask)
        return f"tl.reduce({total}, 1, {COMBINERS[node.combine]}, keep_dims=True)"
