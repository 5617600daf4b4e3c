import random

import numpy as np
import pytest

from graphkiln.ir import sizes
from graphkiln.ir.addressing import (
    Affine,
    affine,
    flatten,
    indices_of,
    rejoin,
    reshaped,
    unflatten,
)
from tests.ir.sizes.random_sizes import COLUMN, ROW, Formulas, M, N, value_of

POINT = {M: 3, N: 2}


def grouped(factors, rng):
    """A shape with the product of these factors."""
    shape = [1] * rng.randint(1, 4)
    for factor in factors:
        shape[rng.randrange(len(shape))] *= factor
    return shape


def numbers(parts, point=POINT):
    return tuple(value_of(part, point) for part in parts)


@pytest.mark.parametrize("seed", range(60))
def test_a_reshape_reads_what_numpy_does_and_joins_up_again(seed):
    rng = random.Random(seed)
    factors = rng.choices([2, 2, 3, M, N, N + 1], k=4)
    ours, theirs = grouped(factors, rng), grouped(factors, rng)
    at = indices_of(ours)
    read = unflatten(flatten(at, ours), theirs)
    back = flatten(read, theirs)
    by_groups = reshaped(at, ours, theirs)
    for position, place in enumerate(np.ndindex(numbers(ours))):
        point = POINT | dict(zip(at, place, strict=True))
        assert numbers(read, point) == np.unravel_index(position, numbers(theirs))
        assert numbers(by_groups, point) == numbers(read, point)
        assert value_of(back, point) == position
    if all(isinstance(factor, int) for factor in factors):
        assert back == flatten(at, ours)


def test_a_reshape_leaves_the_axes_that_it_keeps_alone():
    batch, head, token, feature = at = indices_of(shape := (M, 14, M + N, 64))
    expected = (batch, head // 7, head % 7, token, feature)
    assert reshaped(at, shape, (M, 2, 7, M + N, 64)) == expected


@pytest.mark.parametrize("shape", [(4, 3, 2), (M, N, 4), (2, M, 3, N), (M, 12, N, 32)])
def test_a_position_taken_apart_joins_to_itself(shape):
    position = sizes.index(0, sizes.product(shape))
    assert flatten(unflatten(position, shape), shape) == position


@pytest.mark.parametrize("seed", range(6))
def test_rejoining_keeps_the_value(seed):
    formulas = Formulas(seed)
    for _ in range(40):
        (a, _), (b, _), (rest, _) = formulas.formula(2), formulas.divisor(), formulas.formula(1)
        size = sizes.floordiv(a, b) * b * 2 + sizes.mod(a, b) * 2 + rest
        points = [point for point in formulas.points if value_of(b, point)]
        assert [value_of(rejoin(size), p) for p in points] == [value_of(size, p) for p in points]


def test_affine_reads_offset_and_strides():
    assert affine(ROW * N * 2 - COLUMN + M, (ROW, 0, COLUMN)) == Affine(M, (N * 2, 0, -1))


@pytest.mark.parametrize("size", [ROW * COLUMN, ROW // 2, ROW * ROW, sizes.minimum(ROW, 1), COLUMN])
def test_affine_refuses_the_rest(size):
    assert affine(size, (ROW,)) is None
