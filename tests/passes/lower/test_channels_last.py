import pytest

from graphkiln import ops
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.lower.channels_last import put_channels_last
from graphkiln.passes.pipeline import canonicalize
from tests.passes.rewriting import LENGTH, Weights, graph_of, rewritten


def turned_shapes(function, *inputs):
    graph = rewritten(graph_of(function, *inputs), canonicalize, put_channels_last)
    return {x.shape for x, note in graph.notes.items() if "channels last" in note}


def sample(x, grid):
    return ops.grid_sample(x, grid, "linear", "zeros", False)


@pytest.mark.parametrize("height", [7, LENGTH])
def test_grid_samples_are_read_as_vectors_of_channels(height):
    found = turned_shapes(sample, (2, 16, height, 9), (2, height, 6, 2))
    assert found == {(2, height, 9, 16), (2, height, 6, 16)}


def test_a_large_image_is_not_transposed_for_a_few_samples():
    assert not turned_shapes(sample, (1, 16, 64, 64), (1, 2, 3, 2))


def test_a_depthwise_transposed_convolution():
    def upsample(x):
        return ops.conv_transpose(x, Weights()(16, 1, 4, 4), None, [Window(4, 2)] * 2, 16)

    assert (1, 12, 14, 16) in turned_shapes(upsample, (1, 16, 5, 6))


def test_a_reduction_along_memory_is_left_alone():
    assert not turned_shapes(lambda x: ops.reduce("add", x, [2]), (16, 16, 16))
