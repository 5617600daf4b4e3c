"""Each kind of choice that the manual names is on offer, alters the code, and keeps it right."""

import numpy as np
import pytest

from graphkiln import compiler
from graphkiln.backends.cpu import build as cpu_build
from graphkiln.decisions import Answer
from graphkiln.options import Options
from tests.backends.cpu.machines import assert_close
from tests.onnx_models import make_model, node, random, reference


def product():
    constants = {"a": random(64, 1024) / np.float32(8), "b": random(1024, 256) / np.float32(32)}
    nodes = [node("MatMul", "x,a", "h"), node("Tanh", "h", "t"), node("MatMul", "t,b", "y")]
    return nodes, {"x": random(512, 64)}, constants


def convolution():
    nodes = [node("Conv", "x,v", "h"), node("Conv", "h,w", "y", pads=[1] * 4)]
    return nodes, {"x": random(1, 4, 28, 28)}, {"v": random(32, 4, 1, 1), "w": random(32, 32, 3, 3)}


def branches():
    nodes = [node("Tanh", "x", "a"), node("Sigmoid", "z", "b"), node("MatMul", "a,b", "y")]
    return nodes, {"x": random(64, 64), "z": random(64, 64)}, {}


def crossed():
    nodes = [node("Transpose", "z", "t"), node("Add", "x,t", "s"), node("MatMul", "s,w", "y")]
    return nodes, {"x": random(32, 48), "z": random(48, 32)}, {"w": random(48, 16)}


def repeated():
    nodes = [node("Relu", "x", "a"), node("Mul", "a,z", "y")]
    return nodes, {"x": random(32, 1, 64), "z": random(32, 3, 64)}, {}


class Nth:
    def __init__(self, kind, position):
        self.kind, self.position = kind, position

    def answer(self, question):
        if question.key.split()[0] != self.kind:
            return None
        return Answer(question.candidates[self.position], "test")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        *((x, product) for x in ("vectors", "rows", "panels", "slice")),
        *((x, product) for x in ("prefetch", "prefetch_results")),
        *((x, convolution) for x in ("algorithm", "points_ahead")),
        ("streams", branches),
        ("layout", crossed),
        ("fusion", repeated),
    ],
)
def test_the_next_best_guess(monkeypatch, kind, make):
    nodes, feeds, constants = make()
    model, texts, build_library = (
        make_model(nodes, feeds, ["y"], constants),
        [],
        cpu_build.build_library,
    )

    def noting(sources, *rest):
        texts.append([x.text for x in sources])
        return build_library(sources, *rest)

    monkeypatch.setattr(cpu_build, "build_library", noting)
    for position in (0, 1):
        options = Options(threads=2, use_banks=False, buffer_optimize=False)
        compiled = compiler.compile_model(model, options=options, advisers=[Nth(kind, position)])
        assert "test" in {x["config_source"] for x in compiled.summary()["kernels"]}
        assert_close(compiled.run(feeds)["y"], reference(model, feeds)[0], 1e-4)
    assert texts[0] != texts[1]
