"""Weights that are prepared outside a branch or a loop are constants inside it."""

import numpy as np
import pytest

import graphkiln
from graphkiln import ops
from graphkiln.ir import control
from graphkiln.ir.dtypes import BOOL, FLOAT16, FLOAT32
from graphkiln.ir.primitives import Conv, If, Loop, Matmul, WeightOnlyMatmul
from graphkiln.ir.tensor import apply, constant
from graphkiln.ops.nn.windows import Window
from graphkiln.passes.lower.half_precision import widen_halves
from graphkiln.passes.simplify.sink_constants import sink_constants
from graphkiln.runtime.model import file_of
from tests.backends.cpu.machines import kernel_names
from tests.onnx_models import assert_same, make_graph, make_model, node, random, reference
from tests.passes.rewriting import (
    Weights,
    assert_alike,
    everything,
    graph_of,
    of_kind,
    rewritten,
    run,
)

FLAG, COUNT, FLOATS = (bool, ()), (np.int64, ()), (np.float32, None)


def repeated(step, x):
    def body(_, carried):
        return constant(True), [step(*carried)], []

    return control.loop(constant(3), constant(True), [x], body)[0]


def nested_of_kind(graph, kind):
    return [x.op for part in graph.nested() for x in of_kind(part, kind)]


@pytest.mark.parametrize("optimize", [True, False])
def test_weights_reach_any_depth_and_data_stays_an_argument(optimize):
    def model(x, flag):
        weights, offset = ops.transpose(Weights()(8, 8)), x * 2

        def step(h):
            def then():
                return [repeated(lambda y: ops.matmul(y, weights) + offset, h)]

            return control.if_else(flag, then, lambda: [ops.matmul(h, weights * 0.5)])[0]

        return repeated(step, x), ops.matmul(x, weights)

    graph = graph_of(model, (2, 8), ((), BOOL))
    feeds = [[random(2, 8), np.array(flag)] for flag in (True, False)]
    rewritten(graph, *everything(optimize=optimize), feeds=feeds)
    assert [op.right.value is not None for op in nested_of_kind(graph, Matmul)] == [True] * 3
    arguments = [x for op in nested_of_kind(graph, If | Loop) for x in op.arguments]
    assert arguments
    assert not any(x.shape == (8, 8) for x in arguments)


def test_a_convolution_takes_weights_that_grow_when_they_are_dequantised():
    def model(x):
        weights = constant(random(96, 96, 3, 3, dtype=np.int8)).astype(FLOAT32) * 0.01
        return repeated(lambda h: ops.conv(h, weights, None, [Window(3, before=1, after=1)] * 2), x)

    graph = rewritten(graph_of(model, (1, 96, 2, 2)))
    assert [op.weights.value is not None for op in nested_of_kind(graph, Conv)] == [True]


def test_a_body_may_give_a_sunk_tensor_as_its_result():
    def model(x, flag):
        table = ops.transpose(Weights()(3, 2))
        return control.if_else(flag, lambda: [table], lambda: [x])

    feeds = [[random(2, 3), np.array(flag)] for flag in (True, False)]
    graph = rewritten(graph_of(model, (2, 3), ((), BOOL)), feeds=feeds)
    assert [len(op.arguments) for op in nested_of_kind(graph, If)] == [1]


def test_a_table_too_large_to_fold_is_still_computed_once():
    def model(x):
        steps = ops.arange(0, 300, dtype=FLOAT32)
        table = apply("sin", ops.unsqueeze(steps, [1]) * steps)
        return repeated(lambda h: ops.matmul(table, h), x)

    graph = graph_of(model, (300, 2))
    sink_constants(graph)
    assert [x.shape for op in nested_of_kind(graph, Loop) for x in op.arguments] == [(300, 300)]


