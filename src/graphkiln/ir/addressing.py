"""Between a tensor's indices and flat addresses."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import limits, sizes
from graphkiln.ir.sizes import Atom, Div, Index, Mod, Shape, Size


def indices_of(shape: Sequence[Size], first: int = 0) -> Shape:
    """The loop variables of a shape. An axis of one element has the number 0 instead."""
    limits.require_within(len(shape), limits.MOST_RANK, "axes")
    return tuple(sizes.index(first + axis, extent) for axis, extent in enumerate(shape))


def extent_of(variable: Size) -> Size:
    """An axis of one element has the number 0 for its variable."""
    return variable.extent if isinstance(variable, Index) else 1


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(sizes.product(shape[axis + 1 :]) for axis in range(len(shape)))


def address(indices: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The sum of indices times strides, with what `unflatten` took apart joined again."""
    return rejoin(sizes.total(i * stride for i, stride in zip(indices, strides, strict=True)))


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Size:
    return address(indices, dense_strides(shape))


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The indices of the element at a row-major position, which must lie inside the shape."""
    indices: list[Size] = []
    for axis, (extent, stride) in enumerate(zip(shape, dense_strides(shape), strict=True)):
        outermost = all(size == 1 for size in shape[:axis])
        whole = sizes.floordiv(position, stride)
        indices.append(0 if extent == 1 else whole if outermost else sizes.mod(whole, extent))
    return tuple(indices)


def reshaped(indices: Sequence[Size], shape: Sequence[Size], other: Sequence[Size]) -> Shape:
    """An element's indices in another shape with as many elements.

    Axes that hold as many elements as some of the other shape's are mapped on their own, so that
    no index mentions a size that it does not depend on.
    """
    leading = _common_products(shape, other)
    first, other_first = leading[-1]
    trailing = _common_products(shape[first:][::-1], other[other_first:][::-1])
    cuts = [*leading, *((len(shape) - k, len(other) - n) for k, n in reversed(trailing))]
    result: list[Size] = []
    for (start, other_start), (stop, other_stop) in itertools.pairwise(cuts):
        position = flatten(indices[start:stop], shape[start:stop])
        result += unflatten(position, other[other_start:other_stop])
    return tuple(result)


def _common_products(a: Sequence[Size], b: Sequence[Size]) -> list[tuple[int, int]]:
    """The rising numbers of leading axes at which two shapes have equally many elements."""
    counts = {count: n for n, count in enumerate(itertools.accumulate(b, operator.mul, initial=1))}
    cuts = [(0, 0)]
    for k, count in enumerate(itertools.accumulate(a, operator.mul), 1):
        if counts.get(count, -1) >= cuts[-1][1]:
            cuts.append((k, counts[count]))
    return cuts


@sizes.memoized
def rejoin(size: Size) -> Size:
    """Turn `(a // b) * b + a % b` back into `a`, wherever that leaves fewer divisions."""

    def divisions(candidate: Size) -> int:
        return sum(isinstance(atom, Div | Mod) for atom in sizes.factors(candidate))

    if divisions(size) > 1:
        for atom in sizes.factors(size):
            if isinstance(atom, Mod):
                spelled = atom.a - atom.b * sizes.floordiv(atom.a, atom.b)
                candidate = sizes.substitute(size, {atom: spelled})
                if divisions(candidate) < divisions(size):
                    return rejoin(candidate)
    return size


@dataclass(frozen=True)
class Affine:
    """The address `offset + sum(index * stride)`."""

    offset: Size
    strides: Shape

    def at(self, indices: Sequence[Size]) -> Size:
        return self.offset + address(indices, self.strides)


def affine(size: Size, variables: Sequence[Size]) -> Affine | None:
    """Read a size as an affine function of loop variables, whose numbers 0 get stride 0."""
    strides = [sizes.slope_of(size, v) if isinstance(v, Atom) else 0 for v in variables]
    known = tuple(stride for stride in strides if stride is not None)
    if len(known) != len(variables):
        return None
    offset = size - sizes.total(v * stride for v, stride in zip(variables, known, strict=True))
    parts = (atom for part in (offset, *known) for atom in sizes.atoms(part))
    return None if any(isinstance(x, sizes.Ranged) for x in parts) else Affine(offset, known)


def loop_variables(*parts: Size) -> set[Index]:
    return {atom for atom in sizes.free_of(*parts) if isinstance(atom, Index)}
