"""Fourier transforms and mel filters. The standard defines the windows as functions."""

from graphkiln import ops
from graphkiln.errors import InputError
from graphkiln.frontends.common.arguments import counted, ints_argument, size_argument
from graphkiln.frontends.onnx.reading.element_types import dtype_of
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir import scope
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.tensor import Tensor


@converts("DFT", since=17)
def dft_with_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    size = None if length is None else size_argument(length, "dft_length")
    return ops.dft(x, axis, size, bool(inverse), bool(onesided))


@converts("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (along,) = [-2] if axis is None else counted("axis", ints_argument(axis, "axis"), 1)
    return dft_with_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@converts("STFT", since=17)
def short_time_transform(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.rank not in (2, 3):
        raise InputError(f"the signal must be [batch, time, 1 or 2], but is {signal.shape}")
    # PyTorch's exporter leaves out the last axis of a real signal.
    samples = ops.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    size = samples.shape[1] if window is None else window.size
    if length is not None:
        given = size_argument(length, "frame_length")
        what = "the window must be as long as a frame"
        size = given if window is None else scope.require_equal(given, size, what)
    frames = ops.frames(samples, size, size_argument(step, "frame_step")).astype(FLOAT64)
    if window is not None:
        frames = frames * window.astype(FLOAT64).reshape((size, 1))
    return ops.dft(frames, 2, None, False, bool(onesided)).astype(signal.dtype)


@converts("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    filters = ops.mel_filters(
        size_argument(bands, "num_mel_bins"),
        size_argument(length, "dft_length"),
        ops.as_scalar(rate, "sample_rate"),
        ops.as_scalar(low, "lower_edge_hertz"),
        ops.as_scalar(high, "upper_edge_hertz"),
    )
    return filters.astype(dtype_of(output_datatype))
