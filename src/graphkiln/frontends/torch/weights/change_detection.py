"""Tell whether weights have changed since they were packed."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from xxhash import xxh3_128_digest

# Long enough to be worth waking a thread for, and short enough for threads to finish together.
_PIECE_BYTES = 2**21


class VersionCounters:
    """Trusts PyTorch's version counters, which miss fused optimisers, `.data` and raw memory."""

    def __init__(self, weights: Sequence[Any]) -> None:
        # Kept, so that no later value of a weight can have the address in its stamp.
        self._storages = [x.untyped_storage() for x in weights]

    def __call__(self, weights: Sequence[Any]) -> list[Any]:
        return [(x.data_ptr(), None if x.is_inference() else x._version) for x in weights]


@dataclass(frozen=True)
class _Memory:
    addresses: list[int]
    layouts: list[Any]
    pieces: list[memoryview]
    spans: list[slice]
    """Which pieces are each weight's."""
    size: int


class ContentHashes:
    """Hashes every byte of each weight, wherever that now lies in the host's memory."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._memory = _Memory([], [], [], [], 0)

    def __call__(self, weights: Sequence[Any]) -> list[Any]:
        addresses = [x.data_ptr() for x in weights]
        layouts = [(x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj()) for x in weights]
        memory = self._memory
        if (addresses, layouts) != (memory.addresses, memory.layouts):
            memory = self._memory = _Memory(addresses, layouts, *_cut(weights))
        digests = _hash(memory.pieces, min(self._threads, memory.size // _PIECE_BYTES))
        return list(zip(layouts, map(digests.__getitem__, memory.spans), strict=True))


def _cut(weights: Sequence[Any]) -> tuple[list[memoryview], list[slice], int]:
    pieces: list[memoryview] = []
    spans = []
    for memory in map(_memory_of, weights):
        own = [memory[k : k + _PIECE_BYTES] for k in range(0, len(memory), _PIECE_BYTES)]
        spans.append(slice(len(pieces), len(pieces) + len(own)))
        pieces += own
    return pieces, spans, sum(map(len, pieces))


def _hash(pieces: Sequence[memoryview], threads: int) -> list[bytes]:
    digests = [b""] * len(pieces)
    # Taking the next item is atomic, and xxHash releases the GIL for a long one.
    waiting = iter(range(len(pieces)))

    def work() -> None:
        for position in waiting:
            digests[position] = xxh3_128_digest(pieces[position])

    helpers: list[Future[None]] = []
    # A pool takes no work once the main thread has ended, and the caller can finish alone.
    with suppress(RuntimeError):
        for _ in range(threads - 1):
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
