"""The memory of a run's outputs."""

import ctypes
import math
import os
from typing import Any

import numpy as np

from graphkiln.runtime.feeds import Array, Shape
from graphkiln.runtime.format.container import ALIGNMENT

_HUGE_PAGE = 2 << 20
_MADV_DONTNEED = 4
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def empty_aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """NumPy aligns to 16 bytes, which would split every wide store across two cache lines."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block.data, -block.ctypes.data % ALIGNMENT)


def move(target: int, source: int, size: int) -> None:
    """Copies from the runtime's heap, and gives each page back as soon as it has been copied."""
    page, end, done = os.sysconf("SC_PAGE_SIZE"), source + size, source
    while done < end:
        stop = min(done - done % _HUGE_PAGE + _HUGE_PAGE, end)
        ctypes.memmove(target + done - source, done, stop - done)
        first, last = done + -done % page, stop - stop % page
        if first < last:
            _madvise(first, last - first, _MADV_DONTNEED)
        done = stop
