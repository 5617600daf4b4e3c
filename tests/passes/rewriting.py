"""Builds small graphs, and holds passes to the evaluator's answers from before them."""

from unittest import mock

import numpy as np

from graphkiln import ops
from graphkiln.decisions import Answer, Decisions
from graphkiln.ir import build, expr, scope
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.eval.evaluator import Evaluator, evaluate
from graphkiln.ir.eval.grid import Grid
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import constant
from graphkiln.ir.verify import verify
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.pipeline import rewrites

BATCH, LENGTH = Symbol("batch"), Symbol("length")
_SIZES = {"batch": 2, "length": 5}


def graph_of(function, *inputs):
    """Each input is a shape, or a shape and a dtype."""
    with scope.building() as graph:
        typed = [x if x and isinstance(x[-1], np.dtype) else (x, FLOAT32) for x in inputs]
        result = function(*(build.graph_input(f"x{k}", *x) for k, x in enumerate(typed)))
        graph.outputs = list(result) if isinstance(result, list | tuple) else [result]
    return graph


class Weights:
    """Seeded constants, and the layers that use them."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape):
        return constant(self.rng.standard_normal(shape) * 0.5, FLOAT32)

    def dense(self, x, width, bias=True):
        product = ops.matmul(x, self(x.shape[-1], width))
        return product + self(width) if bias else product

    def conv(self, x, filters, window=Window(1), groups=1):  # noqa: B008
        axes = x.rank - 2
        weights = self(filters, x.shape[1] // groups, *[window.taps] * axes)
        return ops.conv(x, weights, self(filters), [window] * axes, groups)

    def batch_norm(self, x):
        scale, bias, centre, spread = (self(x.shape[1]) for _ in range(4))
        return ops.batch_norm(x, scale, bias, centre, spread * spread + 0.5, 1e-5)


class Always:
    """An adviser with one answer."""

    def __init__(self, candidate):
        self.candidate = candidate

    def answer(self, question):
        return Answer(self.candidate, "test")


def feeds_for(graph, seed=0, **open_sizes):
    rng = np.random.default_rng(seed)
    sizes = Evaluator({(0, name): n for name, n in (_SIZES | open_sizes).items()})
    return [
        rng.standard_normal(sizes.shape(x.shape)).astype(x.dtype)
        if x.dtype.kind in "fV"
        else rng.integers(0, 2, sizes.shape(x.shape)).astype(x.dtype)
        for x in graph.inputs
    ]


def run(graph, feeds):
    """The evaluator forgives a load outside a tensor, which native code would not."""
    load = Grid._load

    def checked_load(grid, node):
        for index, extent in zip(node.indices, grid.arrays[node.tensor].shape, strict=True):
            at = grid._size(index)
            outside = (at < 0) | (at >= extent)
            assert not np.any(outside if grid.active is None else outside & grid.active), index
        return load(grid, node)

    with mock.patch.object(Grid, "_load", checked_load):
        return evaluate(graph, feeds)


def assert_alike(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind in "iub" or not tolerance:
            np.testing.assert_array_equal(a, b)
        else:
            scale = max(np.abs(b[np.isfinite(b)]).max(initial=0), 1)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def rewritten(graph, *passes, feeds=None, tolerance=1e-5):
    """Run passes, by default all of them, and check the graph and its answers after each."""
    cases = [feeds_for(graph)] if feeds is None else feeds
    expected = [run(graph, case) for case in cases]
    for step in passes or everything():
        for inner in graph.nested():
            step(inner)
        verify(graph)
        for case, answers in zip(cases, expected, strict=True):
            assert_alike(run(graph, case), answers, tolerance)
    return graph


def everything(*advisers, optimize=True):
    return [step for _, step in rewrites(Decisions(advisers), optimize)]


def of_kind(graph, kind):
    return [tensor for tensor in graph.tensors() if isinstance(tensor.op, kind)]


def functions(graph):
    """The names of the scalar functions that a graph calls, once for each place."""
    nodes = (node for x in graph.tensors() for node in expr.walk(*x.op.expressions))
    return sorted(node.name for node in nodes if isinstance(node, expr.Call))


def credited(graph):
    return {name for tensor in graph.tensors() for name in tensor.nodes}
