"""Finds a topological order of a stage's kernels with a low peak of live memory."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphkiln.ir.tensor import Tensor


@dataclass(frozen=True)
class Footprint:
    """The earlier kernels that one needs, and the arena's buffers that it writes and reads."""

    needs: Sequence[int]
    touched: frozenset[Tensor]


def low_peak_order(kernels: Sequence[Footprint], byte_counts: Mapping[Tensor, int]) -> list[int]:
    """The given depth-first order, unless a greedy one has a lower peak."""
    given, greedy = list(range(len(kernels))), _greedy(kernels, byte_counts)
    return min((given, greedy), key=lambda order: _peak(order, kernels, byte_counts))


def _peak(order: Sequence[int], kernels: Sequence[Footprint], sizes: Mapping[Tensor, int]) -> int:
    uses_left = Counter(buffer for kernel in kernels for buffer in kernel.touched)
    started: set[Tensor] = set()
    live = peak = 0
    for touched in (kernels[position].touched for position in order):
        live += sum(sizes[buffer] for buffer in touched - started)
        peak = max(peak, live)
        started |= touched
        uses_left.subtract(touched)
        live -= sum(sizes[buffer] for buffer in touched if not uses_left[buffer])
    return peak


def _greedy(kernels: Sequence[Footprint], sizes: Mapping[Tensor, int]) -> list[int]:
    """Always run the ready kernel that frees the most, or else the one that became ready last."""
    uses_left = Counter(buffer for kernel in kernels for buffer in kernel.touched)
    waiting = [len(set(kernel.needs)) for kernel in kernels]
    followers: list[list[int]] = [[] for _ in kernels]
    for position, kernel in enumerate(kernels):
        for earlier in set(kernel.needs):
            followers[earlier].append(position)
    started: set[Tensor] = set()
    order: list[int] = []
    ready: list[tuple[int, int, int]] = []

    def offer(position: int) -> None:
        touched = kernels[position].touched
        allocated = sum(sizes[x] for x in touched if x not in started)
        freed = sum(sizes[x] for x in touched if uses_left[x] == 1)
        heapq.heappush(ready, (allocated - freed, -len(order), position))

    for position in (k for k, count in enumerate(waiting) if not count):
        offer(position)
    while ready:
        order.append(position := heapq.heappop(ready)[-1])
        started |= kernels[position].touched
        uses_left.subtract(kernels[position].touched)
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                offer(follower)
    return order
