"""Scalar expressions as vector C.

Every value is a vector. One loop variable at a time runs across the lanes: what depends on it is
loaded as a vector, and the rest is the same in all lanes. Loads are by address (`Context.lower`).
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from graphkiln.backends.common.indices import out_of_range_text, runs_at_most_once
from graphkiln.backends.cpu.codegen.code import integer
from graphkiln.backends.cpu.codegen.unit import Function, element_type, vector_type
from graphkiln.ir import dtypes, expr, sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, short_name
from graphkiln.ir.expr import Call, Cast, Const, Expr, Fold, Guarded, Load, Lookup, SizeValue
from graphkiln.ir.sizes import Atom, Index, Size

# Independent accumulators hide the latency of each addition in a long reduction.
_PARTIAL_SUMS = 4
# A float32 sum of more terms than this loses digits, so it is taken a block at a time.
TERMS_IN_A_BLOCK = 256


def literal(value: expr.Number, dtype: DType) -> str:
    if not dtypes.is_float(dtype):
        return integer(int(value))
    if math.isfinite(value):
        return repr(float(value)) + ("" if dtype == FLOAT64 else "f")
    if math.isnan(value):
        return '__builtin_nanf("")'
    return "-__builtin_inff()" if value < 0 else "__builtin_inff()"


def scattered_accesses(body: Expr, variable: Size, repeats: Callable[[Size], int]) -> int:
    """How many loads would be gathers if `variable` ran across the lanes."""
    nodes = list(expr.walk(body))
    inner = {v for node in nodes if isinstance(node, Fold) for v in node.variables} - {variable}
    return sum(
        repeats(sizes.product(v.extent for v in inner & node.free if isinstance(v, Index)))
        for node in nodes
        if isinstance(node, Load) and isinstance(variable, Atom)
        if sizes.slope_of(node.indices[0], variable) not in (0, 1)
    )


class Values:
    def __init__(self, code: Function) -> None:
        self.code, self.width = code, code.context.lanes
        self.lane: Atom | None = None
        self.mask: str | None = None

    @contextmanager
    def across(self, variable: Size | None, mask: str | None = None) -> Iterator[None]:
        """Lane k stands for `variable + k`. Lanes outside the mask touch no memory."""
        outer = self.lane, self.mask
        self.lane, self.mask = (variable, mask) if isinstance(variable, Atom) else (None, None)
        yield
        self.lane, self.mask = outer

    def vector_loop(
        self, variable: Size, hint: str, start: Size, stop: Size, body: Callable[[], None]
    ) -> None:
        """Run `body` over a range, a vector at a time. `start` is a multiple of the lanes."""
        code = self.code
        if not isinstance(variable, Index):
            with code.block(), self.across(None):
                body()
            return
        whole = sizes.mod(variable.extent, self.width) == 0
        rest = 0 if whole else sizes.mod(stop - start, self.width)
        if stop - rest != start:
            with code.loop(hint, start, stop - rest, self.width) as position:
                code.names[variable] = position.name
                with self.across(variable):
                    body()
        if rest != 0:
            with code.block("" if isinstance(rest, int) else f"if ({code.size(rest)})"):
                code.define(variable, hint, stop - rest)
                mask = code.declare("vbool", "mask", f"first_lanes({code.size(rest)})")
                with self.across(variable, mask):
                    body()

    def store_along(
        self, variable: Size, hint: str, stop: Size, place: Load, body: Expr, start: Size = 0
    ) -> None:
        self.vector_loop(variable, hint, start, stop, lambda: self.store(place, self.value(body)))

    def hoist(self, body: Expr, variables: Iterable[Size]) -> None:
        """Loop-invariant code motion: compute now whatever does not depend on the variables."""
        stack, seen = [(body, frozenset(variables))], set()
        while stack:
            node, changing = stack.pop()
            if node in seen or node in self.code.names or any(map(runs_at_most_once, changing)):
                continue
            seen.add(node)
            if node.free.isdisjoint(changing) and not any(map(self._is_unset, expr.walk(node))):
                self.value(node)
                continue
            if isinstance(node, Guarded):
                continue
            for lookup in node.lookups:
                if lookup.free.isdisjoint(changing) and not self._varies(lookup):
                    self._prepare([lookup])
            inner = changing.union(node.variables) if isinstance(node, Fold) else changing
            stack.extend((child, inner) for child in reversed(node.children))

    def _is_unset(self, node: Expr) -> bool:
        return isinstance(node, expr.Placeholder) and node not in self.code.names

    def value(self, node: Expr) -> str:
        self.code.unit.dtypes.add(node.dtype)
        if isinstance(node, Const):
            return f"splat_{short_name(node.dtype)}({literal(node.value, node.dtype)})"
        if node not in self.code.names:
            text = self._compute(node)
            if not text.isidentifier():
                text = self.code.declare(vector_type(node.dtype), "value", text)
            self.code.names[node] = text
        return self.code.names[node]

    def scalar(self, node: Expr) -> str:
        """A value that is the same in all lanes, as one element."""
        if isinstance(node, Load):
            return f"{self.code.pointer(node.tensor)}[{self.size(node.indices[0])}]"
        if isinstance(node, SizeValue):
            return self.size(node.size)
        if isinstance(node, Cast) and node.dtype == INT64 and dtypes.is_integer(node.value.dtype):
            return f"(int64_t){self.scalar(node.value)}"
        return f"lane_{short_name(node.dtype)}({self.value(node)}, 0)"

    def size(self, size: Size) -> str:
        self._prepare(sizes.atoms(size))
        return self.code.size(size)

    def store(self, place: Load, value: str) -> None:
        code, name = self.code, short_name(place.dtype)
        pointer, address = code.pointer(place.tensor, "result"), place.indices[0]
        if self.lane is None:
            code.line(f"{pointer}[{self.size(address)}] = lane_{name}({value}, 0);")
        elif sizes.slope_of(address, self.lane) != 1:
            with self._each_lane(address) as at:
                code.line(f"{pointer}[{at}] = lane_{name}({value}, lane);")
        elif self.mask:
            target = f"{pointer} + {self.size(address)}"
            code.line(f"store_masked_{name}({target}, {value}, {self.mask});")
        else:
            code.line(f"store_{name}({pointer} + {self.size(address)}, {value});")

    def _varies(self, part: Expr | Size) -> bool:
        return not isinstance(part, int) and self.lane in part.free

    def _compute(self, node: Expr) -> str:
        match node:
            case Load():
                return self._load(node)
            case SizeValue():
                return self._size_vector(node.size, node.dtype)
            case Call():
                return self._call(node)
            case Cast():
                types = f"{short_name(node.value.dtype)}, {short_name(node.dtype)}"
                return f"GK_CAST({types}, {self.value(node.value)})"
            case expr.BitCast():
                return self._bit_cast(node)
            case Guarded():
                return self._guarded(node)
            case Fold() if self._varies(node):
                return self._fold_in_each_lane(node)
            case Fold():
                return self._fold_across_lanes(node)
        raise AssertionError(f"{node} has no value here")

    def _bit_cast(self, node: expr.BitCast) -> str:
        value = self.value(node.value)
        if node.dtype.itemsize > 2:
            return f"({vector_type(node.dtype)})({value})"
        # The 16-bit floats are float32 in registers.
        if dtypes.is_float(node.dtype):
            return f"gk_unpack_{short_name(node.dtype)}({value})"
        return f"gk_pack_{short_name(node.value.dtype)}({value})"

    def _call(self, node: Call) -> str:
        name, arguments = node.name, list(node.arguments)
        dtype = arguments[-1].dtype
        if name in ("max", "min") and dtype == FLOAT32:
            arguments.sort(key=lambda x: isinstance(x, Const))
            if isinstance(bound := arguments[1], Const) and not math.isnan(bound.value):
                name = "at_least" if name == "max" else "at_most"
        return f"{name}_{short_name(dtype)}({', '.join(map(self.value, arguments))})"

    def _load(self, node: Load) -> str:
        name, address = short_name(node.dtype), node.indices[0]
        pointer = self.code.pointer(node.tensor)
        slope = sizes.slope_of(address, self.lane) if self.lane else 0
        if slope == 0:
            return f"broadcast_{name}({pointer} + {self.size(address)})"
        if slope != 1:
            return self._gather(node.dtype, address, lambda at: f"{pointer}[{at}]")
        if self.mask:
            return f"load_masked_{name}({pointer} + {self.size(address)}, {self.mask})"
        return f"load_{name}({pointer} + {self.size(address)})"

    def _size_vector(self, size: Size, dtype: DType) -> str:
        self.code.unit.dtypes.add(dtype)
        name = short_name(dtype)
        slope = sizes.slope_of(size, self.lane) if self.lane else 0
        if slope is None:
            return self._gather(dtype, size, lambda at: at)
        first = f"splat_{name}({self.size(size)})"
        return (
            first if slope == 0 else f"{first} + iota_{name}() * splat_{name}({self.size(slope)})"
        )

    def _gather(self, dtype: DType, size: Size, element: Callable[[str], str]) -> str:
        lanes = self.code.fresh("lanes")
        self.code.line(f"{element_type(dtype)} {lanes}[GK_LANES] = {{0}};")
        with self._each_lane(size) as at:
            self.code.line(f"{lanes}[lane] = {element(at)};")
        return f"load_{short_name(dtype)}({lanes})"

    @contextmanager
    def _each_lane(self, size: Size) -> Iterator[str]:
        """A loop over the active lanes, and a size's value in each."""
        code = self.code
        varying = {
            atom: self.value(atom.value)
            for atom in sizes.atoms(size)
            if isinstance(atom, Lookup) and self._varies(atom)
        }
        self._prepare(atom for atom in sizes.atoms(size) if atom not in varying)

        def in_lane(atom: Atom) -> str | None:
            if isinstance(atom, Lookup) and atom in varying:
                return self._position(atom, f"{varying[atom]}[lane]")
            return f"({code.names[atom]} + lane)" if atom == self.lane else None

        active = f" if ({self.mask}[lane])" if self.mask else ""
        with code.block(f"for (int lane = 0; lane < GK_LANES; lane++){active}"):
            yield code.size(size, in_lane)

    def _prepare(self, atoms: Iterable[Atom]) -> None:
        for atom in atoms:
            if isinstance(atom, Lookup) and atom not in self.code.names:
                self.code.define(atom, "index", self._position(atom, self.scalar(atom.value)))

    def _position(self, lookup: Lookup, given: str) -> str:
        extent = self.code.size(lookup.extent)
        if lookup.node is None:
            return f"GK_CLAMPED_INDEX({given}, {extent})"
        number = self.code.check(out_of_range_text(lookup.node))
        return f"GK_CHECKED_INDEX({given}, {extent}, {int(lookup.from_end)}, {number})"

    def _holds(self, condition: Size) -> str:
        """The lanes in which a condition is not negative."""
        assert self.lane is not None
        slope = sizes.slope_of(condition, self.lane)
        if slope == -1:
            return f"first_lanes({self.size(condition + 1)})"
        if slope == 1:
            return f"~first_lanes({self.size(-condition)})"
        return f"le_i64(splat_i64(0), {self._size_vector(condition, INT64)})"

    def _guarded(self, node: Guarded) -> str:
        code, result = self.code, self.code.fresh("chosen")
        if not any(map(self._varies, node.conditions)):
            holds = " && ".join(f"{self.size(condition)} >= 0" for condition in node.conditions)
            code.line(f"{vector_type(node.dtype)} {result};")
            for header, branch in ((f"if ({holds})", node.value), ("else", node.otherwise)):
                with code.block(header):
                    code.line(f"{result} = {self.value(branch)};")
            return result
        masks = (
            self._holds(c) if self._varies(c) else f"splat_bool({self.size(c)} >= 0)"
            for c in node.conditions
        )
        holds = code.declare("vbool", "holds", " & ".join(masks))
        code.line(f"{vector_type(node.dtype)} {result} = {{0}};")
        for lanes, branch in ((holds, node.value), (f"~{holds}", node.otherwise)):
            mask = code.declare("vbool", "mask", f"{lanes} & {self.mask}" if self.mask else lanes)
            header = "" if isinstance(branch, Const) else f"if (any_lane({mask}))"
            with code.block(header), self.across(self.lane, mask):
                value = self.value(branch)
                code.line(f"{result} = where_{short_name(node.dtype)}({mask}, {value}, {result});")
        return result

    def _accumulate(self, node: Fold, total: str, masked: bool = False) -> None:
        name, body = short_name(node.dtype), node.body
        if node.combine == "add" and isinstance(body, Call) and body.name == "mul":
            combined = f"fma_{name}({', '.join(map(self.value, body.arguments))}, {total})"
        else:
            combined = f"{node.combine}_{name}({total}, {self.value(body)})"
        if masked and self.mask:
            combined = f"where_{name}({self.mask}, {combined}, {total})"
        self.code.line(f"{total} = {combined};")

    @contextmanager
    def _nest(
        self, variables: Sequence[Index], body: Expr, inner: Sequence[Index] = ()
    ) -> Iterator[None]:
        self.hoist(body, (*variables, *inner))
        if variables:
            with self.code.over(variables[0], "term"), self._nest(variables[1:], body, inner):
                yield
        else:
            yield

    def _fold_in_each_lane(self, node: Fold) -> str:
        start = self.value(expr.identity_of(node.combine, node.dtype))
        total = self.code.declare(vector_type(node.dtype), "total", start)
        blocks = self._blocked_sum(node, sizes.product(node.sizes))
        with self._nest(node.variables, node.body):
            self._accumulate(node, total)
            self._count_term(blocks, total)
        return f"gk_sum_total(&{blocks}, {total})" if blocks else total

    def _blocked_sum(self, node: Fold, terms: Size) -> str | None:
        """Declares the state of a float32 sum whose lanes may each get too many terms."""
        is_sum = node.combine == "add" and node.dtype == FLOAT32
        if not is_sum or sizes.at_most(terms, TERMS_IN_A_BLOCK):
            return None
        return self.code.declare("gk_blocked_sum", "blocks", "{0}")

    def _count_term(self, blocks: str | None, *totals: str) -> None:
        if blocks:
            with self.code.block(f"if (gk_ends_block(&{blocks}, {TERMS_IN_A_BLOCK}))"):
                for total in totals:
                    self.code.line(f"{total} = gk_add_block(&{blocks}, {total});")

    def _fold_across_lanes(self, node: Fold) -> str:
        code, name, estimate = self.code, short_name(node.dtype), self.code.context.estimate
        variable = min(
            reversed(node.variables), key=lambda v: scattered_accesses(node.body, v, estimate) > 0
        )
        step = _PARTIAL_SUMS * self.width
        count = _PARTIAL_SUMS if estimate(variable.extent) >= 2 * step else 1
        bulk = variable.extent - sizes.mod(variable.extent, step) if count > 1 else 0
        totals, start = code.fresh("totals"), self.value(expr.identity_of(node.combine, node.dtype))
        code.line(f"{vector_type(node.dtype)} {totals}[] = {{{', '.join([start] * count)}}};")
        others = [v for v in node.variables if v != variable]
        parts = [f"{totals}[{k}]" for k in range(count)]
        turns = sizes.ceildiv(variable.extent, count * self.width)
        blocks = self._blocked_sum(node, turns * sizes.product(v.extent for v in others))

        def add_rest() -> None:
            self._accumulate(node, f"{totals}[0]", masked=True)
            self._count_term(blocks, *parts)

        with code.block(), self.across(None), self._nest(others, node.body, [variable]):
            if count > 1:
                with code.loop("terms", 0, bulk, step, unroll=False) as first:
                    with code.loop("part", 0, count, unroll=True) as part, self.across(variable):
                        code.define(variable, "term", first + part * self.width)
                        self._accumulate(node, f"{totals}[{part}]")
                    self._count_term(blocks, *parts)
            if bulk != variable.extent:
                self.vector_loop(variable, "term", bulk, variable.extent, add_rest)
        while len(parts) > 1:
            parts = [*parts[2:], f"{node.combine}_{name}({parts[0]}, {parts[1]})"]
        total = f"gk_sum_total(&{blocks}, {parts[0]})" if blocks else parts[0]
        return f"across_{node.combine}_{name}({total})"
