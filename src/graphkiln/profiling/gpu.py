"""What the profiler reads of a model on a GPU: its launches, its device and its arena."""

from collections.abc import Iterator, Mapping, Set

from graphkiln.profiling.rooflines.work import Buffer
from graphkiln.runtime.cuda import program
from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.format.formulas import evaluate


def _stages(engine: GpuEngine) -> Iterator[program.Stage]:
    return (stage for case in engine.program.cases for stage in program.stages_of(case.steps))


def function_names(engine: GpuEngine) -> dict[int, list[str]]:
    """Of each kernel's launches. A split sum has two."""
    names: dict[int, list[str]] = {}
    for launch in (x for stage in _stages(engine) for x in stage.launches):
        names.setdefault(launch.kernel, []).append(engine.program.functions[launch.function].name)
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
