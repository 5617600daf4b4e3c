import re

import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import assert_close, compile_variously
from tests.onnx_models import make_model, node, random


def layer(depth, columns):
    weights = {"w": random(depth, columns, seed=1), "b": random(columns, seed=2)}
    nodes = [node("MatMul", ["x", "w"], "product"), node("Add", ["product", "b"], "y")]
    return make_model(nodes, {"x": (np.float32, ["rows", depth])}, ["y"], weights), weights


@pytest.mark.parametrize(("seed", "depth", "columns"), [(0, 512, 96), (1, 33, 21), (2, 1024, 40)])
def test_every_number_of_last_rows(seed, depth, columns):
    source, weights = layer(depth, columns)
    model = compile_variously(source, seed)
    for rows in range(20):
        x = random(rows, depth, seed=rows)
        assert_close(model(x), x.astype(float) @ weights["w"] + weights["b"])


def test_layers_of_different_depths_share_their_low_tiles(tmp_path):
    depths = (40, 56, 72, 88)
    nodes = [node("MatMul", [f"x{n}", f"w{n}"], f"y{n}") for n in depths]
    inputs = {f"x{n}": (np.float32, [1, "rows", n]) for n in depths}
    source = make_model(
        nodes, inputs, [f"y{n}" for n in depths], {f"w{n}": random(n, 16) for n in depths}
    )
    graphkiln.compile(source, dump_dir=tmp_path, threads=1, use_banks=False)
    text = "".join(path.read_text() for path in tmp_path.rglob("*.c"))
    assert len(re.findall(r"^void matmul_", text, re.MULTILINE)) == len(depths)
    assert len(re.findall(r"^void tiles_", text, re.MULTILINE)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_last_rows_of_an_int8_matmul(seed):
    generator = np.random.default_rng(seed)
    weights = generator.integers(-128, 128, (70, 37), np.int8)
    nodes = [node("MatMulInteger", ["x", "w"], "y")]
    source = make_model(nodes, {"x": (np.uint8, ["rows", 70])}, ["y"], {"w": weights})
    model = compile_variously(source, seed)
    for rows in range(12):
        x = generator.integers(0, 256, (rows, 70), np.uint8)
        np.testing.assert_array_equal(model(x), x.astype(int) @ weights)
