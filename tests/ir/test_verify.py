import numpy as np
import pytest

from graphkiln.ir import build, scope
from graphkiln.ir import primitives as p
from graphkiln.ir.control import if_else
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64
from graphkiln.ir.expr import Load
from graphkiln.ir.sizes import Index, Symbol
from graphkiln.ir.tensor import Tensor, constant, tabulate
from graphkiln.ir.verify import VerificationError, verify

N = Symbol("n")


def cycle(x):
    first = -x
    second = -first
    first.op = p.Map(second[first.indices])
    return second


def zeros(*shape):
    return constant(np.zeros(shape, np.float32))


FAULTS = {
    "depends on itself": cycle,
    "nothing binds": lambda x: tabulate([Symbol("other")], lambda i: x[0, 0]),
    "an extent is negative": lambda x: tabulate([-1], lambda i: x[0, 0]),
    "not among its indices": lambda x: tabulate([2], lambda i: x[0, Index(0, 3)]),
    "a load does not fit": lambda x: tabulate([3], lambda i: Load(x, (i,), FLOAT32)),
    "not an input": lambda x: Tensor(p.Input("stray"), [2], FLOAT32),
    "another shape or type": lambda x: Tensor(zeros(2).op, [3], FLOAT32),
    "body has another type": lambda x: Tensor(p.Map(x[0, 0]), [], INT64),
    "do not fill it": lambda x: Tensor(p.Concat((x, x), 1), [N, 5], FLOAT32),
    "operands do not fit": lambda x: Tensor(p.Matmul(x, zeros(4, 2)), [N, 2], FLOAT32),
    "channels do not fit": lambda x: Tensor(
        p.Conv(x.reshape([1, N, 3]), zeros(1, 2, 4), (1,), (1,), (0,), 1), [1, N, 4], FLOAT32
    ),
    "has no results": lambda x: Tensor(p.Result(x, 0), [2], FLOAT32),
}


def graph_of(function, in_branch):
    with scope.building() as graph:
        x, flag = build.graph_input("x", [N, 3], FLOAT32), build.graph_input("flag", [], BOOL)
        graph.outputs = if_else(flag, lambda: [-x], lambda: [x]) if in_branch else [x]
        inner = list(graph.nested())[in_branch]
        inner.outputs = [function(inner.inputs[0])]
    return graph


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_sound_graph_passes(in_branch):
    verify(graph_of(lambda x: build.matmul(x, zeros(3, 3)) + x, in_branch))


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault, in_branch):
    with pytest.raises(VerificationError, match=fault):
        verify(graph_of(FAULTS[fault], in_branch))
