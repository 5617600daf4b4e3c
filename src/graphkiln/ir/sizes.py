"""One integer algebra for shapes, indices and buffer sizes.

A `Size` is an `int` or a polynomial over atoms, kept in a normal form, so `==` compares structure
and a fixed shape is just the case where everything has folded to numbers. Division rounds down.
Divisors are never negative; a zero divisor occurs only among the sizes of an empty tensor, and
gives 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce, wraps
from typing import Any, TypeAlias, TypeVar, cast

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

MAX_AXIS = 2**31 - 1
_PROOF_DEPTH = 12
_MOST_REMEMBERED = 8192

F = TypeVar("F", bound=Callable[..., Any])


def _remembered(function: F) -> F:
    """A network asks the same few questions about its sizes in every layer and every pass."""
    recall = lru_cache(_MOST_REMEMBERED, typed=True)(function)

    @wraps(function)
    def answer(*sizes: Size) -> Any:
        for size in sizes:
            if isinstance(size, Sym) and size.reads_data:
                # Remembering it would keep its tensors alive, and the weights behind them.
                return function(*sizes)
        return recall(*sizes)

    return cast(F, answer)


class Sym:
    """A size that is not a number. `key` identifies it, and orders terms."""

    key: tuple[Any, ...]
    terms: Mapping[Monomial, int]

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sym) and self.key == other.key)

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Sym) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Sym) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    @cached_property
    def interval(self) -> Interval:
        low = high = 0
        for monomial, coefficient in self.terms.items():
            start: Interval = (coefficient, coefficient)
            part = reduce(_interval_product, (atom.interval for atom in monomial), start)
            low, high = low + part[0], high + part[1]  # type: ignore[assignment]
        return low, high

    @cached_property
    def free(self) -> frozenset[Atom]:
        """The symbols and indices that this size depends on."""
        return frozenset().union(*(atom.free for atom in factors(self)))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in self.free if isinstance(atom, Symbol))

    @cached_property
    def factors(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @cached_property
    def reads_data(self) -> bool:
        """Whether some part of it is an index that comes from a tensor."""
        return any(isinstance(atom, Ranged) and not isinstance(atom, Index) for atom in atoms(self))


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


class Polynomial(Sym):
    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        keyed = sorted((tuple(map(key_of, m)), c, m) for m, c in terms.items())
        self.terms = {monomial: c for _, c, monomial in keyed}
        self.key = (9, tuple((key, c) for key, c, _ in keyed))

    def __repr__(self) -> str:
        return format_terms(self, repr)


class Atom(Sym):
    """A factor that the algebra does not multiply out."""

    operands: tuple[Size, ...] = ()

    @property
    def terms(self) -> Mapping[Monomial, int]:  # type: ignore[override]
        return {(self,): 1}

    @cached_property
    def free(self) -> frozenset[Atom]:
        return free_of(*self.operands)

    def rebuilt(self, *operands: Size) -> Size:
        return self


class Symbol(Atom):
    """A size that is known only at run time. Users' names have serial 0."""

    def __init__(self, name: str, low: int = 0, high: int = MAX_AXIS, serial: int = 0) -> None:
        self.name, self.low, self.high, self.serial = name, low, high, serial
        self.key = (1, serial, name, low, high)
        self.interval = (low, high)
        self.free = frozenset((self,))

    @property
    def identity(self) -> tuple[int, str]:
        """What stays the same when a pass learns tighter bounds."""
        return self.serial, self.name

    def __repr__(self) -> str:
        return self.name


class Ranged(Atom):
    """An atom that lies in [0, extent)."""

    def __init__(self, extent: Size) -> None:
        self.extent = extent
        self.operands = (extent,)
        self.interval = (0, max(interval(extent)[1] - 1, 0))


class Index(Ranged):
    """A loop variable. In an operation's body, index k counts along axis k."""

    def __init__(self, number: int, extent: Size) -> None:
        super().__init__(extent)
        self.number = number
        self.key = (2, number, key_of(extent))
        self.free = free_of(extent) | {self}

    def rebuilt(self, *operands: Size) -> Size:
        return index(self.number, *operands)

    def __repr__(self) -> str:
        return f"i{self.number}"


class Binary(Atom):
    rank: int

    def __init__(self, a: Size, b: Size) -> None:
        self.a, self.b = self.operands = (a, b)
        self.key = (self.rank, key_of(a), key_of(b))
        self.interval = self._interval(interval(a), interval(b))

    def _interval(self, a: Interval, b: Interval) -> Interval:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.a}, {self.b})"


