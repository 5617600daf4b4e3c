"""What this machine's cores can do at best: multiply-adds, and reading memory."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphkiln.backends.cpu.toolchain import Source, build_library
from graphkiln.runtime.binding import open_library
from graphkiln.targets import Target

_SUMS = 12
_TURNS = 2_000_000
_TRIES = 15
_PROBES = """
#include "kernel.h"
#define PROBE __attribute__((visibility("default"))) void

PROBE multiply(float *data, int64_t turns) {
    vf32 sums[SUMS], a = load_f32(data), b = broadcast_f32(data);
    GK_UNROLLED for (int k = 0; k < SUMS; k++) sums[k] = splat_f32(k);
    for (int64_t turn = 0; turn < turns; turn++)
        GK_UNROLLED for (int k = 0; k < SUMS; k++) {
            sums[k] = fma_f32(a, b, sums[k]);
            GK_SETTLE(sums[k]);
        }
}

PROBE read(float *data, int64_t count) {
    for (int64_t k = 0; k + 16 <= count; k += 16) {
        GK_PREFETCH(data + k + 2048);
        vf32 line = load_f32(data + k);
        GK_SETTLE(line);
    }
}
"""


class Roofline:
    def __init__(self, target: Target, threads: int) -> None:
        self._lanes, self._threads = target.vector_bytes // 4, threads
        text = f"#define GK_LANES {self._lanes}\n#define SUMS {_SUMS}\n{_PROBES}"
        self._library = open_library(
            memoryview(build_library([Source("probes.c", text)], target).shared)
        )

    def flops_per_second(self) -> float:
        seconds = self._best("multiply", lambda: np.zeros(self._lanes, np.float32), _TURNS)
        return self._threads * _TURNS * _SUMS * self._lanes * 2 / seconds

    def bytes_per_second(self, working_set: int) -> float:
        """Over so many bytes, which decides the cache that they come from."""
        count = max(working_set, 8 << 20) // 4 // self._threads
        seconds = self._best("read", lambda: np.ones(count, np.float32), count)
        return self._threads * count * 4 / seconds

    def _best(self, name: str, make: Callable[[], np.ndarray], count: int) -> float:
        # Through this prototype a call gives up the interpreter's lock.
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        probe = prototype((name, self._library))

        def on_one_thread(data: np.ndarray) -> float:
            times = []
            for _ in range(_TRIES):
                start = time.perf_counter()
                probe(data.ctypes.data, count)
                times.append(time.perf_counter() - start)
            return float(np.quantile(times, 0.25))

        with ThreadPoolExecutor(self._threads) as pool:
            return max(pool.map(on_one_thread, [make() for _ in range(self._threads)]))
