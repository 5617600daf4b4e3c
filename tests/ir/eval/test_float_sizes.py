import numpy as np
import pytest

from graphkiln.ir import scope, sizes
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.eval.known import from_sizes, known_sizes
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import apply

SIDE = Symbol("side")


def as_size(formula):
    with scope.building():
        found = known_sizes(formula(from_sizes([SIDE]).astype(FLOAT32), apply).astype(INT64))
    return found and found[0]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, f: f("ceil", x / 2) * 2,
        lambda x, f: x / 7,
        lambda x, f: f("floor", (x - 3) / 5) + 1,
        lambda x, f: f("ceil", x * 0.75 / 1.5) * x,
        lambda x, f: f("floor", x * 2.5 + 0.5),
    ],
)
def test_exact_arithmetic_gives_the_size_that_float32_gives(formula):
    size, sides = as_size(formula), np.arange(1000, dtype=np.float32)
    expected = formula(sides, lambda name, x: getattr(np, name)(x)).astype(int)
    assert [sizes.substitute(size, {SIDE: n}) for n in range(1000)] == expected.tolist()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, f: x * 0.3,
        lambda x, f: x / 7 * 7,
        lambda x, f: (x - 3) / 2,
        lambda x, f: 8 / x,
        lambda x, f: x / 0,
        lambda x, f: x * np.inf,
        lambda x, f: f("sqrt", x),
    ],
)
def test_what_rounds_or_may_be_negative_is_left_to_the_run(formula):
    assert as_size(formula) is None
