"""Static memory planning: packs a stage's buffers into one arena, by first fit.

Two buffers share bytes only if every use of one is sure to be over before the other is first
written. Offsets are found at typical sizes, but only their order is kept ("this slot starts where
those end"), so the packing is valid at all sizes.

First fit takes time for each pair of buffers that may be live together. Where those are too many,
the buffers with the most lie in a stack beneath the rest, and are reused only at the same size.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.interference import Interference, Lifetime
from graphkiln.plan.model import Slot, Stage
from graphkiln.plan.streams import Schedule

ALIGNMENT = 64
# First fit may take on this many pairs in any stage, and so many more for each buffer.
_MOST_PAIRS = 2**17
_PAIRS_FOR_A_BUFFER = 32


def pack(schedule: Schedule, lifetimes: Sequence[Lifetime], reuse: bool) -> Stage:
    unshared = sum(_aligned(x.typical_bytes) for x in lifetimes)
    stacked, fitted = lifetimes, list[Lifetime]()
    if reuse:
        lifetimes = _merge_in_place(schedule, lifetimes)
        crowded, fitted = _split_off_crowded(schedule, lifetimes)
        stacked = _merge_in_turn(schedule, crowded)
    slots = [Slot(tuple(x.owners), (k - 1,) if k else ()) for k, x in enumerate(stacked)]
    top = sum(map(_extent, stacked))
    if fitted:
        conflicts = Interference(schedule, fitted).neighbours()
        offsets, height = _best_offsets(fitted, conflicts)
        slots += _slots(fitted, offsets, conflicts, len(slots))
        top += height
    live = np.zeros(len(schedule.tasks) + 1, np.int64)
    for lifetime in lifetimes:
        live[min(lifetime.users)] += _extent(lifetime)
        live[max(lifetime.users) + 1] -= _extent(lifetime)
    return Stage(schedule.tasks, tuple(slots), top, int(live.cumsum().max()), unshared)


def _aligned(byte_count: int) -> int:
    return -(-byte_count // ALIGNMENT) * ALIGNMENT


def _extent(lifetime: Lifetime) -> int:
    # Even an empty buffer gets a place of its own, since its size may be open.
    return max(_aligned(lifetime.typical_bytes), ALIGNMENT)


def _merge_in_place(schedule: Schedule, lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    holding: dict[Tensor, Lifetime] = {}
    last_users = {x.owners[0]: x.users for x in lifetimes}
    merged = []
    for lifetime in sorted(lifetimes, key=lambda x: min(x.writers)):
        operand = _overwritten(schedule, lifetime, last_users)
        if operand is None:
            merged.append(host := replace(lifetime, owners=[], users=[]))
        else:
            host = holding.pop(operand)
            del last_users[operand]
        host.owners += lifetime.owners
        host.users += lifetime.users
        holding[lifetime.owners[0]] = host
    return merged


def _overwritten(
    schedule: Schedule, lifetime: Lifetime, users: Mapping[Tensor, Sequence[int]]
) -> Tensor | None:
    """The operand that a buffer can overwrite in place, because nothing reads it afterwards."""
    writer = lifetime.writers[0]
    kernel = schedule.tasks[writer].kernel
    if kernel.result is lifetime.owners[0]:
        for operand in filter(users.__contains__, kernel.overwritable):
            # A later reader is the usual obstacle, so the search starts from the last.
            if all(x == writer or schedule.precedes(x, writer) for x in reversed(users[operand])):
                return operand
    return None


def _split_off_crowded(
    schedule: Schedule, lifetimes: Sequence[Lifetime]
) -> tuple[list[Lifetime], list[Lifetime]]:
    """The fewest buffers without which first fit has few enough pairs, and the others."""
    pairs = Interference(schedule, lifetimes).later_writes()
    order = np.argsort(pairs, kind="stable")
    fits = np.empty(len(lifetimes), bool)
    fits[order] = pairs[order].cumsum() <= _MOST_PAIRS + _PAIRS_FOR_A_BUFFER * len(lifetimes)
    return list(compress(lifetimes, ~fits)), list(compress(lifetimes, fits))


def _merge_in_turn(schedule: Schedule, lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    """Each buffer takes over a slot of its size whose uses are over, if there is one."""
    merged: list[Lifetime] = []
    # By size and then by stream, a heap of each slot's last user, its position and latest users.
    waiting: dict[Size, dict[int, list[tuple[int, int, list[int]]]]] = defaultdict(dict)
    for lifetime in lifetimes:
        heaps, writers = waiting[lifetime.byte_count], _ends(schedule, lifetime.writers[::-1])
        for heap in filter(None, heaps.values()):
            if all(schedule.precedes(a, b) for a in heap[0][2] for b in writers):
                position = heapq.heappop(heap)[1]
                break
        else:
            position = len(merged)
            merged.append(replace(lifetime, owners=[]))
        merged[position].owners += lifetime.owners
        users = _ends(schedule, sorted(lifetime.users))
        heap = heaps.setdefault(schedule.tasks[max(users)].stream, [])
        heapq.heappush(heap, (max(users), position, users))
    return merged


def _ends(schedule: Schedule, tasks: Sequence[int]) -> list[int]:
    """For each stream, the last of these tasks that is on it."""
    return list({schedule.tasks[task].stream: task for task in tasks}.values())


def _best_offsets(
    lifetimes: Sequence[Lifetime], conflicts: Sequence[NDArray[np.int64]]
) -> tuple[NDArray[np.int64], int]:
    """With the bytes that they take in all."""
    extents = np.array(list(map(_extent, lifetimes)), np.int64)
    spans = np.array([max(x.users) - min(x.users) + 1 for x in lifetimes], np.int64)
    # No one order of placing is best for every graph, and each try is cheap.
    orders = (-extents, -extents * spans, np.arange(len(extents)))
    tries = (_first_fit(np.argsort(key, kind="stable"), extents, conflicts) for key in orders)
    return min(((x, int((x + extents).max())) for x in tries), key=lambda tried: tried[1])


def _first_fit(
    order: NDArray[np.intp], extents: NDArray[np.int64], conflicts: Sequence[NDArray[np.int64]]
) -> NDArray[np.int64]:
    offsets = np.full(len(extents), -1, np.int64)
    for k in order:
        placed = conflicts[k][offsets[conflicts[k]] >= 0]
        placed = placed[np.argsort(offsets[placed])]
        free_from = np.maximum.accumulate(np.append(0, offsets[placed] + extents[placed]))
        fits = np.append(offsets[placed] - free_from[:-1] >= extents[k], True)
        offsets[k] = free_from[fits.argmax()]
    return offsets


def _slots(
    lifetimes: Sequence[Lifetime],
    offsets: NDArray[np.int64],
    conflicts: Sequence[NDArray[np.int64]],
    stacked: int,
) -> list[Slot]:
    """The slots that follow so many `stacked` ones, and lie above them."""
    order = np.argsort(offsets, kind="stable")
    rank = np.argsort(order)
    floor = (stacked - 1,) if stacked else ()
    slots: list[Slot] = []
    beneath: list[int] = []  # for each slot, a bit for every slot that it is known to lie above
    for k in order:
        above, implied, others = [], 0, rank[conflicts[k]]
        for lower in sorted(others[others < rank[k]].tolist(), reverse=True):
            if not implied >> lower & 1:
                above.append(stacked + lower)
                implied |= beneath[lower] | 1 << lower
        beneath.append(implied)
        slots.append(Slot(tuple(lifetimes[k].owners), tuple(above) or floor))
    return slots
