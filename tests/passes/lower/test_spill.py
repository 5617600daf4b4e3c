import mmap
import os
import tempfile
import weakref
from functools import partial

import ml_dtypes
import numpy as np
import onnx

import graphkiln
from graphkiln import compiler
from graphkiln.ir.graph import Graph
from graphkiln.ir.tensor import constant
from graphkiln.passes.lower.spill import spill_constants
from tests.onnx_models import assert_same, make_model, node, random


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


def test_only_a_model_from_a_file_is_spilled_and_to_a_private_one(tmp_path, monkeypatch):
    opened, original = [], tempfile.TemporaryFile

    def watched():
        opened.append(os.fstat((file := original()).fileno()))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    monkeypatch.setattr(compiler, "spill_constants", partial(spill_constants, least_bytes=0))
    nodes = [node("Neg", "w", "v"), node("MatMul", "x,v", "y")]
    model = make_model(nodes, {"x": random(2, 256)}, ["y"], {"w": random(256, 256)})
    for source in (model, model.SerializeToString()):
        graphkiln.compile(source)
    assert not opened
    onnx.save(model, tmp_path / "m.onnx")
    graphkiln.compile(tmp_path / "m.onnx")
    assert [(x.st_mode & 0o777, x.st_nlink) for x in opened] == [(0o600, 0)]
