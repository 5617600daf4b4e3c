"""Recurrent layers and loops."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw


@draws(4)
def recurrent(draw: Draw) -> str:
    op, gates = draw.pick(("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    steps, batch, inputs, hidden = draw.pick(
        (100, 1, 128, 128), (40, 1, 512, 256), (50, 16, 64, 128), (300, 1, 40, 64), (1, 1, 256, 512)
    )
    direction, count = draw.pick(("forward", 1), ("bidirectional", 2))
    x = draw.input(Axis("steps", steps), Axis("batch", batch), inputs)
    weights = [draw.weights(count, gates * hidden, n, fan_in=2 * n) for n in (inputs, hidden)]
    bias = draw.weights(count, 2 * gates * hidden, fan_in=hidden)
    how = {"linear_before_reset": 1} if op == "GRU" else {}
    return draw.node(op, x, *weights, bias, hidden_size=hidden, direction=direction, **how)


def _body(
    draw: Draw, first: int, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str]
) -> onnx.GraphProto:
    """Moves the nodes from number `first` on into a subgraph."""
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    body = helper.make_graph(draw.nodes[first:], "body", inputs, results)
    del draw.nodes[first:]
    return body


@draws(2)
def appending_loop(draw: Draw) -> str:
    """A scripted `for` that appends to a list, which is stacked at the end."""
    steps, width = draw.pick((100, 2048), (300, 512), (1000, 64))
    x = draw.input(Axis("steps", steps), width)
    count = draw.node("Gather", draw.node("Shape", x), 0)
    empty, first = draw.node("SequenceEmpty"), len(draw.nodes)
    row = draw.node("Tanh", draw.node("Gather", x, "step"))
    outputs = [draw.node("Identity", "going"), draw.node("SequenceInsert", "rows", row)]
    inputs = [
        helper.make_tensor_value_info("step", TensorProto.INT64, []),
        helper.make_tensor_value_info("going", TensorProto.BOOL, []),
        helper.make_tensor_sequence_value_info("rows", TensorProto.FLOAT, None),
    ]
    rows = draw.node("Loop", count, True, empty, body=_body(draw, first, inputs, outputs))
    return draw.node("ConcatFromSequence", rows, axis=0, new_axis=1)


@draws(1)
def selective_scan(draw: Draw) -> list[str]:
    """A state-space layer's recurrence."""
    length, shape = draw.pick((128, (768, 16)), (512, (256, 16)), (1000, (64, 4)))
    steps = Axis("steps", length)
    operands = draw.input(*shape), draw.uniform(0, 1, steps, *shape), draw.input(steps, *shape)
    state = draw.node("Add", draw.node("Mul", "state", "decay"), "push")
    outputs = [state, draw.node("ReduceSum", state, [-1], keepdims=0)]
    names = "state", "decay", "push"
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]
    body = _body(draw, 0, inputs, outputs)
    return draw.results(2, "Scan", *operands, body=body, num_scan_inputs=2)
