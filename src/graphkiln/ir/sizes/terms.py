"""Sizes as polynomials over atoms, in a normal form, with their numeric bounds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce, wraps
from typing import Any, TypeAlias, TypeVar, cast

# For `//` and `%`, which simplify. The package is complete by the time that they are used.
from graphkiln.ir import sizes

Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]

MAX_AXIS = 2**31 - 1
_MOST_MEMOIZED = 8192

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """A network asks the same few questions about its sizes in every layer and every pass."""
    recall = lru_cache(_MOST_MEMOIZED, typed=True)(function)

    @wraps(function)
    def answer(*parts: Size) -> Any:
        for size in parts:
            if isinstance(size, Sym) and size.reads_data:
                # Remembering it would keep its tensors alive, and the weights behind them.
                return function(*parts)
        return recall(*parts)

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
        return sizes.floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return sizes.floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return sizes.mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return sizes.mod(other, self)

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
        corners = [x // max(y, 1) for x in a for y in b]
        if b[0] < 1:
            corners.append(0)
        return min(corners), max(corners)


class Mod(Binary):
    rank = 4

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return 0, max(min(b[1] - 1, a[1] if a[0] >= 0 else math.inf), 0)


class Min(Binary):
    rank = 5

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return min(a[0], b[0]), min(a[1], b[1])


class Max(Binary):
    rank = 6

    def _interval(self, a: Interval, b: Interval) -> Interval:
        return max(a[0], b[0]), max(a[1], b[1])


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
        parts = [name(atom) for atom in monomial]
        if abs(c) != 1 or not monomial:
            parts.append(str(abs(c)))
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += minus if c < 0 else plus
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


def free_of(*parts: Size) -> frozenset[Atom]:
    return frozenset().union(*(size.free for size in parts if isinstance(size, Sym)))


def interval(size: Size) -> Interval:
    return size.interval if isinstance(size, Sym) else (size, size)


def _interval_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


@memoized
def index(number: int, extent: Size) -> Size:
    return 0 if extent == 1 else Index(number, extent)


@memoized
def _add(a: Size, b: Size) -> Size:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


@memoized
def _multiply(a: Size, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            monomial = tuple(sorted(left + right, key=key_of))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def total(parts: Iterable[Size]) -> Size:
    return sum(parts)


def product(parts: Iterable[Size]) -> Size:
    return reduce(operator.mul, parts, 1)


@memoized
def split(a: Size, divisor: Size) -> tuple[Size, Size]:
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
    while (part := split(a, from_terms({leading: terms[leading]}))[0]) != 0:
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
    quotient, rest = split(a, b) if b != 0 else (0, 1)
    return quotient if rest == 0 else None


def transform(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """Rebuild a size from what `replace` gives for each of its top-level atoms."""
    images = {atom: replace(atom) for atom in factors(size)}
    if all(image == atom for atom, image in images.items()):
        return size
    return total(product((c, *map(images.__getitem__, m))) for m, c in terms_of(size).items())


def slope_of(size: Size, variable: Atom) -> Size | None:
    """How much a size grows when `variable` grows by one, if that is always the same."""
    if variable not in free_of(size):
        return 0
    slope, rest = split(size, variable)
    return None if variable in free_of(slope, rest) else slope
