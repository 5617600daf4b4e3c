import math

import numpy as np
import pytest

from graphkiln import ops
from graphkiln.ir.primitives import Composite
from graphkiln.ir.tensor import apply
from graphkiln.passes.pipeline import canonicalize
from graphkiln.passes.recognise.patterns import recognise_patterns
from tests.passes.rewriting import BATCH, LENGTH, functions, graph_of, of_kind, rewritten

ROOT_TWO, SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)


def erf(x):
    return apply("erf", x)


def tanh(x):
    return apply("tanh", x)


def sqrt(x):
    return apply("sqrt", x)


def recognised(function, shape=(BATCH, 3, 8)):
    return rewritten(graph_of(function, shape), canonicalize, recognise_patterns)


@pytest.mark.parametrize(
    ("formula", "left"),
    [
        (lambda x: x * (erf(x / ROOT_TWO) + 1) * 0.5, ["gelu"]),
        (lambda x: 0.5 * x * (1 + erf(x * 0.707107)), ["gelu"]),
        (lambda x: x * (0.5 * (1 + erf(x / ROOT_TWO))), ["gelu"]),
        (lambda x: (0.5 + erf(x / ROOT_TWO) / 2) * x, ["gelu"]),
        (lambda x: x * (1 + erf(x / ROOT_TWO)) / 2, ["gelu"]),
        (lambda x: x * (1 + erf(x / ROOT_TWO)), ["gelu", "mul"]),
        (lambda x: x * (1 + erf(x / ROOT_TWO)) * 0.5 * tanh(x), ["gelu", "mul", "tanh"]),
        (lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * ops.power(x, 3)))), ["gelu_tanh"]),
        (lambda x: 0.5 * x * (1 + tanh(x * SLOPE * (1 + 0.044715 * x * x))), ["gelu_tanh"]),
    ],
)
def test_gelu_is_found_however_it_is_bracketed(formula, left):
    assert functions(recognised(formula)) == left


def test_gelu_of_a_product_keeps_its_argument_whole():
    def model(x):
        y = x * 3 + x * x
        return y * (erf(y / ROOT_TWO) + 1) * 0.5

    assert "erf" not in functions(recognised(model))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * (erf(x / 1.41) + 1) * 0.5,
        lambda x: x * (erf(x / ROOT_TWO) + 1.01) * 0.5,
        lambda x: x * (1 - erf(x / ROOT_TWO)) * 0.5,
        lambda x: x * (erf(ops.transpose(x) / ROOT_TWO) + 1) * 0.5,
        lambda x: x * (tanh(x / ROOT_TWO) + 1) * 0.5,
        lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * x * x))),
        lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.045 * x * x * x))),
    ],
)
def test_a_near_miss_is_not_gelu(formula):
    assert not {"gelu", "gelu_tanh"} & set(functions(recognised(formula, (4, 4))))


def mean(x, axes=(-1,)):
    return ops.mean(x, axes, keepdims=True)


def layer_norm(x, axes=(-1,), spread_axes=None, power=2):
    d = x - mean(x, axes)
    return d / sqrt(mean(ops.power(d, power), spread_axes or axes) + 1e-5)


@pytest.mark.parametrize(
    ("formula", "shape", "first_axis"),
    [
        (layer_norm, (BATCH, LENGTH, 8), 2),
        (layer_norm, (3, LENGTH), 1),
        (lambda x: layer_norm(x, (1, 2)), (BATCH, 3, 8), 1),
        (lambda x: layer_norm(ops.transpose(x)), (4, 1, 6), 2),
        (lambda x: (x - mean(x)) * ops.power(1e-5 + ops.moments(x, [1])[1], -0.5), (3, 8), 1),
    ],
)
def test_layer_norm_is_found(formula, shape, first_axis):
    (norm,) = of_kind(recognised(formula, shape), Composite)
    assert (norm.op.name, *norm.op.attributes) == ("layer_norm", first_axis, np.float32(1e-5))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: layer_norm(x, (0,)),
        lambda x: layer_norm(x, (1,), (0,)),
        lambda x: layer_norm(x, (0,), (1,)),
        lambda x: layer_norm(x, (0, 1), (1,)),
        lambda x: layer_norm(x, power=4),
        lambda x: (d := x - mean(x)) / (sqrt(mean(d * d)) + 1e-5),
        lambda x: (d := x - mean(x)) / sqrt(ops.reduce("add", d * d, [1], True) / 3 + 1e-5),
        lambda x: (d := x - ops.mean(x, [1])) / sqrt(mean(d * d) + 1e-5),
        lambda x: (d := x - ops.transpose(mean(ops.transpose(x)))) / sqrt(mean(d * d) + 1e-5),
    ],
)
def test_a_near_miss_is_not_layer_norm(formula):
    assert not of_kind(recognised(formula, (4, 4)), Composite)


def test_rms_norm_divides_once_a_row():
    graph = recognised(lambda x: x / sqrt(mean(x * x) + 1e-6))
    assert graph.outputs[0].op.body.name == "mul"
