import itertools

import pytest

from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import flatten, indices_of, reshaped
from graphkiln.ir.loop_nests import collapse_loops, divisions, factor_extent, sizes_in, split_loops
from tests.ir.sizes.random_sizes import M, N


def new_variables():
    numbers = itertools.count(-1, -1)
    return lambda extent: sizes.index(next(numbers), extent)


@pytest.mark.parametrize(("height", "width"), [(5, 7), (M, N), (M + 2, N + M), ((M + 1) // 2, N)])
def test_a_joined_axis_splits_into_the_factors_that_lie_apart(height, width):
    shape = (8, 4 * height * width)
    channel, *pixel = reshaped(at := indices_of(shape), shape, (32, height, width))
    address = expr.size_value(flatten((*pixel, channel), (height, width, 32)))
    loops, roots = collapse_loops(*split_loops(at, [address], new_variables()))
    assert not divisions(sizes_in(*roots))
    assert [v.extent for v in loops] == [32, height * width]


@pytest.mark.parametrize("extent", [N, 2 * N + 1, 2])
def test_a_loop_stays_whole_unless_the_divisor_is_a_proper_factor(extent):
    i = sizes.index(0, extent)
    assert factor_extent(i, [i // 2 * M + i % 2]) == (extent,)


def test_collapsing_does_not_move_a_division_into_the_inner_loop():
    row, column = indices_of((M, N))
    assert collapse_loops([row, column], [expr.size_value(row // 2)])[0] == [row, column]
