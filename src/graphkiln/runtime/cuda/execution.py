"""The interpreter of a GPU program: runs its steps in order, and puts their work on a stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.cuda import program as p
from graphkiln.runtime.cuda.program import value_of
from graphkiln.runtime.cuda.resources import Resources

# Makes the error for a check's position and values.
Refusal = Callable[[int, Sequence[int]], InputError]


@dataclass
class Execution:
    """`timings` gets, for each stage that is run, the kernel and the seconds of each launch."""

    resources: Resources
    stream: Any
    frame: p.Frame
    refusal: Refusal
    memory_limit: int | None
    timings: list[list[tuple[int, float]]] | None
    bytes_in_use: int
    # The bytes of each block that the steps have allocated and not yet released.
    held: dict[int, int] = field(default_factory=dict)

    def run(self, steps: Sequence[p.Step]) -> None:
        frame = self.frame
        for step in steps:
            match step:
                case p.Stage():
                    self._launch(step)
                case p.Assign():
                    values = [value_of(x, frame) for x in step.values]
                    for word, value in zip(step.words, values, strict=True):
                        frame[word] = value
                case p.Allocate():
                    frame[step.word] = self._allocate(value_of(step.bytes, frame))
                case p.Release():
                    self.bytes_in_use -= self.held.pop(frame[step.word])
                    self.resources.pool.give(frame[step.word])
                case p.Copy():
                    parts = (step.destination, step.source, step.bytes)
                    self.copy(*(value_of(x, frame) for x in parts))
                case p.Read():
                    frame[step.word] = self._read(value_of(step.address, frame), step.bytes)
                case p.Write():
                    self.write(value_of(step.address, frame), value_of(step.value, frame))
                case p.Require():
                    require(step, frame, self.refusal)
                case p.Branch():
                    self.run(step.then if value_of(step.condition, frame) > 0 else step.otherwise)
                case p.Repeat():
                    while value_of(step.condition, frame) > 0:
                        self.run(step.body)

    def copy(self, destination: int, source: int, byte_count: int) -> None:
        if byte_count:
            self.resources.driver.cuMemcpyDtoDAsync(destination, source, byte_count, self.stream)

    def write(self, address: int, value: int) -> None:
        """Stores an int64 by two memsets, which unlike a copy need no host memory to stay alive."""
        for half in (0, 1):
            bits = value >> 32 * half & 0xFFFFFFFF
            self.resources.driver.cuMemsetD32Async(address + 4 * half, bits, 1, self.stream)

    def wait(self) -> None:
        """Synchronises with the stream. Raises if a kernel met a bad index."""
        self.resources.driver.cuStreamSynchronize(self.stream)
        faults = self.resources.faults.bytes
        if np.count_nonzero(faults):
            records = faults.view(np.int64).reshape(-1, 2)
            # Checks are numbered in the order of the plan, so the first is the others' cause.
            check = int(np.flatnonzero(records[:, 1])[0])
            index, extent = map(int, records[check])
            faults[:] = 0
            raise self.refusal(check, (index, extent - 1))

    def release_all(self) -> None:
        while self.held:
            self.resources.pool.give(self.held.popitem()[0])

    def _allocate(self, byte_count: int) -> int:
        check_memory(self.bytes_in_use + byte_count, self.memory_limit)
        address = self.resources.pool.take(byte_count)
        self.held[address] = byte_count
        self.bytes_in_use += byte_count
        return address

    def _read(self, address: int, byte_count: int) -> int:
        pinned = self.resources.reading
        self.resources.driver.cuMemcpyDtoHAsync(pinned.address, address, byte_count, self.stream)
        self.wait()
        return int.from_bytes(pinned.bytes[:byte_count].data, "little", signed=True)

    def _launch(self, stage: p.Stage) -> None:
        resources, frame, timed = self.resources, self.frame, self.timings is not None
        key = (stage, timed, *[frame[word] for word in stage.sizes])
        if found := resources.remembered(key):
            graph, arena_bytes = found
            self._reserve(arena_bytes)
        else:
            placed = stage.place(frame)
            self._reserve(placed[1])
            graph = resources.remember(key, stage, frame, placed, timed)
        graph.launch(frame, self.stream)
        if self.timings is not None:
            self.wait()
            self.timings.append(graph.seconds())

    def _reserve(self, arena_bytes: int) -> None:
        check_memory(self.bytes_in_use + arena_bytes, self.memory_limit)
        self.frame[p.ARENA] = self.resources.arena.reserve(arena_bytes)


def require(step: p.Require, frame: p.Frame, refusal: Refusal) -> None:
    if value_of(step.slack, frame) < 0:
        raise refusal(step.check, [value_of(x, frame) for x in step.values])


def check_memory(wanted: int, limit: int | None) -> None:
    if limit is not None and wanted > limit:
        raise InputError(
            f"this run needs at least {wanted:,} bytes, but max_memory_bytes is {limit:,}. "
            "Use smaller inputs, or raise that limit."
        )
