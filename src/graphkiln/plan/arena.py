"""Static memory planning: packs a stage's buffers into one arena, by first fit.

Two buffers share bytes only if every use of one is sure to be over before the other is first
written. Offsets are found at typical sizes, but only their order is kept ("this slot starts where
those end"), so the packing is valid at all sizes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphkiln.ir.tensor import Tensor
from graphkiln.plan.model import Slot, Stage
from graphkiln.plan.streams import Schedule

ALIGNMENT = 64


@dataclass
class Lifetime:
    """A slot's live range, as tasks. It has several `owners` if they are computed in place."""

    owners: list[Tensor]
    byte_count: int
    writers: list[int]
    users: list[int]


def pack(schedule: Schedule, lifetimes: Sequence[Lifetime], reuse: bool) -> Stage:
    unshared = sum(_aligned(x.byte_count) for x in lifetimes)
    if reuse:
        lifetimes = _merge_in_place(schedule, lifetimes)
    # Even an empty buffer gets a place of its own, since its size may be open.
    extents = np.array([max(_aligned(x.byte_count), ALIGNMENT) for x in lifetimes], np.int64)
    conflicts = _conflicts(schedule, lifetimes, reuse)
    spans = np.array([max(x.users) - min(x.users) + 1 for x in lifetimes], np.int64)
    # No one order of placing is best for every graph, and each try is cheap.
    orders = (-extents, -extents * spans, np.arange(len(extents)))
    offsets = min(
        (_first_fit(np.argsort(key, kind="stable"), extents, conflicts) for key in orders),
        key=lambda tried: (tried + extents).max(initial=0),
    )
    live = np.zeros(len(schedule.tasks) + 1, np.int64)
    for lifetime, extent in zip(lifetimes, extents, strict=True):
        live[min(lifetime.users)] += extent
        live[max(lifetime.users) + 1] -= extent
    slots = _slots(lifetimes, offsets, conflicts)
    top = int((offsets + extents).max(initial=0))
    return Stage(schedule.tasks, slots, top, int(live.cumsum().max()), unshared)


def _aligned(byte_count: int) -> int:
    return -(-byte_count // ALIGNMENT) * ALIGNMENT


def _merge_in_place(schedule: Schedule, lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
    holding: dict[Tensor, Lifetime] = {}
    merged = []
    for lifetime in sorted(lifetimes, key=lambda x: min(x.writers)):
        host = _host(schedule, lifetime, holding)
        if host is None:
            host = Lifetime([], lifetime.byte_count, lifetime.writers, [])
            merged.append(host)
        else:
            del holding[host.owners[-1]]
        host.owners += lifetime.owners
        host.users += lifetime.users
        holding[lifetime.owners[0]] = host
    return merged


def _host(
    schedule: Schedule, lifetime: Lifetime, holding: Mapping[Tensor, Lifetime]
) -> Lifetime | None:
    """The operand that a buffer can overwrite in place, because nothing reads it afterwards."""
    writer = lifetime.writers[0]
    kernel = schedule.tasks[writer].kernel
    if kernel.result is lifetime.owners[0]:
        for operand in kernel.overwritable:
            host = holding.get(operand)
            if host and all(x == writer or schedule.precedes(x, writer) for x in host.users):
                return host
    return None


def _conflicts(
    schedule: Schedule, lifetimes: Sequence[Lifetime], reuse: bool
) -> list[NDArray[np.intp]]:
    """The interference graph: for each buffer, the others that may be live at the same time."""
    streams = 1 + max(task.stream for task in schedule.tasks)
    last_use = np.full((streams, len(lifetimes)), -1, np.int64)
    over_before = np.empty_like(last_use)
    for k, lifetime in enumerate(lifetimes):
        for user in sorted(lifetime.users):
            last_use[schedule.tasks[user].stream, k] = user
        over_before[:, k] = schedule.finished[lifetime.writers, :streams].min(axis=0)
    result = []
    for k in range(len(lifetimes)):
        ends_first = (last_use[:, k, None] <= over_before).all(axis=0)
        starts_later = (last_use <= over_before[:, k, None]).all(axis=0)
        apart = np.asarray((ends_first | starts_later) & reuse)
        apart[k] = True
        result.append(np.flatnonzero(~apart))
    return result


def _first_fit(
    order: NDArray[np.intp], extents: NDArray[np.int64], conflicts: Sequence[NDArray[np.intp]]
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
    lifetimes: Sequence[Lifetime], offsets: NDArray[np.int64], conflicts: Sequence[NDArray[np.intp]]
) -> tuple[Slot, ...]:
    order = np.argsort(offsets, kind="stable")
    rank = np.argsort(order)
    slots: list[Slot] = []
    beneath: list[int] = []  # for each slot, a bit for every slot that it is known to lie above
    for k in order:
        above, implied = [], 0
        for lower in sorted((int(x) for x in rank[conflicts[k]] if x < rank[k]), reverse=True):
            if not implied >> lower & 1:
                above.append(lower)
                implied |= beneath[lower] | 1 << lower
        beneath.append(implied)
        slots.append(Slot(tuple(lifetimes[k].owners), tuple(above)))
    return tuple(slots)
