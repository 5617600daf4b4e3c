"""Splits and collapses loops, so that their addresses need as few divisions as they can.

A reshape that joins axes is read back as `i // n` and `i % n`. Where `n` divides the extent of `i`,
two loops in its place give both for nothing, whether the sizes are fixed or open.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import flatten, loop_variables, rejoin, unflatten
from graphkiln.ir.expr import Expr
from graphkiln.ir.rewrite import substitute
from graphkiln.ir.sizes import Div, Index, Mod, Shape, Size

# Gives a loop variable of this extent that is not yet in use.
NewVariable: TypeAlias = Callable[[Size], Size]


def sizes_in(*roots: Expr) -> list[Size]:
    return [size for node in expr.walk(*roots) for size in node.sizes]


def divisions(parts: Iterable[Size]) -> list[Div | Mod]:
    """The distinct quotients and remainders that depend on a loop variable."""
    atoms = dict.fromkeys(atom for size in parts for atom in sizes.atoms(size))
    return [x for x in atoms if isinstance(x, Div | Mod) and loop_variables(x)]


def factor_extent(variable: Size, addresses: Sequence[Size]) -> Shape:
    """The extents of the loops that should take a loop's place, outermost first."""
    if not isinstance(variable, Index):
        return (1,)
    addresses = [x for x in addresses if variable in sizes.free_of(x)]
    before = divisions(addresses)
    for outer, inner in _factorisations(variable, before):
        unused = min(v.number for v in loop_variables(*addresses)) - 1
        high, low = Index(unused, outer), Index(unused - 1, inner)
        split = [rejoin(sizes.substitute(x, {variable: high * inner + low})) for x in addresses]
        if len(divisions(split)) < len(before):
            return (*factor_extent(high, split), *factor_extent(low, split))
    return (variable.extent,)


def _factorisations(variable: Index, atoms: Sequence[Div | Mod]) -> Iterator[tuple[Size, Size]]:
    periods: list[Size | None] = []
    for atom in atoms:
        if variable in sizes.factors(atom.a) and _is_invariant(atom.b):
            periods += [atom.b, sizes.exact_quotient(atom.b, sizes.slope_of(atom.a, variable) or 1)]
    for inner in dict.fromkeys(periods):
        if inner is not None and (outer := sizes.exact_quotient(variable.extent, inner)):
            parts = (outer, inner)
            if 1 not in parts and all(_is_invariant(x) and sizes.at_most(0, x) for x in parts):
                yield parts


def _is_invariant(size: Size) -> bool:
    return not any(isinstance(atom, sizes.Ranged) for atom in sizes.atoms(size))


def split_loops(
    variables: Sequence[Index], roots: Sequence[Expr], new_variable: NewVariable
) -> tuple[list[Index], list[Expr]]:
    """Split each loop into its factors wherever that removes a division."""
    loops: list[Index] = []
    for variable in variables:
        extents = factor_extent(variable, sizes_in(*roots))
        factors: Shape = (variable,)
        if len(extents) > 1:
            factors = tuple(map(new_variable, extents))
            roots = [substitute(x, {variable: flatten(factors, extents)}) for x in roots]
        loops += (x for x in factors if isinstance(x, Index))
    return loops, list(roots)


def collapse_loops(
    variables: Sequence[Index], roots: Sequence[Expr]
) -> tuple[list[Index], list[Expr]]:
    """Collapse two loops into one wherever that adds no division to the inner one."""
    loops, roots = list(variables), list(roots)
    for k in reversed(range(len(loops) - 1)):
        outer, inner = loops[k : k + 2]
        both = Index(inner.number, outer.extent * inner.extent)
        parts = unflatten(both, (outer.extent, inner.extent))
        joined = [substitute(x, {outer: parts[0], inner: parts[1]}) for x in roots]
        if _divisions_along(both, joined) <= _divisions_along(inner, roots):
            loops[k : k + 2], roots = [both], joined
    return loops, roots


def _divisions_along(variable: Index, roots: Sequence[Expr]) -> int:
    return sum(variable in atom.free for atom in divisions(sizes_in(*roots)))
