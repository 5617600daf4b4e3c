"""What the profiler reads of a model on a GPU: its launches, its device and its arena."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.profiling.work import Buffer
from graphkiln.runtime.cuda import program
from graphkiln.runtime.cuda.driver import Context
from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.engine import Engine
from graphkiln.runtime.formulas import evaluate


def context_of(engine: GpuEngine) -> Context:
    return engine._holdings.context


def workers_of(engine: Engine | GpuEngine) -> int:
    """What the tiles are shared among: threads, or multiprocessors."""
    if isinstance(engine, Engine):
        return engine.threads
    return context_of(engine).device.describe().multiprocessors


def record(
    engine: GpuEngine, empty: Set[int], values: Sequence[Any], seed: int
) -> NDArray[np.int64]:
    """As the CPU's recorder, with a row for each launch in order, but for the `empty` kernels'."""
    stages: list[list[tuple[int, float]]] = []
    engine.run(values, seed=seed, timings=stages)
    rows, clock = [], 0
    for stage, launches in enumerate(stages):
        for kernel, seconds in launches:
            if kernel not in empty:
                rows.append((kernel, stage, 0, 0, clock, clock := clock + round(seconds * 1e9)))
    return np.array(rows, np.int64).reshape(-1, 6)


def _stages(engine: GpuEngine) -> Iterator[program.Stage]:
    return (stage for case in engine._program.cases for stage in program.stages_of(case.steps))


def function_names(engine: GpuEngine) -> dict[int, list[str]]:
    """Of each kernel's launches. A split sum has two."""
    names: dict[int, list[str]] = {}
    for launch in (x for stage in _stages(engine) for x in stage.launches):
        names.setdefault(launch.kernel, []).append(engine._program.functions[launch.function].name)
    return names


def buffers_of(engine: GpuEngine, sizes: Mapping[str, int], launched: Set[int]) -> Iterator[Buffer]:
    """`sizes` are in the manifest's order. A stage whose sizes depend on data is left out."""
    frame = {program.size_word(k): size for k, size in enumerate(sizes.values())}
    for stage in _stages(engine):
        counts = [x for slot in stage.slots if (x := evaluate(slot.bytes, frame)) is not None]
        if len(counts) < len(stage.slots):
            continue
        users: dict[int, list[int]] = {}
        for launch in (x for x in stage.launches if x.kernel in launched):
            for slot in (x.slot for x in launch.pointers if x.slot is not None):
                users.setdefault(slot, []).append(launch.kernel)
        starts = stage.place(frame)[0]
        yield from (Buffer(starts[k], counts[k], x[0], x[-1]) for k, x in users.items())
