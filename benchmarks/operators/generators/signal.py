"""Fourier transforms."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw


@draws(4)
def dft(draw: Draw) -> str:
    """Of frames, of a whole recording, or across tokens."""
    rows, length = draw.pick((200, 512), (100, 400), (16, 4096), (1, 16_000), (64, 197), (8, 1021))
    parts, how = draw.pick((1, {"onesided": 1}), (2, {}), (2, {"inverse": 1}))
    batch, length = Axis("rows", rows), Axis("length", length)
    if rows > 1 and draw.pick(False, False, True):
        return draw.node("DFT", draw.input(1, length, batch, parts), "", 1, **how)
    return draw.node("DFT", draw.input(batch, length, parts), **how)


@draws(2)
def stft(draw: Draw) -> str:
    frame, step = draw.pick((400, 160), (512, 128), (1024, 256), (20, 5))
    x = draw.input(Axis("batch", 1), Axis("samples", draw.pick(16_000, 48_000)), 1)
    return draw.node("STFT", x, step, np.hanning(frame).astype(np.float32), frame)
