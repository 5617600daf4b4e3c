import pytest

from graphkiln.decisions import Decisions
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.primitives import Conv, Matmul
from graphkiln.ir.tensor import apply
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.lower.channels_first import keep_channels_first
from graphkiln.passes.lower.layout import assign_layouts
from graphkiln.passes.pipeline import canonicalize
from tests.passes.rewriting import BATCH, LENGTH, Weights, graph_of, of_kind, rewritten


def lowered(function, shape):
    def layout(graph):
        assign_layouts(graph, Estimate.of(graph), Decisions(()))

    return rewritten(graph_of(function, shape), canonicalize, layout, keep_channels_first)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 1, 20, 21), Window(3, before=1, after=2)),
        ((BATCH, 2, LENGTH), Window(3, 2, 2, before=3, after=1)),
        ((1, 32, 16, 17), Window(1)),
    ],
)
def test_a_shallow_convolution_gives_its_output_without_a_transpose(shape, window):
    graph = lowered(lambda x: apply("tanh", Weights().conv(x, 32, window)), shape)
    (product,) = of_kind(graph, Matmul)
    assert product.shape[1] * product.shape[2] == 32
    assert not of_kind(graph, Conv)


def test_one_that_another_convolution_reads_stays():
    graph = lowered(lambda x: Weights().conv(Weights().conv(x, 32, Window(3)), 64), (1, 1, 20, 21))
    assert len(of_kind(graph, Conv)) == 2


def test_a_deep_one_stays():
    assert of_kind(lowered(lambda x: Weights().conv(x, 32, Window(3)), (1, 8, 20, 21)), Conv)
