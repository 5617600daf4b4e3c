import numpy as np
import pytest

import graphkiln
from tests.onnx_models import operator_model

F32 = np.float32


@pytest.mark.parametrize("open_axes", [False, True])
def test_a_million_updates_of_one_row_keep_their_digits(open_axes):
    rows, updates = np.ones((10**6, 1), np.int64), np.full((10**6, 2), 0.1, F32)
    source, feeds = operator_model(
        "ScatterND", np.ones((3, 2), F32), rows, updates, reduction="add", open_axes=open_axes
    )
    found = graphkiln.compile(source).run(feeds)["y0"]
    np.testing.assert_allclose(found, [[1, 1], [100_001, 100_001], [1, 1]], rtol=1e-6)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_vast_window_keeps_its_digits(groups):
    x, weights = np.ones((1, 4, 200_001), F32), np.full((4, 4 // groups, 200_000), 0.1, F32)
    source, _ = operator_model("Conv", x, weights, constant=[1], group=groups)
    np.testing.assert_allclose(graphkiln.compile(source)(x), 80_000 / groups, rtol=1e-6)
