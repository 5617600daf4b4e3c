"""Graphs that grow in one direction each, to show how compile time follows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WIDTH = 64
_Shapes = Mapping[str, Sequence[int | str | None]]


def _model(
    nodes: Sequence[onnx.NodeProto], inputs: _Shapes, outputs: _Shapes, weights: _Shapes
) -> onnx.ModelProto:
    generator = np.random.default_rng(0)
    arrays = [
        numpy_helper.from_array(generator.standard_normal(np.array(shape), np.float32) / 8, name)
        for name, shape in weights.items()
    ]
    takes, gives = (
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, side[x]) for x in side]
        for side in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "scaling", takes, gives, arrays)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def deep(blocks: int) -> onnx.ModelProto:
    """Each block is a norm, two matmuls around a GELU, and a skip connection."""
    nodes, weights = [], {}
    for k in range(blocks):
        shapes = {"scale": [_WIDTH], "up": [_WIDTH, 2 * _WIDTH], "down": [2 * _WIDTH, _WIDTH]}
        weights |= {f"{name}{k}": shape for name, shape in shapes.items()}
        nodes += [
            helper.make_node("LayerNormalization", [f"x{k}", f"scale{k}"], [f"normed{k}"]),
            helper.make_node("MatMul", [f"normed{k}", f"up{k}"], [f"wide{k}"]),
            helper.make_node("Gelu", [f"wide{k}"], [f"active{k}"]),
            helper.make_node("MatMul", [f"active{k}", f"down{k}"], [f"change{k}"]),
            helper.make_node("Add", [f"x{k}", f"change{k}"], [f"x{k + 1}"]),
        ]
    return _model(nodes, {"x0": [128, _WIDTH]}, {f"x{blocks}": [128, _WIDTH]}, weights)


def wide(branches: int) -> onnx.ModelProto:
    """Independent branches of a softmax and a matmul, whose results are summed."""
    nodes = []
    for k in range(branches):
        nodes += [
            helper.make_node("Softmax", [f"x{k}"], [f"shares{k}"]),
            helper.make_node("MatMul", [f"shares{k}", "matrix"], [f"y{k}"]),
        ]
    nodes.append(helper.make_node("Sum", [f"y{k}" for k in range(branches)], ["y"]))
    inputs = {f"x{k}": [4, _WIDTH] for k in range(branches)}
    return _model(nodes, inputs, {"y": [4, _WIDTH]}, {"matrix": [_WIDTH, _WIDTH]})


def concat(count: int) -> onnx.ModelProto:
    """Joins inputs that each have an open length of their own."""
    inputs = {f"x{k}": ["batch", f"length{k}", _WIDTH] for k in range(count)}
    node = helper.make_node("Concat", list(inputs), ["y"], axis=1)
    return _model([node], inputs, {"y": ["batch", None, _WIDTH]}, {})


# Each with the smaller of the two counts that are measured.
GRAPHS: dict[str, tuple[Callable[[int], onnx.ModelProto], int]] = {
    "deep": (deep, 100),
    "wide": (wide, 100),
    "concat": (concat, 100),
}
