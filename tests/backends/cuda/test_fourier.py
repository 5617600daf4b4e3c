"""The stages of a Fourier transform, against NumPy."""

import numpy as np
import pytest

from tests.cuda.models import assert_close, on_gpu
from tests.onnx_models import operator_model, random

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("open_axes", [False, True])
def test_a_real_signal_and_back(open_axes):
    x = random(2, 60, 3, 1)
    spectrum = np.fft.rfft(x[..., 0].astype(float), axis=1)
    pairs = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    for given, expected, inverse in ((x, pairs, 0), (pairs, x, 1)):
        how = {"onesided": 1, "inverse": inverse, "open_axes": open_axes}
        model, _ = operator_model("DFT", given, None, 1, **how)
        assert_close(on_gpu(model)(given), expected, 1e-6)
