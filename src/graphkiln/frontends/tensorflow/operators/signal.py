"""Fourier transforms, spectrograms and cepstra."""

import math
from collections.abc import Callable

import numpy as np

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import array_argument, counted
from graphkiln.frontends.common.contract import Matrix, Scalar, Vectors
from graphkiln.frontends.tensorflow.graph.attributes import Array
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.ir import limits, sizes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops.signal.complex_numbers import Complex, from_pairs, to_pairs

_QUIETEST_BAND = 1e-12


def _register_transforms(suffix: str, rank: int) -> None:
    """Each transforms the last `rank` axes. Of a real signal's spectrum, the last is one-sided."""
    outer = range(-rank - 1, -2)

    def both_sides(inverse: bool) -> Callable[[Complex], Complex]:
        def convert(x: Complex) -> Complex:
            pairs = to_pairs(x)
            for axis in (*outer, -2):
                pairs = ops.dft(pairs, axis, None, inverse, one_sided=False)
            return from_pairs(pairs)

        return convert

    converts(f"FFT{suffix}")(both_sides(False))
    converts(f"IFFT{suffix}")(both_sides(True))

    @converts(f"RFFT{suffix}")
    def of_real(x: Tensor, lengths: Tensor) -> Complex:
        *others, last = counted("fft_length", ops.read_sizes(lengths), rank)
        pairs = ops.dft(ops.unsqueeze(x, [-1]), -2, last, inverse=False, one_sided=True)
        for axis, length in zip(outer, others, strict=True):
            pairs = ops.dft(pairs, axis, length, inverse=False, one_sided=False)
        return from_pairs(pairs)

    @converts(f"IRFFT{suffix}")
    def to_real(x: Complex, lengths: Tensor) -> Tensor:
        pairs, (*others, last) = to_pairs(x), counted("fft_length", ops.read_sizes(lengths), rank)
        for axis, length in zip(outer, others, strict=True):
            pairs = ops.dft(pairs, axis, length, inverse=True, one_sided=False)
        return ops.squeeze(ops.dft(pairs, -2, last, inverse=True, one_sided=True), [-1])


_register_transforms("", 1)
_register_transforms("2D", 2)
_register_transforms("3D", 3)


@converts("AudioSpectrogram")
def spectrogram(
    x: Matrix, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Tensor:
    """[samples, channels] to [channels, frames, bins], with a periodic Hann window."""
    samples, channels = x.shape
    if window_size < 2 or stride < 1:
        raise InputError(f"there are no windows of {window_size} samples, {stride} apart")
    limits.require_within(window_size, limits.MOST_ITEMS, "samples in a window")
    count = sizes.maximum((samples - window_size) // stride + 1, 0)
    frames = tabulate((channels, count, window_size, 1), lambda c, f, n, _: x[f * stride + n, c])
    hann = 0.5 - 0.5 * np.cos(math.tau * np.arange(window_size) / window_size)
    length = 1 << (window_size - 1).bit_length()
    pairs = ops.dft(frames.astype(FLOAT64) * constant(hann[:, None]), 2, length, False, True)
    power = ops.sum_of_squares(pairs, [-1])
    return (power if magnitude_squared else apply("sqrt", power)).astype(FLOAT32)


def _mel_triangles(bins: int, bands: int, rate: float, low: float, high: float) -> Array:
    """[bins, bands]. The triangles are straight in mels, and the lowest bins are left out."""
    spacing, position = rate / 2 / (bins - 1), np.arange(bins)
    first, last = np.log1p([low / 700, high / 700])
    place = (np.log1p(position * spacing / 700) - first) / (last - first) * (bands + 1)
    used = (position >= int(1.5 + low / spacing)) & (position <= int(high / spacing))
    weights: Array = np.maximum(1 - np.abs(place[:, None] - np.arange(1, bands + 1)), 0)
    return weights * used[:, None]


@converts("Mfcc")
def cepstrum(
    power: Vectors,
    rate: Scalar,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor:
    bins, bands = power.shape[-1], filterbank_channel_count
    if not isinstance(bins, int):
        raise undecided(f"the spectrogram needs a fixed number of bins, not {bins}", bins)
    cells = bands * max(bins, dct_coefficient_count)
    limits.require_within(cells, limits.MOST_IMPLIED_ELEMENTS // 8, "elements of a filter bank")
    hertz = float(array_argument(rate, "sample_rate").item())
    low, high = lower_frequency_limit, upper_frequency_limit
    if bins < 2 or bands < 1 or not (0 <= low < high < math.inf and 0 < hertz < math.inf):
        raise InputError(f"{bins} bins at {hertz} Hz give no {bands} bands from {low} to {high} Hz")
    triangles = _mel_triangles(bins, bands, hertz, low, high)
    energy = ops.matmul(apply("sqrt", power.astype(FLOAT64)), constant(triangles))
    angles = np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count)) * math.pi / bands
    cosines = constant(np.cos(angles) * math.sqrt(2 / bands))
    return ops.matmul(apply("log", apply("max", energy, _QUIETEST_BAND)), cosines).astype(FLOAT32)
