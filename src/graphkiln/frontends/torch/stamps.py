"""Tell whether weights have changed since they were packed."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from xxhash import xxh3_128_digest

# Long enough to be worth waking a thread for, and short enough for threads to finish together.
_PIECE_BYTES = 2**21


class Versions:
    """Trusts PyTorch's version counters, which miss fused optimisers, `.data` and raw memory."""

    def __init__(self, weights: Sequence[Any]) -> None:
        # Kept, so that no later value of a weight can have the address in its stamp.
        self._storages = [x.untyped_storage() for x in weights]

    def __call__(self, weights: Sequence[Any]) -> list[Any]:
        return [(x.data_ptr(), None if x.is_inference() else x._version) for x in weights]


class Digests:
    """Hashes every byte of each weight, wherever that now lies in the host's memory."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._addresses: list[int] = []
        self._layouts: list[Any] = []
        self._pieces: list[memoryview] = []
        self._bounds = [0]
        self._bytes = 0

    def __call__(self, weights: Sequence[Any]) -> list[Any]:
        addresses = [x.data_ptr() for x in weights]
        layouts = [(x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj()) for x in weights]
        if (addresses, layouts) != (self._addresses, self._layouts):
            self._cut(weights)
            self._addresses, self._layouts = addresses, layouts
        digests = self._hash()
        return list(zip(layouts, [digests[a:b] for a, b in pairwise(self._bounds)], strict=True))

    def _cut(self, weights: Sequence[Any]) -> None:
        self._pieces, self._bounds = [], [0]
        for memory in map(_memory_of, weights):
            starts = range(0, len(memory), _PIECE_BYTES)
            self._pieces += [memory[k : k + _PIECE_BYTES] for k in starts]
            self._bounds.append(len(self._pieces))
        self._bytes = sum(map(len, self._pieces))

    def _hash(self) -> list[bytes]:
        digests = [b""] * len(self._pieces)
        # Taking the next item is atomic, and xxHash releases the GIL for a long one.
        waiting = iter(list(enumerate(self._pieces)))

        def work() -> None:
            for position, piece in waiting:
                digests[position] = xxh3_128_digest(piece)

        helpers: list[Future[None]] = []
        # A pool takes no work once the main thread has ended, and the caller can finish alone.
        with suppress(RuntimeError):
            for _ in range(min(self._threads, self._bytes // _PIECE_BYTES) - 1):
                helpers.append(_pool(os.getpid()).submit(work))
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return digests


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "graphkiln-digest")


def _memory_of(weight: Any) -> memoryview:
    """From its first element to its last, gaps included."""
    last = sum((n - 1) * step for n, step in zip(weight.shape, weight.stride(), strict=True))
    first, count = weight.storage_offset(), last + 1 if weight.numel() else 0
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(weight.untyped_storage())
    return memoryview(storage.numpy())[first * weight.itemsize : (first + count) * weight.itemsize]
