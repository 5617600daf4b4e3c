"""Small models for the CUDA tests, and ways to compile them."""

import random as seeded

import numpy as np

from graphkiln.compiler import compile_model
from graphkiln.decisions import Answer
from graphkiln.options import parse, resolve
from graphkiln.runtime.cuda import program
from graphkiln.runtime.model import file_of
from tests.onnx_models import make_graph, make_model, node, random

PRODUCTS = ("matmul", "conv", "attention")


class Arbitrary:
    """Takes any candidate, but one that holds the `preferred` text if there is such."""

    def __init__(self, seed, preferred=""):
        self.random, self.preferred = seeded.Random(seed), preferred

    def answer(self, question):
        liked = [x for x in question.candidates if self.preferred in x]
        return Answer(self.random.choice(liked or question.candidates), "test")


def on_gpu(model, *advisers, shapes=None, buckets=None, **options):
    settings = resolve("compile", parse(None, {"target": "cuda", "use_banks": False, **options}))
    return compile_model(model, shapes=shapes, buckets=buckets, options=settings, advisers=advisers)


def program_of(model, variant=0):
    return program.unpack(file_of(model).library(variant), "the model")


def kernel_names(model):
    return [kernel["name"] for kernel in model.summary()["kernels"]]


def product_types(model):
    products = (
        x for x in file_of(model).manifest.variants[0].kernels if x.name.startswith(PRODUCTS)
    )
    return {dtype for kernel in products for dtype in kernel.work.operations}


def assert_close(found, expected, tolerance=2e-5):
    """No element is further off than `tolerance` times the largest one."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def _weights(shapes):
    return {
        name: random(*shape, seed=k)
        / np.float32(np.sqrt(np.prod(shape[1:]) if shape[2:] else shape[0]))
        for k, (name, shape) in enumerate(shapes.items())
    }


def cnn():
    """With a residual block, two branches that are joined, a depthwise layer and a classifier."""
    nodes = [
        node("Conv", "x,stem,bias", "a", pads=[1] * 4, strides=[2, 2]),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Conv", "c,full", "d", pads=[1] * 4),
        node("Add", "c,d", "e"),
        node("Conv", "e,point", "left"),
        node("Conv", "e,each", "f", pads=[1] * 4, group=16),
        node("HardSwish", "f", "right"),
        node("Concat", "left,right", "g", axis=1),
        node("GlobalAveragePool", "g", "h"),
        node("Flatten", "h", "i"),
        node("MatMul", "i,classes", "j"),
        node("Softmax", "j", "y"),
    ]
    shapes = {"stem": (16, 3, 3, 3), "bias": (16,), "full": (16, 16, 3, 3), "each": (16, 1, 3, 3)}
    shapes |= {"point": (24, 16, 1, 1), "classes": (40, 10)}
    x = random(2, 3, 26, 22)
    return make_model(nodes, {"x": x}, ["y"], _weights(shapes)), {"x": x}


def transformer():
    """An embedding and one causal block, with the batch and the length open."""
    nodes = [
        node("Gather", "table,ids", "a"),
        node("LayerNormalization", "a,gain,shift", "b"),
        *(node("MatMul", f"b,w{x}", x) for x in "qkv"),
        node("Attention", "q,k,v", "c", q_num_heads=2, kv_num_heads=2, is_causal=1),
        node("MatMul", "c,wo", "d"),
        node("Add", "a,d", "e"),
        node("LayerNormalization", "e,gain,shift", "f"),
        node("MatMul", "f,up", "g"),
        node("Gelu", "g", "h"),
        node("MatMul", "h,down", "i"),
        node("Add", "e,i", "y"),
    ]
    shapes = {f"w{x}": (32, 32) for x in "qkvo"} | {"up": (32, 64), "down": (64, 32)}
    weights = _weights(shapes) | {"table": random(50, 32), "gain": random(32), "shift": random(32)}
    return make_model(nodes, {"ids": (np.int64, ["batch", "length"])}, ["y"], weights, opset=23)


def tokens(batch, length):
    return {"ids": np.random.default_rng(length).integers(0, 50, (batch, length))}


def scaled(shape=("n", 4), dtype=np.float32):
    """y = 2x, in one kernel."""
    constants = {"two": np.array(2, dtype)}
    return make_model([node("Mul", "x,two", "y")], {"x": (dtype, shape)}, ["y"], constants)


def repeated():
    """A loop that doubles `x` or adds one, by a branch on its sum, and collects each value."""
    branches = {
        "then_branch": make_graph([node("Add", "v,v", "p")], {}, ["p"]),
        "else_branch": make_graph([node("Add", "v,one", "q")], {}, ["q"]),
    }
    nodes = [
        node("ReduceSum", "v", "total", keepdims=0),
        node("Less", "total,hundred", "small"),
        node("If", "small", "w", **branches),
        node("Identity", "go", "on"),
        node("Cast", "turn", "count", to=1),
        node("Add", "w,count", "kept"),
    ]
    takes = {"turn": (np.int64, []), "go": (np.bool_, []), "v": (np.float32, ["n"])}
    body = make_graph(nodes, takes, ["on", "w", "kept"])
    constants = {"one": np.float32(1), "hundred": np.float32(100), "yes": np.True_}
    inputs = {"x": (np.float32, ["n"]), "turns": (np.int64, [])}
    loop = node("Loop", "turns,yes,x", "y,all", body=body)
    return make_model([loop], inputs, ["y", "all"], constants)
