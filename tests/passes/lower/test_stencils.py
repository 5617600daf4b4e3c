import pytest

from graphkiln import ops
from graphkiln.ir import expr
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.primitives import Stencil
from graphkiln.ops.image.resize import Interpolation, Stretch
from graphkiln.ops.nn.adaptive_pooling import adaptive_average_pool
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.lower.stencils import find_stencils
from graphkiln.passes.pipeline import canonicalize
from tests.passes.rewriting import BATCH, LENGTH, graph_of, of_kind, rewritten


def stencils(function, *inputs):
    return of_kind(rewritten(graph_of(function, *inputs), canonicalize, find_stencils), Stencil)


def taps(op):
    return [x.sizes for x in expr.walk(*op.expressions) if isinstance(x, expr.Fold)]


@pytest.mark.parametrize("shape", [(1, 4, 11, 12), (BATCH, 4, LENGTH, LENGTH)])
def test_a_pool_takes_one_axis_at_a_time(shape):
    windows = [Window(9, before=4, after=4), Window(7, 2, before=3, after=3)]
    (pool,) = stencils(lambda x: ops.max_pool(x, windows), shape)
    assert (taps(pool.op.lines.op), taps(pool.op)) == ([(9,)], [(7,)])


def test_an_adaptive_pool():
    assert stencils(lambda x: adaptive_average_pool(x, [3, 5]), (1, 4, 11, 12))


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_the_first_pass_of_a_resize_gives_the_lines(method):
    stretches = [Stretch(2, 9), Stretch(3, 17)]
    (resize,) = stencils(
        lambda x: ops.interpolate(x, stretches, Interpolation(method)), (1, 2, 6, 7)
    )
    assert resize.op.lines.shape == (1, 2, 9, 7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.reduce("add", x, [3]),
        lambda x: ops.reduce("add", x.reshape((8, 8, 2, 32)), [3]),
        lambda x: ops.reduce("add", x.reshape((8, 8, 16, 4)), [1, 3]),
        lambda x: x.transpose([0, 1, 3, 2]),
        lambda x: ops.pad(x, [(0, 0)] * 3 + [(1, 1)]),
        lambda x: ops.max_pool(x.astype(FLOAT64), [Window(3)] * 2),
    ],
)
def test_other_maps_are_left_alone(function):
    assert not stencils(function, (1, 8, 8, 64))