class Div(Binary):
    rank = 3

    def _interval(self, a: Interval, b: Interval) -> Interval:
        corners = [x // max(y, 1) for x in a for y in b] + [0] * (b[0] < 1)
        return min(corners), max(corners)

    def rebuilt(self, *operands: Size) -> Size:
        return floordiv(*operands)


class Mod(Binary):
    rank = 4

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return 0, max(min(b[1] - 1, a[1] if a[0] >= 0 else math.inf), 0)

    def rebuilt(self, *operands: Size) -> Size:
        return mod(*operands)


class Min(Binary):
    rank = 5

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return min(a[0], b[0]), min(a[1], b[1])

    def rebuilt(self, *operands: Size) -> Size:
        return minimum(*operands)


class Max(Binary):
    rank = 6

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return max(a[0], b[0]), max(a[1], b[1])

    def rebuilt(self, *operands: Size) -> Size:
        return maximum(*operands)


def key_of(size: Size) -> tuple[Any, ...]:
    return size.key if isinstance(size, Sym) else (0, size)


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Sym) else {(): size} if size else {}


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    terms = {monomial: c for monomial, c in terms.items() if c}
    if len(terms) == 1:
        ((monomial, coefficient),) = terms.items()
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    return Polynomial(terms) if terms else 0


def format_terms(size: Size, name: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, c in sorted(terms_of(size).items(), key=lambda term: not term[0]):
        parts = [name(atom) for atom in monomial] + [str(abs(c))] * (abs(c) != 1 or not monomial)
        text += (" - " if c < 0 else " + ") if text else "-" * (c < 0)
        text += "*".join(parts)
    return text or "0"


def factors(size: Size) -> tuple[Atom, ...]:
    """The atoms at the top level of a size, each once."""
    return size.factors if isinstance(size, Sym) else ()


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of a size, nested ones too."""
    for atom in factors(size):
        yield atom
        if isinstance(atom, Binary):
            yield from atoms(atom.a)
            yield from atoms(atom.b)


def free_of(*sizes: Size) -> frozenset[Atom]:
    return frozenset().union(*(size.free for size in sizes if isinstance(size, Sym)))


def interval(size: Size) -> Interval:
    return size.interval if isinstance(size, Sym) else (size, size)


def _interval_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


@_remembered
def index(number: int, extent: Size) -> Size:
    return 0 if extent == 1 else Index(number, extent)


@_remembered
def _add(a: Size, b: Size) -> Size:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


@_remembered
def _multiply(a: Size, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            monomial = tuple(sorted(left + right, key=key_of))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def total(sizes: Iterable[Size]) -> Size:
    return sum(sizes)


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


@_remembered
def _split(a: Size, divisor: Size) -> tuple[Size, Size]:
    """Write `a` as `quotient * divisor + rest`, moving over the terms that divide exactly."""
    if len(terms_of(divisor)) != 1:
        return _split_by_sum(a, divisor)
    ((needed, step),) = terms_of(divisor).items()
    quotient, rest = {}, {}
    for monomial, coefficient in terms_of(a).items():
        others = _without(monomial, needed)
        if others is not None and (coefficient % step == 0 or not monomial):
            quotient[others], rest[monomial] = divmod(coefficient, step)
        else:
            rest[monomial] = coefficient
    return from_terms(quotient), from_terms(rest)


def _split_by_sum(a: Size, divisor: Size) -> tuple[Size, Size]:
    terms = terms_of(divisor)
    leading = max(terms, key=lambda monomial: (len(monomial), tuple(map(key_of, monomial))))
    quotient: Size = 0
    while (part := _split(a, from_terms({leading: terms[leading]}))[0]) != 0:
        quotient, a = quotient + part, a - part * divisor
    return quotient, a


def _without(monomial: Monomial, needed: Monomial) -> Monomial | None:
    others = list(monomial)
    for atom in needed:
        if atom not in others:
            return None
        others.remove(atom)
    return tuple(others)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` where the polynomials divide with no remainder."""
    quotient, rest = _split(a, b) if b != 0 else (0, 1)
    return quotient if rest == 0 else None


def _common_factor(a: Size, divisor: Size) -> tuple[Size, Size, Size] | None:
    """Write `a` as `factor * high + low`, for a factor of the divisor and 0 <= low < factor."""
    if len(terms_of(divisor)) != 1:
        return None
    ((needed, step),) = terms_of(divisor).items()
    shared = {
        from_terms({tuple(atom for atom in needed if atom in monomial): math.gcd(c, step)})
        for monomial, c in terms_of(a).items()
    }
    for factor in sorted(shared - {1, divisor}, key=key_of, reverse=True):
        high, low = _split(a, factor)
        if high != 0 and within(low, factor):
            return factor, high, low
    return None


@_remembered
def floordiv(a: Size, b: Size) -> Size:
    if b == 0 or a == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if within(a, b):
        return 0
    quotient, rest = _split(a, b)
    if rest == 0 or within(rest, b):
        return quotient
    offset = terms_of(rest).get((), 0)
    if isinstance(inner := rest - offset, Div) and (offset == 0 or interval(inner.b)[0] > 0):
        return quotient + floordiv(inner.a + offset * inner.b, inner.b * b)
    if isinstance(rest, Mod) and (times := exact_quotient(rest.b, b)) is not None:
        return quotient + mod(floordiv(rest.a, b), times)
    if common := _common_factor(rest, b):
        return quotient + floordiv(common[1], floordiv(b, common[0]))
    result = Div(rest, b)
    low, high = result.interval
    return quotient + (int(low) if low == high else result)


@_remembered
def mod(a: Size, b: Size) -> Size:
    if b == 0 or a == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if within(a, b):
        return a
    rest = _split(a, b)[1]
    if rest == 0 or within(rest, b):
        return rest
    if isinstance(rest, Mod) and exact_quotient(rest.b, b) is not None:
        return mod(rest.a, b)
    if common := _common_factor(rest, b):
        factor, high, low = common
        return mod(high, floordiv(b, factor)) * factor + low
    return Mod(rest, b)


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


@_remembered
def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else Min(*sorted((a, b), key=key_of))


@_remembered
def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else Max(*sorted((a, b), key=key_of))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False means "not known"."""
    return _nonnegative(b - a, _PROOF_DEPTH)


@_remembered
def within(a: Size, extent: Size) -> bool:
    """Whether `0 <= a < extent` can be proved."""
    return at_most(a + 1, extent) and at_most(0, a)


@_remembered
def _nonnegative(size: Size, depth: int) -> bool:
    """Replace one atom at a time by its worst case, until the numeric bounds settle it."""
    low, high = interval(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for atom in sorted(factors(size), key=key_of, reverse=True):
        slope, rest = _split(size, atom)
        least, most = interval(slope)
        if isinstance(atom, Symbol) or atom in factors(slope):
            continue
        rising = least >= 0 or (most > 0 and _nonnegative(slope, depth // 4))
        if not (rising or most <= 0 or _nonnegative(-slope, depth // 4)):
            continue
        if isinstance(atom, Min | Max):
            cases = (_nonnegative(slope * x + rest, depth - 2 + depth % 2) for x in atom.operands)
            return all(cases) if rising == isinstance(atom, Min) else any(cases)
        if isinstance(atom, Div):
            if not _positive_divisor(atom):
                return False
            worst = atom.a - atom.b + 1 if rising else atom.a
            return _nonnegative(slope * worst + (rest + 1) * atom.b - 1, depth - 1)
        if isinstance(atom, Mod) and not _positive_divisor(atom):
            return False
        return _nonnegative(rest if rising else slope * (atom.operands[-1] - 1) + rest, depth - 1)
    return interval(transform(size, _counted_from_least))[0] >= 0


def _counted_from_least(atom: Atom) -> Size:
    """With w = w' + 1, the terms of h*w - h cancel, and the numeric bounds can settle it."""
    if isinstance(atom, Symbol) and atom.low > 0:
        return Symbol(repr(atom.key), 0, atom.high - atom.low) + atom.low
    return atom


def _positive_divisor(atom: Binary) -> bool:
    # An index is only ever divided by the extents of a tensor that has elements.
    return interval(atom.b)[0] > 0 or any(isinstance(x, Index) for x in free_of(atom.a))


def transform(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """Rebuild a size from what `replace` gives for each of its top-level atoms."""
    images = {atom: replace(atom) for atom in factors(size)}
    if all(image == atom for atom, image in images.items()):
        return size
    return total(product((c, *map(images.__getitem__, m))) for m, c in terms_of(size).items())


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """Replace symbols and indices, all at once."""

    def replace(atom: Atom) -> Size:
        if atom in values:
            return values[atom]
        if atom.free.isdisjoint(values):
            return atom
        return atom.rebuilt(*(substitute(operand, values) for operand in atom.operands))

    return transform(size, replace)


def slope_of(size: Size, variable: Atom) -> Size | None:
    """How much a size grows when `variable` grows by one, if that is always the same."""
    if variable not in free_of(size):
        return 0
    slope, rest = _split(size, variable)
    return None if variable in free_of(slope, rest) else slope
