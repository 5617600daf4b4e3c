"""A small model with token ids, a mask and open axes, and its formula."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

_rng = np.random.default_rng(0)
TABLE = _rng.standard_normal((50, 8), dtype=np.float32)
WEIGHTS = _rng.standard_normal((8, 5), dtype=np.float32)

_SOURCE = """
<ir_version: 9, opset_import: ["": 17]>
encoder (int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 5] scores)
<int64[1] last = {2}>
{
    [lookup] embedded = Gather(table, ids)
    [project] projected = MatMul(embedded, weights)
    [activate] active = Relu(projected)
    kept = Cast<to = 1>(mask)
    column = Unsqueeze(kept, last)
    [apply_mask] scores = Mul(active, column)
}
"""


def encoder():
    model = onnx.parser.parse_model(_SOURCE)
    for name, array in {"table": TABLE, "weights": WEIGHTS}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feeds(batch=2, length=7):
    rng = np.random.default_rng(1)
    return {
        "ids": rng.integers(0, 50, (batch, length)),
        "mask": rng.integers(0, 2, (batch, length)),
    }


def assert_right(scores, ids, mask):
    expected = np.maximum(TABLE[ids].astype(np.float64) @ WEIGHTS, 0) * mask[..., None]
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-5)
