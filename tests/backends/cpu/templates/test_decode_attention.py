import numpy as np
import pytest

from tests.backends.cpu.machines import compile_variously
from tests.onnx_models import make_model, node, random


def attention(queries, keys, zero_nan_rows, seed):
    nodes = [
        node("Transpose", "k", "turned", perm=[0, 1, 3, 2]),
        node("MatMul", "q,turned", "raw"),
        node("Add", "raw,mask", "scores"),
        node("Softmax", "scores", "weights"),
        node("IsNaN", "weights", "bad"),
        node("Where", "bad,zero,weights", "kept"),
        node("MatMul", ["kept" if zero_nan_rows else "weights", "v"], "y"),
    ]
    shapes = {"q": (queries, 24), "k": (keys, 24), "v": (keys, 37), "mask": (queries, keys)}
    inputs = {name: (np.float32, (1, 5, *shape)) for name, shape in shapes.items()}
    compiled = compile_variously(make_model(nodes, inputs, ["y"], {"zero": np.float32(0)}), seed)
    assert any("attention" in kernel["name"] for kernel in compiled.summary()["kernels"])
    return compiled


@pytest.mark.parametrize("zero_nan_rows", [False, True])
@pytest.mark.parametrize("queries", [1, "queries"])
def test_masked_and_spoilt_rows(queries, zero_nan_rows):
    model = attention(queries, "keys", zero_nan_rows, seed=2 * (queries == 1) + zero_nan_rows)
    for keys in (0, 1, 16, 131):
        q, k, v = random(1, 5, 1, 24), random(1, 5, keys, 24, seed=1), random(1, 5, keys, 37)
        mask = np.zeros((1, 5, 1, keys), np.float32)
        mask[0, 1], mask[0, 2, 0, 1::2] = -np.inf, -np.inf
        mask[0, 3, 0, -1:], mask[0, 4] = np.nan, -100
        scores = q.astype(float) @ k.swapaxes(2, 3) + mask
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
            weights /= weights.sum(3, keepdims=True)
        expected = (np.nan_to_num(weights) if zero_nan_rows else weights) @ v
        np.testing.assert_allclose(model(q, k, v, mask), expected, atol=1e-4)
