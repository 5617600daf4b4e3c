"""Small models whose work is known by hand."""

import functools

import numpy as np

import graphkiln
from graphkiln import targets
from tests.onnx_models import make_graph, make_model, node, random

# The best level that Valgrind can run.
SIMULATED = "x86-64-v3" if targets.resolve("native").arch == "x86_64" else "aarch64"
WIDTH = 64
HOSTILE = ("=1+1", '</script><img src=x onerror="document.title=1">\x1b[2J\n\ud7ff', " @SUM(A1)")


def layers(names=("first", "second", "third"), batch="batch"):
    """Two equal products with a ReLU each, and a softmax."""
    nodes = [
        node("MatMul", "x,u", "a", name=names[0]),
        node("Relu", "a", "b"),
        node("MatMul", "b,v", "c", name=names[1]),
        node("Relu", "c", "d"),
        node("Softmax", "d", "y", name=names[2]),
    ]
    weights = {name: random(WIDTH, WIDTH, seed=k) for k, name in enumerate("uv")}
    return make_model(nodes, {"x": (np.float32, (batch, WIDTH))}, ["y"], weights)


@functools.cache
def compiled_layers(**options):
    return graphkiln.compile(layers(), buffer_optimize=False, **{"threads": 2, **options})


def rows(count):
    return {"x": random(count, WIDTH)}


@functools.cache
def copy(target="native", **options):
    source = make_model([node("Identity", "x", "y")], {"x": (np.float32, ("n",))}, ["y"])
    return graphkiln.compile(source, target=target, threads=2, options=options)


@functools.cache
def loop():
    """`turns` products in a loop, and then a kernel whose size depends on data."""
    state = {"turn": (np.int64, ()), "on": (np.bool_, ()), "before": (np.float32, (4, 8))}
    steps = [node("MatMul", "before,w", "after", name="step"), node("Identity", "on", "still")]
    nodes = [
        node("Loop", "turns,,x", "last", body=make_graph(steps, state, ["still", "after"])),
        node("NonZero", "last", "places"),
        node("Neg", "places", "y", name="negate"),
    ]
    inputs = {"turns": (np.int64, ()), "x": (np.float32, (4, 8))}
    return graphkiln.compile(make_model(nodes, inputs, ["y"], {"w": random(8, 8) / 3}))


def by_node(profile, name):
    return next(kernel for kernel in profile.kernels if name in kernel.nodes)
