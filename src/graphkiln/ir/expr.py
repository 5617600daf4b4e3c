"""Scalar expressions: what one element of a tensor is.

Expressions are interned, so equal ones are one object. Build them with the functions and operators
here, which check types and fold what is already known.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir import dtypes, scope, sizes
from graphkiln.ir.dtypes import BOOL, INT32, INT64, DType
from graphkiln.ir.functions import FUNCTIONS
from graphkiln.ir.interning import Interned, cached
from graphkiln.ir.sizes import Atom, Index, Shape, Size, Sym

if TYPE_CHECKING:
    from graphkiln.ir.tensor import Tensor

Number: TypeAlias = bool | int | float
Combine: TypeAlias = Literal["add", "mul", "max", "min"]

_serials = itertools.count()


class Expr(Interned):
    dtype: DType
    serial: int

    def _derive(self) -> None:
        self.serial = next(_serials)

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def sizes(self) -> Shape:
        return ()

    @cached
    def lookups(self) -> tuple[Lookup, ...]:
        """The data-dependent indices in this node's own sizes."""
        from_data = (size for size in self.sizes if isinstance(size, Sym) and size.reads_data)
        found = (atom for size in from_data for atom in sizes.atoms(size))
        return tuple(dict.fromkeys(atom for atom in found if isinstance(atom, Lookup)))

    @cached
    def free(self) -> frozenset[Atom]:
        """The symbols and loop variables that this expression depends on."""
        return sizes.free_of(*self.sizes).union(*(child.free for child in self.children))

    @cached
    def descendants(self) -> tuple[Expr, ...]:
        """What `walk` gives before this node."""
        return tuple(_depth_first(self))[:-1]

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)


Operand: TypeAlias = Expr | Number | Sym


class Const(Expr):
    __match_args__ = ("value", "dtype")
    value: Number

    def __new__(cls, value: Number, dtype: DType) -> Self:
        # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
        return cls._under((cls, repr(value), dtype), value, dtype)


class SizeValue(Expr):
    """A size or an index, as an int32 or int64 value."""

    __match_args__ = ("size", "dtype")
    size: Sym

    @property
    def sizes(self) -> Shape:
        return (self.size,)


class Placeholder(Expr):
    """A value that an operation supplies to its own expression, such as attention's raw score."""

    __match_args__ = ("name", "dtype")
    name: str


class Load(Expr):
    __match_args__ = ("tensor", "indices", "dtype")
    tensor: Tensor
    indices: Shape

    @property
    def sizes(self) -> Shape:
        return self.indices


class Call(Expr):
    """A function from the table. Every argument is evaluated, those of `where` too."""

    __match_args__ = ("name", "arguments", "dtype")
    name: str
    arguments: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments


class Cast(Expr):
    __match_args__ = ("value", "dtype")
    value: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)


class BitCast(Expr):
    """A float's bits as the unsigned integer of its width, or the reverse."""

    __match_args__ = ("value", "dtype")
    value: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)


class Guarded(Expr):
    """`value` where no condition is negative, else `otherwise`. Only that one is evaluated."""

    __match_args__ = ("conditions", "value", "otherwise", "dtype")
    conditions: Shape
    value: Expr
    otherwise: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value, self.otherwise)

    @property
    def sizes(self) -> Shape:
        return self.conditions


class Fold(Expr):
    """`body` combined over all values of `variables`, in any order."""

    __match_args__ = ("combine", "variables", "body", "dtype")
    combine: Combine
    variables: tuple[Index, ...]
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def sizes(self) -> Shape:
        return tuple(variable.extent for variable in self.variables)

    @cached
    def free(self) -> frozenset[Atom]:
        return (self.body.free | sizes.free_of(*self.sizes)) - set(self.variables)