SIDE = 512
CODES, SCALE = random(SIDE, SIDE, dtype=np.int8), np.float32(1 / 128)
# For each way to store weights: the nodes that make "w", and the stored array.
STORED = {
    "float32": ([node("Transpose", "stored", "w")], CODES * SCALE),
    "float16": (
        [node("Transpose", "stored", "turned"), node("Cast", "turned", "w", to=1)],
        (CODES * SCALE).astype(np.float16),
    ),
    "int8": (
        [node("DequantizeLinear", "stored,scale", "real"), node("Transpose", "real", "w")],
        CODES,
    ),
}


@pytest.mark.parametrize("scale", [1, 0.5])
def test_float16_weights_stay_in_16_bits_after_the_loop_is_widened(scale):
    def model(x):
        weights = ops.transpose(constant(CODES * SCALE, FLOAT16)) * scale
        return repeated(lambda h: ops.matmul(h, weights), x)

    graph = graph_of(model, ((2, SIDE), FLOAT16))
    widen_halves(graph)
    rewritten(graph, tolerance=1e-3)
    matmuls = nested_of_kind(graph, Matmul | WeightOnlyMatmul)
    assert [op.right.stored_bytes for op in matmuls] == [2 * SIDE * SIDE]


def product(x, y, quantized):
    if not quantized:
        return [node("MatMul", f"{x},w", y)]
    return [
        node("QuantizeLinear", f"{x},step,zero", f"{y}_codes"),
        node("DequantizeLinear", f"{y}_codes,step,zero", f"{y}_real"),
        node("MatMul", f"{y}_real,w", y),
    ]


@pytest.mark.parametrize(
    ("storage", "quantized"), [*((x, False) for x in STORED), ("int8", True)], ids=str
)
def test_an_onnx_loop_gets_the_same_kernel_and_one_copy_of_the_weights(storage, quantized):
    prepare, stored = STORED[storage]
    constants = {"stored": stored, "scale": SCALE, "step": np.float32(0.125), "zero": np.uint8(128)}
    then = make_graph(product("h", "a", quantized), {}, ["a"])
    otherwise = make_graph([node("Neg", "h", "b")], {}, ["b"])
    choose = node("If", "flag", "next", then_branch=then, else_branch=otherwise)
    body = make_graph([choose], {"i": COUNT, "go": FLAG, "h": FLOATS}, ["go", "next"])
    feeds = {"x": random(2, SIDE), "n": np.array(1), "flag": np.array(True)}
    outside = [*prepare, *product("x", "y", quantized)]
    flat = graphkiln.compile(make_model(outside, feeds, ["y"], constants))
    source = make_model([*outside, node("Loop", "n,,x", "z", body=body)], feeds, "yz", constants)
    model = graphkiln.compile(source)

    def matmuls(compiled):
        return [name for name in kernel_names(compiled) if "matmul" in name]

    assert matmuls(model) == matmuls(flat) * 2
    assert stored.nbytes <= file_of(model).weight_bytes < 1.1 * stored.nbytes
    assert_same(list(model.run(feeds).values()), reference(source, feeds), atol=1e-4)


def test_weights_that_a_loop_only_hands_on_are_constants_in_it():
    def model(x):
        def body(_, carried):
            weights, h, offset = carried
            return constant(True), [weights, ops.matmul(h, weights) + offset, offset], [h]

        return control.loop(constant(3), constant(True), [Weights()(8, 8), x, x * 2], body)

    graph = graph_of(model, (2, 8))
    weights, last, offset, steps = run(rewritten(graph), [x := random(2, 8)])
    expected = [x]
    for _ in range(3):
        expected.append(expected[-1] @ Weights()(8, 8).value + 2 * x)
    assert_alike([weights, offset], [Weights()(8, 8).value, 2 * x])
    assert_alike([steps, last], [np.stack(expected[:-1]), expected[-1]])
    assert [len(op.carried) for op in nested_of_kind(graph, Loop)] == [1]
    assert [op.right.value is not None for op in nested_of_kind(graph, Matmul)] == [True]
