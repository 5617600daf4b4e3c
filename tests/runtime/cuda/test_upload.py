"""A GPU model's weights on their way from a file to the device."""

import os

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.format.container import WEIGHTS_OFFSET
from tests.cuda.models import on_gpu
from tests.onnx_models import make_model, node, random


def test_weights_are_verified_as_they_are_uploaded(machine, tmp_path):
    table, path = random(3000, 64), tmp_path / "m.kiln"
    source = make_model([node("Gather", "t,i", "y")], {"i": (np.int64, [3])}, ["y"], {"t": table})
    on_gpu(source).save(path)
    model = graphkiln.load(path)
    with path.open("r+b") as file:
        file.seek(WEIGHTS_OFFSET + 500_000)
        file.write(bytes(4096))
    with pytest.raises(graphkiln.FormatError, match="checksum of the weights"):
        graphkiln.load(path)
    os.truncate(path, 0)
    np.testing.assert_array_equal(model([0, 1960, 2999]), table[[0, 1960, 2999]])
