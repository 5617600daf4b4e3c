"""A small network that needs a kernel of every kind."""

from tests.onnx_models import make_model, node, random


def every_template():
    nodes = [
        node("Conv", "x,stem", "a", pads=[1] * 4, strides=[2, 2]),
        node("HardSwish", "a", "b"),
        node("Conv", "b,full", "c", pads=[1] * 4),
        node("Conv", "c,each", "d", pads=[2] * 4, group=46),
        node("MaxPool", "d", "e", kernel_shape=[3, 3], strides=[2, 2]),
        node("Reshape", "e,flat", "f"),
        node("Transpose", "f", "tokens", perm=[0, 2, 1]),
        node("LayerNormalization", "tokens,scale", "normed"),
        node("MatMul", "normed,project", "g"),
        node("Gelu", "g", "h"),
        node("Attention", "h,h,h", "y", q_num_heads=3, kv_num_heads=3, is_causal=1),
    ]
    shapes = {"stem": (32, 3, 3, 3), "full": (46, 32, 3, 3), "each": (46, 1, 5, 5)}
    shapes |= {"scale": (46,), "project": (46, 66)}
    weights = {name: random(*shape) / 4 for name, shape in shapes.items()}
    x = random(1, 3, 60, 70)
    return make_model(nodes, {"x": x}, ["y"], {**weights, "flat": [1, 46, -1]}, opset=23), x
