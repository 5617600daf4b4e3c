"""Fourier transforms, windows, mel filters and the determinant."""

import numpy as np

from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import random


def complex_of(x):
    return x[..., 0].astype(float) + (1j * x[..., 1].astype(float) if x.shape[-1] == 2 else 0)


def transformed(x, length, axis, inverse=0, onesided=0):
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(complex_of(x), length, axis % x.ndim)
    oracle = gives(np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(x.dtype))
    flags = {"inverse": inverse, "onesided": onesided}
    return variant("DFT", x, length, axis, oracle=oracle, rtol=1e-6, atol=1e-9, **flags)


@fixed_and_open
def test_transforms(open_axes):
    check_variants(
        [
            *(transformed(random(2, n, 2), None, 1) for n in (1, 13, 143, 400)),
            transformed(random(3, 12, 2, 2), None, -3, inverse=1),
            transformed(random(9, 2, 1), 16, 0, onesided=1),
            transformed(random(2, 9, 1, dtype=float), 7, 1, onesided=1),
            *(transformed(random(2, 6, 2), n, 1, inverse=1, onesided=1) for n in (None, 7, 15)),
        ],
        open_axes,
    )


@fixed_and_open
def test_spectrograms(open_axes):
    signal, window = random(2, 50, 1), abs(random(12))
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 12, 1)[:, ::5] * window
    spectrum = np.fft.rfft(frames)
    expected = gives(np.stack([spectrum.real, spectrum.imag], -1))
    check_variants(
        [
            variant("STFT", signal, 5, window, oracle=expected),
            variant("STFT", signal[..., 0], np.int64(5), window, 12, oracle=expected),
            variant("STFT", random(1, 20, 2), 3, None, 8, onesided=0, constant=[0]),
            variant("MelWeightMatrix", 40, 400, 16000, 20.0, 7600.0),
            variant("MelWeightMatrix", *np.array([8, 16, 8192]), 0.0, 4096.0),
            *(
                variant(f"{name}Window", np.int64(9), periodic=periodic, oracle=standard)
                for name, periodic in (("Hann", 0), ("Hamming", 1), ("Blackman", 1))
            ),
        ],
        open_axes,
    )


@fixed_and_open
def test_determinants(open_axes):
    swaps, singular = np.eye(4, dtype=np.float32)[[3, 0, 1, 2]], np.ones((3, 3), np.float32)
    matrices = (random(2, 3, 5, 5), random(1, 1), swaps, singular, random(9, 9, dtype=float))
    variants = [
        variant("Det", x, oracle=gives(np.linalg.det(x))) for x in (*matrices, random(0, 0))
    ]
    check_variants(variants, open_axes)


@refusals(
    (variant("DFT", random(2, 8, 3)), "a real part"),
    (variant("DFT", random(2, 8, 1), 0), "the length 0"),
    (variant("STFT", random(1, 8, 1), 2, None, 9), "does not fit"),
    (variant("STFT", random(1, 8, 1), 0, None, 4), "0 samples apart"),
    (variant("Det", random(2, 3)), "square"),
)
def test_refusals(bad, message):
    check_refused(bad, message)
