"""Functions of each element, broadcasts and casts."""

import numpy as np
from onnx import helper

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Draw
from benchmarks.operators.shapes import any_shape, feature_map, sequence

_ACTIVATIONS = (
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Erf", "Sigmoid", "HardSigmoid"),
    *("HardSwish", "Mish", "Softplus", "Softsign", "Tanh"),
)


@draws(3)
def activation(draw: Draw) -> str:
    return draw.node(draw.pick(*_ACTIVATIONS), draw.input(*any_shape(draw)))


@draws(2)
def image_activation(draw: Draw) -> str:
    _, channels, _, _ = shape = feature_map(draw)
    x, op = draw.image(*shape), draw.pick("PRelu", "Clip", "Mul")
    operands = {
        "PRelu": lambda: [draw.weights(channels, 1, 1)],
        "Clip": lambda: [0.0, 6.0],
        "Mul": lambda: [draw.node("Sigmoid", x)],
    }
    return draw.after_image(draw.node(op, x, *operands[op]()), channels)


@draws(5)
def elementary(draw: Draw) -> str:
    op = draw.pick("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Reciprocal", "Round", "Floor")
    dtype = draw.pick(np.float32, np.float32, np.float32, np.float16, np.float64)
    return draw.node(op, draw.uniform(0.01, 8, *any_shape(draw), dtype=dtype))


@draws(4)
def trigonometric(draw: Draw) -> str:
    domains = {"Asin": (-1, 1), "Acos": (-1, 1), "Atanh": (-0.99, 0.99), "Acosh": (1, 20)}
    op = draw.pick("Tan", "Atan", "Sinh", "Cosh", "Asinh", *domains)
    return draw.node(op, draw.uniform(*domains.get(op, (-5, 5)), *sequence(draw)))


@draws(5)
def broadcast(draw: Draw) -> str:
    """Each axis of an operand may be 1: a bias, a gate, a mask or an outer product."""
    shape = any_shape(draw)
    dtype = draw.pick(np.float32, np.float32, np.float16, np.int32, np.int64)
    has_axis = draw.random.random(len(shape)) < 0.5
    second = [size if kept else 1 for size, kept in zip(shape, has_axis, strict=True)]
    is_outer = draw.pick(False, False, True)
    first = [1 if kept and is_outer else size for size, kept in zip(shape, has_axis, strict=True)]
    op = draw.pick("Add", "Sub", "Mul", "Max", "Min")
    return draw.node(op, draw.input(*first, dtype=dtype), draw.input(*second, dtype=dtype))


@draws(4)
def division(draw: Draw) -> str:
    """Of phases, positions and hashed identifiers, by a constant or by a tensor."""
    op, dtype = draw.pick(
        ("Mod", np.float32), ("Mod", np.int64), ("Div", np.int64), ("Div", np.int32)
    )
    shape = sequence(draw)
    x = draw.uniform(-1e5, 1e5, *shape, dtype=dtype)
    is_constant = draw.pick(False, True)
    divisor = (
        dtype(draw.pick(7, 80, 360)) if is_constant else draw.uniform(1, 99, *shape, dtype=dtype)
    )
    return draw.node(op, x, divisor, **({"fmod": 1} if dtype == np.float32 else {}))


@draws(2)
def power(draw: Draw) -> str:
    shape, exponent = any_shape(draw), draw.pick(2.0, 3.0, 0.5, 2.2, -0.75, None)
    base = draw.uniform(0.01, 4, *shape)
    return draw.node("Pow", base, exponent or draw.input(*shape))


@draws(2)
def mask(draw: Draw) -> str:
    shape = any_shape(draw)
    x = draw.input(*shape)
    condition = draw.node(draw.pick("Less", "Greater", "LessOrEqual"), x, 0.5)
    condition = draw.node(draw.pick("And", "Or"), condition, draw.input(shape[-1], dtype=bool))
    return draw.node("Where", condition, x, -1e4) if draw.pick(False, True) else condition


@draws(4)
def cast(draw: Draw) -> str:
    source, to = draw.pick(
        *(("uint8", "float32"), ("float32", "uint8"), ("float16", "float32")),
        *(("float32", "float16"), ("int64", "float32"), ("float32", "int64")),
        *(("bool", "float32"), ("int64", "int32"), ("float64", "float32"), ("int64", "bool")),
    )
    x = draw.uniform(0, 2 if source == "bool" else 250, *any_shape(draw), dtype=source)
    return draw.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(to)))
