"""The FFT kernel against NumPy's, at lengths that take each of its paths."""

import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import RUNNABLE, assert_close, compile_variously, kernel_names
from tests.onnx_models import operator_model, random

# Every radix, the primes around the largest one, and each ratio of Bluestein's padding.
LENGTHS = (*range(1, 70), 77, 83, 127, 134, 243, 400, 1021, 3721, 4096, 10_007)


def spectrum(x, axis, inverse=False):
    numbers = x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]
    y = (np.fft.ifft if inverse else np.fft.fft)(numbers, axis=axis)
    return np.stack([y.real, y.imag], -1)


def open_model(dtype, axis=1, **attributes):
    x = np.zeros((2, 2, 2), dtype)
    return operator_model("DFT", x, None, axis, open_axes=True, **attributes)[0]


@pytest.mark.parametrize("seed", range(len(RUNNABLE)))
def test_one_kernel_serves_every_length(seed):
    axis, inverse = seed % 2, seed // 2 % 2
    model = compile_variously(open_model(np.float64, axis, inverse=inverse), seed)
    assert [name.partition("_")[0] for name in kernel_names(model)] == ["fourier"]
    for length in LENGTHS:
        for signals, parts in ((1, 2), (3, 1), (19, 2)):
            x = random(signals, length, parts, dtype=float).swapaxes(1, axis)
            assert_close(model(x), spectrum(x, axis, inverse), 1e-14)


def test_a_signal_depends_on_no_other_and_on_no_thread():
    alone, shared = (graphkiln.compile(open_model(np.float32), threads=n) for n in (1, 3))
    for length in (20, 197, 512):
        x = random(300, length, 2)
        x[1::2] = np.nan
        np.testing.assert_array_equal(shared(x)[::2], [alone(y[None])[0] for y in x[::2]])
    assert shared(random(0, 8, 2)).shape == (0, 8, 2)


def test_a_quiet_bin_keeps_its_digits():
    angles = np.arange(1 << 16) * (2 * np.pi / (1 << 16))
    x = (np.cos(5 * angles) + 1e-6 * np.cos(999 * angles)).astype(np.float32).reshape(1, -1, 1)
    found = graphkiln.compile(operator_model("DFT", x, onesided=1)[0])(x)
    np.testing.assert_allclose(found[0, 999, 0], spectrum(x, 1)[0, 999, 0], rtol=1e-6)
