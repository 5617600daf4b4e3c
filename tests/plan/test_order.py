import random

import pytest

from graphkiln.plan.order import Footprint, low_peak_order


def footprints(needs):
    """Kernel k writes buffer k."""
    return [Footprint(earlier, frozenset({k, *earlier})) for k, earlier in enumerate(needs)]


def peak(order, needs, sizes):
    def is_live(buffer, step):
        readers = [k for k in order[step:] if buffer in needs[k] or k == buffer]
        return buffer in order[: step + 1] and readers

    return max(sum(n for k, n in sizes.items() if is_live(k, step)) for step in range(len(order)))


def test_a_large_buffer_is_finished_with_before_the_next_is_made():
    # Two large tensors, each reduced twice. The given order makes both before it is done with one.
    needs = [[], [0], [], [2], [0], [2], [1, 3, 4, 5]]
    sizes = dict(enumerate([1000, 1, 1000, 1, 1, 1, 1]))
    assert peak(list(range(7)), needs, sizes) > 2000
    assert peak(low_peak_order(footprints(needs), sizes), needs, sizes) < 1010


@pytest.mark.parametrize("seed", range(50))
def test_the_order_is_valid_and_no_worse(seed):
    draw = random.Random(seed)
    needs = [draw.sample(range(k), min(draw.randrange(3), k)) for k in range(draw.randrange(1, 25))]
    sizes = {k: draw.choice([1, 10, 500]) for k in range(len(needs))}
    order = low_peak_order(footprints(needs), sizes)
    assert sorted(order) == list(sizes)
    assert all(order.index(x) < order.index(k) for k in order for x in needs[k])
    assert peak(order, needs, sizes) <= peak(list(sizes), needs, sizes)
