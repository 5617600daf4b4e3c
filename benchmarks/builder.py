"""Writes ONNX graphs node by node, with seeded weights."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """A tensor is its name. An operand that is not a name becomes a constant."""

    def __init__(self, random: np.random.Generator) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.random = random

    def node(self, op: str, *operands: Any, **attributes: Any) -> str:
        return self.results(1, op, *operands, **attributes)[0]

    def results(self, count: int, op: str, *operands: Any, **attributes: Any) -> list[str]:
        """A node with several outputs."""
        name = f"{op}_{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        outputs = [f"{name}_{k}" if k else name for k in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(value)
        if array.dtype == float and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, fan_in: int = 1) -> str:
        values = self.random.standard_normal(shape, np.float32)
        return self.constant(values * np.float32(fan_in**-0.5))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.weights(inputs, outputs, fan_in=inputs))
        return self.node("Add", product, self.weights(outputs))

    def conv(self, x: str, inputs: int, outputs: int, kernel: int, groups: int = 1) -> str:
        depth = inputs // groups
        filters = self.weights(outputs, depth, kernel, kernel, fan_in=depth * kernel**2)
        bias = self.weights(outputs)
        return self.node("Conv", x, filters, bias, group=groups, pads=[kernel // 2] * 4)
