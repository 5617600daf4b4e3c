"""Measures a model at many batch sizes: which sizes, their memory, and their times in turns."""

import bisect
import copy
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphkiln.errors import InputError
from graphkiln.measurement.timing import interleave, time_call
from graphkiln.profiling.runs import Figures
from graphkiln.runtime import Model
from graphkiln.runtime.cpu.engine import CpuEngine, MemoryRefusedError
from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.feeds import Array, in_order
from graphkiln.runtime.model import engine_of

Feeds = Mapping[str, Array]

_LEAST_ROUNDS = 9
_ENOUGH_ROUNDS = 20
_ENOUGH_RUNS = 200
# In its turn, a size runs for about this long. A shorter run is warmed up first.
_TURN_SECONDS = 0.02
_MOST_RUNS_IN_A_TURN = 4
_ROUND_SECONDS = 0.12
_MOST_TURNS = 4
_LAST_HALFWAY = 192


def sizes_to_try(most: int) -> Iterator[int]:
    """Each power of two, its neighbours, the size halfway to the next, and `most` itself."""
    powers = [1 << k for k in range(most.bit_length() + 1)]
    halfway = (3 * x for x in powers if 3 * x <= _LAST_HALFWAY)
    near = {most, *halfway, *(x + step for x in powers for step in (-1, 0, 1))}
    return (size for size in sorted(near) if 1 <= size <= most)


def memory_of_a_run(model: Model, feeds: Feeds, seed: int) -> int:
    """The least `max_memory_bytes` under which it runs, to within 1%.

    The allocator says what it was asked for when it refuses, so the limit need only follow that.
    """
    own, values = engine_of(model), in_order(feeds, model.inputs)
    if isinstance(own, GpuEngine):
        return _memory_on_a_gpu(copy.copy(own), values, seed)
    assert isinstance(own, CpuEngine)
    engine = copy.copy(own)
    engine.memory_limit = 0
    while True:
        try:
            engine.run(values, seed=seed)
        except MemoryRefusedError as refusal:
            if not engine.memory_limit < refusal.wanted <= own.memory_limit:
                raise
            engine.memory_limit = max(refusal.wanted, engine.memory_limit * 101 // 100)
        else:
            return engine.memory_limit


def _memory_on_a_gpu(engine: GpuEngine, values: Sequence[Array], seed: int) -> int:
    """By bisection, among limits that are half a percent apart."""

    def fits(limit: int) -> bool:
        engine.memory_limit = limit
        try:
            engine.run(values, seed=seed)
        except InputError:
            return False
        return True

    limits = np.geomspace(1, 2**42, 6000).astype(np.int64).tolist()
    return int(limits[bisect.bisect_left(limits, True, key=fits)])


@dataclass(frozen=True)
class Samples:
    """The seconds of each run of one size, and the median of each round's."""

    runs: Figures
    rounds: Figures


def time_sizes(
    model: Model,
    feeds: Mapping[int, Feeds],
    seed: int,
    seconds: float,
    tick: Callable[[int, int], None],
) -> dict[int, Samples]:
    """Every round has every size, in a new random order. `tick` gets each round and size."""
    shuffler, run_counts, rounds_begun = random.Random(seed), Counter[int](), 0
    guesses = {x: time_call(model.run, feeds[x], seed=seed) for x in sorted(feeds, reverse=True)}

    def take_turn(size: int, turn: int) -> list[float]:
        # The advice mostly depends on the small sizes, so only those take several turns a round.
        if turn >= max(int(_ROUND_SECONDS / guesses[size]), 1):
            return []
        tick(rounds_begun, size)
        count = min(int(_TURN_SECONDS / guesses[size]), _MOST_RUNS_IN_A_TURN)
        times = [time_call(model.run, feeds[size], seed=seed) for _ in range(count + 1)]
        guesses[size] = min(times)
        run_counts[size] += max(count, 1)
        return times[-max(count, 1) :]

    def shuffled(turns: Sequence[tuple[int, int]], done: int) -> list[tuple[int, int]]:
        nonlocal rounds_begun
        rounds_begun = done + 1
        return shuffler.sample(turns, len(turns))

    results = interleave(
        {(size, k): partial(take_turn, size, k) for size in feeds for k in range(_MOST_TURNS)},
        _LEAST_ROUNDS,
        seconds=seconds,
        is_enough=lambda done: done >= _ENOUGH_ROUNDS and min(run_counts.values()) >= _ENOUGH_RUNS,
        order=shuffled,
    )

    def samples(size: int) -> Samples:
        turns = (results[size, k] for k in range(_MOST_TURNS))
        rounds = [np.concatenate(each) for each in zip(*turns, strict=True)]
        return Samples(np.concatenate(rounds), np.array([np.median(x) for x in rounds]))

    return {size: samples(size) for size in feeds}
