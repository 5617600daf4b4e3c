import mmap
import weakref

import ml_dtypes
import numpy as np

from graphkiln.ir.graph import Graph
from graphkiln.ir.tensor import constant
from graphkiln.passes.spill import spill_constants
from tests.onnx_models import assert_same, random


def arrays():
    whole = random(40, 50, 30).transpose(1, 2, 0) * 2
    views = (whole, whole[::-2, 3:].T, np.broadcast_to(whole[7, 1], (9, 40)))
    return [*views, random(333, 201).astype(ml_dtypes.bfloat16)]


def test_views_keep_their_values_and_strides_and_free_their_memory():
    graph = Graph(outputs=[constant(x) for x in arrays()])
    old = weakref.ref(graph.outputs[0].value)
    spill_constants(graph)
    assert old() is not None
    spill_constants(graph, least_bytes=0)
    assert old() is None
    moved = [x.value for x in graph.outputs]
    assert_same(moved, arrays(), 0, 0)
    assert [x.strides for x in moved] == [x.strides for x in arrays()]
    assert all(isinstance(x.base, mmap.mmap) for x in moved)
