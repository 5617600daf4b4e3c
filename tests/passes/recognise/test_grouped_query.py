import pytest

from graphkiln import ops
from graphkiln.ir import build
from graphkiln.ir.primitives import Attention
from tests.passes.recognise.test_attention import attend, only_attention
from tests.passes.rewriting import BATCH, LENGTH, graph_of, of_kind, rewritten


def repeated(x, times, axis=2):
    """With axis 2, each head in turn. With axis 1, all the heads over and over."""
    batch, heads, *rest = x.shape
    shape = [batch, heads, *rest]
    shape.insert(axis, times)
    return ops.broadcast_to(ops.unsqueeze(x, [axis]), shape).reshape([batch, heads * times, *rest])


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize(("batch", "keys"), [(2, 5), (BATCH, LENGTH)])
def test_repeated_keys_and_values_are_read_where_they_lie(shared, batch, keys):
    def model(q, k, v):
        return attend(q, repeated(k, 6 // shared) * 0.5, repeated(v, 6 // shared))

    graph = graph_of(model, (batch, 6, 3, 4), *[(batch, shared, keys, 4)] * 2)
    op = only_attention(rewritten(graph))
    assert (op.group_size, op.key, op.value) == (6 // shared, *graph.inputs[1:])


@pytest.mark.parametrize(("key_axis", "value_axis"), [(1, 1), (2, 1), (1, 2)])
def test_heads_in_another_order_are_no_groups(key_axis, value_axis):
    def model(q, k, v):
        return attend(q, repeated(k, 3, key_axis), repeated(v, 3, value_axis))

    graph = graph_of(model, (2, 6, 3, 4), *[(2, 2, 5, 4)] * 2)
    assert only_attention(rewritten(graph)).group_size == 1


def test_a_slice_of_the_heads_keeps_their_keys():
    def model(q, k, v):
        return ops.narrow(build.attention(q, k, v, lambda score, *at: score), 2, 2, 2)

    graph = rewritten(graph_of(model, (2, 6, 3, 4), *[(2, 2, 5, 4)] * 2))
    assert [x.shape[2] for x in of_kind(graph, Attention)] == [2]
