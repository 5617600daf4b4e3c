"""Random integer formulas, each as a size and as plain Python arithmetic."""

import itertools
import operator
import random

from graphkiln.ir import sizes
from graphkiln.ir.sizes import Index, Symbol

M, N, SIGNED = Symbol("m", 0, 4), Symbol("n", 1), Symbol("s", -3, 3)
ROW, COLUMN, LANE = Index(0, M), Index(1, N), Index(2, 4)
LEAVES = (M, N, SIGNED, ROW, COLUMN, LANE)


def floordiv(a, b):
    return a // b if b else 0


def mod(a, b):
    return a % b if b else 0


_OPERATIONS = [
    *[(operator.add, operator.add)] * 3,
    *[(operator.mul, operator.mul)] * 2,
    (operator.sub, operator.sub),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
_DIVISIONS = [(sizes.floordiv, floordiv), (sizes.mod, mod)]


def points(rng, least_m, count):
    found = []
    for m, n in itertools.islice(itertools.cycle(itertools.product(range(5), (1, 2, 3, 7))), count):
        if m >= least_m:
            point = {M: m, N: n, SIGNED: rng.randint(-3, 3), LANE: rng.randrange(4)}
            found.append(point | {ROW: rng.randrange(max(m, 1)), COLUMN: rng.randrange(n)})
    return found


class Formulas:
    """Each formula is a size, with its value at each of the points.

    The algebra may cancel a divisor that turns out to be zero, so the values are promised only at
    `points`, where none is. `all_points` has empty tensors' sizes too, unless an index exists.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.leaves = LEAVES if seed % 2 else LEAVES[:3]
        self.all_points = points(self.rng, ROW in self.leaves, 100)
        self.points = [point for point in self.all_points if point[M]]

    def leaf(self, leaf):
        return leaf, [point.get(leaf, leaf) for point in self.points]

    def combined(self, operation, a, b):
        symbolic, plain = operation
        return symbolic(a[0], b[0]), list(map(plain, a[1], b[1]))

    def divisor(self):
        choices = [1, 2, 2, 3, 4, 4, 6, 12, N, N, M]
        result = self.leaf(self.rng.choice(choices))
        if self.rng.random() < 0.3:
            operation = self.rng.choice([operator.mul, operator.add])
            result = self.combined((operation,) * 2, result, self.leaf(self.rng.choice(choices)))
        return result

    def formula(self, depth):
        if depth == 0 or self.rng.random() < 0.1:
            return self.leaf(self.rng.choice([*self.leaves, *self.leaves, -2, 0, 1, 2, 3, 4, 6]))
        if self.rng.random() < 0.35:
            operation = self.rng.choice(_DIVISIONS)
            return self.combined(operation, self.formula(depth - 1), self.divisor())
        operation = self.rng.choice(_OPERATIONS)
        return self.combined(operation, self.formula(depth - 1), self.formula(depth - 1))


def value_of(size, point):
    """Reads a size's structure with Python's integers, and none of the algebra."""
    if isinstance(size, int):
        return size
    if size in point:
        return point[size]
    if isinstance(size, sizes.Binary):
        plain = {sizes.Div: floordiv, sizes.Mod: mod, sizes.Min: min, sizes.Max: max}[type(size)]
        return plain(value_of(size.a, point), value_of(size.b, point))
    total = 0
    for monomial, term in size.terms.items():
        for atom in monomial:
            term *= value_of(atom, point)
        total += term
    return total