class Lookup(sizes.Ranged):
    """An index that comes from data.

    With a `node` to blame, values out of range are an error, and so are negative ones unless they
    count `from_end`. With none, the value is clamped into range.
    """

    __match_args__ = ("value", "extent", "node", "from_end")
    value: Expr
    node: str | None
    from_end: bool

    def _derive(self) -> None:
        super()._derive()
        blame = (self.node is None, self.node or "")
        self.key = (7, self.value.serial, sizes.key_of(self.extent), *blame, self.from_end)
        self.free = self.value.free | sizes.free_of(self.extent)
        self.reads_data = True

    def __repr__(self) -> str:
        return f"lookup({self.extent})"


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct subexpression, those inside indices too, children first."""
    return iter((*roots[0].descendants, *roots)) if len(roots) == 1 else _depth_first(*roots)


def _depth_first(*roots: Expr) -> Iterator[Expr]:
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, finished = stack.pop()
        if finished:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack += [(child, False) for child in reversed(expr.children)]
            if expr.lookups:
                stack += [(lookup.value, False) for lookup in reversed(expr.lookups)]


def loads(*roots: Expr) -> list[Load]:
    return [expr for expr in walk(*roots) if isinstance(expr, Load)]


def const(value: Any, dtype: DType) -> Expr:
    array = np.asarray(value)
    if array.dtype == object and isinstance(value, int) and dtypes.is_integer(dtype):
        raise InputError(f"its sizes lead to the number {value}, which does not fit in 64 bits")
    return Const(dtypes.convert(array, dtype).item(), dtype)


def size_value(size: Size, dtype: DType = INT64) -> Expr:
    if isinstance(size, int):
        return const(size, dtype)
    return SizeValue(size, dtype) if dtype in (INT32, INT64) else cast(size_value(size), dtype)


def as_size(expr: Expr) -> Size | None:
    if isinstance(expr, SizeValue):
        return expr.size
    return int(expr.value) if isinstance(expr, Const) and dtypes.is_integer(expr.dtype) else None


def _typed(operands: Sequence[Operand]) -> list[Expr]:
    """Numbers and sizes take the type of the expressions beside them."""
    types = {x.dtype for x in operands if isinstance(x, Expr)} or {INT64}
    if len(types) > 1:
        raise InputError(f"operands have different types: {' and '.join(sorted(map(str, types)))}")
    (dtype,) = types
    return [
        x
        if isinstance(x, Expr)
        else size_value(x, dtype)
        if isinstance(x, Sym)
        else const(x, dtype)
        for x in operands
    ]


def call(name: str, *operands: Operand) -> Expr:
    if name == "where":
        return where(*operands)
    function, arguments = FUNCTIONS[name], _typed(operands)
    dtype = arguments[0].dtype
    if not function.accepts(dtype):
        raise UnsupportedError(f"'{name}' is not defined for {dtype} values")
    result = BOOL if function.predicate else dtype
    known = [np.asarray(x.value, dtype) for x in arguments if isinstance(x, Const)]
    if len(known) == len(arguments):
        return const(function.evaluate(*known), result)
    if len(arguments) == 2:
        folded = _on_sizes(name, *arguments) or _without_identity(name, *arguments)
        if folded is not None:
            return folded
    if name == "neg" and isinstance(arguments[0], SizeValue):
        return call("sub", 0, arguments[0])
    return Call(name, tuple(arguments), result)


def _without_identity(name: str, a: Expr, b: Expr) -> Expr | None:
    if name in ("add", "mul", "and", "or") and isinstance(a, Const):
        a, b = b, a
    if not isinstance(b, Const):
        return None
    if a.dtype == BOOL and name in ("and", "or"):
        return a if b.value == (name == "and") else b
    identity = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(name)
    return a if b.value == identity else None


def _on_sizes(name: str, x: Expr, y: Expr) -> Expr | None:
    """Keep arithmetic on sizes in the size algebra, where shapes and indices can use it."""
    a, b = as_size(x), as_size(y)
    if a is None or b is None:
        return None
    if name in ("lt", "le"):
        gap = int(name == "lt")
        holds, fails = sizes.at_most(a + gap, b), sizes.at_most(b + 1 - gap, a)
        return const(holds, BOOL) if holds or fails else None
    if name in ("eq", "ne"):
        decided = a == b or sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a)
        return const((a == b) == (name == "eq"), BOOL) if decided else None
    if name in ("add", "sub", "mul"):
        result = a + b if name == "add" else a - b if name == "sub" else a * b
    elif name in ("max", "min"):
        result = sizes.maximum(a, b) if name == "max" else sizes.minimum(a, b)
    elif name in ("div", "mod", "fmod") and scope.is_natural(a) and sizes.at_most(0, b):
        result = sizes.floordiv(a, b) if name == "div" else sizes.mod(a, b)
    else:
        return None
    # Sizes of real tensors do not wrap around, but a computation on positions may mean to.
    low, high = sizes.interval(result)
    fits = dtypes.lowest(x.dtype) <= low and high <= dtypes.highest(x.dtype)
    positional = any(isinstance(atom, Index) for atom in sizes.free_of(result))
    small = all(abs(c) < 2**16 for c in sizes.terms_of(result).values())
    return size_value(result, x.dtype) if fits or (small and not positional) else None


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    if not isinstance(condition, Expr) or condition.dtype != BOOL:
        raise InputError("a condition must have the type bool")
    a, b = _typed((a, b))
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a is b else Call("where", (condition, a, b), a.dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(np.asarray(value.value, value.dtype), dtype)
    if isinstance(value, SizeValue) and dtype in (INT32, INT64):
        small = all(abs(c) < 2**16 for c in value.size.terms.values())
        if small or dtype == INT64:
            return SizeValue(value.size, dtype)
    return Cast(value, dtype)


def bit_cast(value: Expr, dtype: DType) -> Expr:
    """The same bits in another type of the same width."""
    if value.dtype == dtype:
        return value
    bits = np.dtype(f"u{dtype.itemsize}")
    word = BitCast(value, bits) if dtypes.is_float(value.dtype) else value
    return BitCast(cast(word, bits), dtype) if dtypes.is_float(dtype) else cast(word, dtype)


def guarded(conditions: Sequence[Size], value: Expr, otherwise: Operand) -> Expr:
    value, otherwise = _typed((value, otherwise))
    open_conditions = tuple(dict.fromkeys(c for c in conditions if not sizes.at_most(0, c)))
    if any(sizes.at_most(condition, -1) for condition in open_conditions):
        return otherwise
    return Guarded(open_conditions, value, otherwise, value.dtype) if open_conditions else value


def inside(indices: Sequence[Size], shape: Sequence[Size]) -> Shape:
    """The conditions under which indices lie inside a shape, for `guarded`."""
    return tuple(c for i, n in zip(indices, shape, strict=True) for c in (i, n - 1 - i))


def identity_of(combine: Combine, dtype: DType) -> Expr:
    limits = {"max": dtypes.lowest(dtype), "min": dtypes.highest(dtype)}
    return const(np.asarray(limits.get(combine, int(combine == "mul")), dtype), dtype)


def fold(combine: Combine, variables: Sequence[Size], body: Expr) -> Expr:
    loops = tuple(variable for variable in variables if isinstance(variable, Index))
    if any(variable.extent == 0 for variable in loops):
        return identity_of(combine, body.dtype)
    return Fold(combine, loops, body, body.dtype) if loops else body


def lookup(value: Expr, extent: Size, node: str | None, from_end: bool = True) -> Size:
    size = as_size(value)
    if size is not None:
        if node is None:
            return sizes.maximum(sizes.minimum(size, extent - 1), 0)
        for candidate in (size, size + extent) if from_end else (size,):
            if sizes.within(candidate, extent):
                return candidate
    return Lookup(cast(value, INT64), extent, node, from_end)
