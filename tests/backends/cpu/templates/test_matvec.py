import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import assert_close, compile_variously, kernel_names
from tests.onnx_models import make_model, node, random

LAYOUTS = ["ik,kj", "ik,jk", "ki,kj", "ki,jk"]


def product(layout, sizes, batch=(), dtype=np.float32):
    """relu(a @ b + bias), where either operand may be given transposed."""
    left, right = layout.split(",")
    nodes = [
        node("Einsum", "a,b", "raw", equation=f"...{left},...{right}->...ij"),
        node("Add", "raw,bias", "biased"),
        node("Relu", "biased", "y"),
    ]
    shapes = {"a": (*batch, *map(sizes.get, left)), "b": (*batch, *map(sizes.get, right))}
    inputs = {name: (dtype, shape) for name, shape in (shapes | {"bias": [sizes["j"]]}).items()}
    return make_model(nodes, inputs, ["y"])


def check(model, layout, sizes, batch=(), dtype=np.float32):
    left, right = layout.split(",")
    a = random(*batch, *map(sizes.get, left)).astype(dtype) / max(sizes["k"], 1) ** 0.5
    b = random(*batch, *map(sizes.get, right), seed=1).astype(dtype)
    bias = random(sizes["j"], seed=2).astype(dtype)
    raw = np.einsum(f"...{left},...{right}->...ij", a.astype(float), b)
    assert_close(model(a, b, bias), np.maximum(raw + bias, 0))


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
@pytest.mark.parametrize(("i", "k", "j"), [(150, 67, 1), (3, 40, 173), (37, 130, 7)])
def test_each_layout_with_a_short_side(seed, layout, i, k, j):
    sizes, batch = {"i": i, "k": k, "j": j}, [(), (3,)][(seed + i) % 2]
    dtype = np.float64 if seed == j else np.float32
    model = compile_variously(product(layout, sizes, batch, dtype), seed + k, prefer=["matvec"])
    assert kernel_names(model) == [f"matvec_{i}x{k}x{j}"]
    check(model, layout, sizes, batch, dtype)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_open_terms_and_positions(seed, layout):
    model = compile_variously(product(layout, {"i": "i", "k": "k", "j": 2}), seed, ["along rows"])
    assert kernel_names(model) == ["matvec_NxNx2"]
    for i, k in [(0, 5), (5, 0), (1, 1), (16, 16), (1100, 9), (19, 4500)]:
        check(model, layout, {"i": i, "k": k, "j": 2})


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
@pytest.mark.parametrize("side", ["i", "j"])
def test_an_open_side_that_turns_out_to_be_short(seed, layout, side):
    sizes, batch = {"i": 208, "k": 35, "j": 208}, [(), (2,)][seed % 2]
    model = compile_variously(product(layout, sizes | {side: "open"}, batch), seed)
    for count in (0, 1, 3, 4, 21):
        check(model, layout, sizes | {side: count}, batch)


@pytest.mark.parametrize(
    ("left", "right", "name"),
    [
        ((2000, 384), (384,), "matvec"),
        ((384,), (384, 2000), "matvec"),
        ((2000, 384), (384, 16), "matmul"),
    ],
)
def test_the_cost_model_sees_a_short_side(left, right, name):
    inputs = {"a": (np.float32, left), "b": (np.float32, right)}
    (found,) = kernel_names(
        graphkiln.compile(make_model([node("MatMul", "a,b", "y")], inputs, ["y"]))
    )
    assert found.startswith(name)


@pytest.mark.parametrize("layout", ["ik,kj", "ki,kj"])
def test_a_long_sum_keeps_its_digits_and_a_nan_its_row(layout):
    sizes = {"i": 5, "k": 1_000_003, "j": 1}
    inputs = {
        name: (np.float32, [*map(sizes.get, x)])
        for name, x in zip("ab", layout.split(","), strict=True)
    }
    source = make_model([node("Einsum", "a,b", "y", equation=f"{layout}->ij")], inputs, ["y"])
    model = compile_variously(source, 0, prefer=["along rows"])
    a = np.full((5, sizes["k"]), 0.1, np.float32)
    a[3, -1], a[4, 0] = np.nan, np.inf
    found = model(a if layout == "ik,kj" else a.T.copy(), np.ones((sizes["k"], 1), np.float32))
    np.testing.assert_allclose(found[:, 0], a.sum(1, float), rtol=1e-5)
