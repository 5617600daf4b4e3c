"""What a model keeps on a GPU between runs."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.errors import TargetError
from graphkiln.runtime.cuda.driver import Context, Device
from graphkiln.runtime.cuda.graphs import Graph, Loaded
from graphkiln.runtime.cuda.memory import Growing, Pinned, Pool, allocate
from graphkiln.runtime.cuda.program import FAULT_BYTES, Frame, Function, Program, Stage, stages_of
from graphkiln.runtime.format.container import KilnFile

# For each stage, so the memory of a model's graphs is bounded by its number of kernels.
_REMEMBERED_GRAPHS = 32
# A kernel may have more dynamic shared memory only after asking for it.
_SHARED_BYTES_BY_DEFAULT = 48 * 1024


class DeviceHeap:
    """The context and the pool. They last until the model and all its outputs are gone."""

    def __init__(self, device: Device) -> None:
        self.context = Context(device)
        self.pool = Pool(device.driver)
        weakref.finalize(self, _let_go, self.context, self.pool).atexit = False


def _let_go(context: Context, pool: Pool) -> None:
    # After a fork, or a fault in another library's kernel, nothing can be freed.
    with contextlib.suppress(TargetError):
        with context:
            pool.close()
        context.release()


class Resources:
    """Code, weights, the arena and the graphs. The context must be current in every method."""

    def __init__(self, heap: DeviceHeap) -> None:
        self.heap, self.pool, self.driver = heap, heap.pool, heap.context.driver
        self.arena, self.device_staging = Growing(self.pool), Growing(self.pool)
        self.staging, self.faults, self.reading = (Pinned(self.driver) for _ in range(3))
        self._functions: list[Loaded] = []
        self._graphs: OrderedDict[tuple[Any, ...], tuple[Graph, int]] = OrderedDict()
        self._undo = contextlib.ExitStack()

    def load(self, file: KilnFile, program: Program, cubins: Sequence[bytes], checks: int) -> None:
        driver, types, undo = self.driver, self.driver.types, self._undo
        self._most_graphs = _REMEMBERED_GRAPHS * max(
            len(list(stages_of(case.steps))) for case in program.cases
        )
        self._starts_early = program.starts_early and driver.has_edge_data
        self.stream = driver.cuStreamCreate(int(types.CUstream_flags.CU_STREAM_NON_BLOCKING))
        undo.callback(driver.cuStreamDestroy, self.stream)
        self.finished, self.produced = self._new_event(), self._new_event()
        self._functions += map(self._load_function, program.functions, cubins)
        size = file.weight_bytes
        self.weights = allocate(driver, size, "the model's weights need", "Use a larger one")
        undo.callback(driver.cuMemFree, self.weights)
        place = self.weights
        for chunk in filter(len, file.weight_chunks()):
            driver.cuMemcpyHtoD(place, np.frombuffer(chunk, np.uint8).ctypes.data, len(chunk))
            place += len(chunk)
        self.seed, self.run_number = self.pool.take(8), self.pool.take(8)
        self.reading.reserve(8)
        self.faults.reserve(max(checks, 1) * FAULT_BYTES)
        self.faults.bytes[:] = 0
        # A copy from pageable memory may return early, and no other stream waits for it.
        driver.cuCtxSynchronize()

    def _new_event(self) -> Any:
        untimed = self.driver.types.CUevent_flags.CU_EVENT_DISABLE_TIMING
        event = self.driver.cuEventCreate(int(untimed))
        self._undo.callback(self.driver.cuEventDestroy, event)
        return event

    def _load_function(self, function: Function, cubin: bytes) -> Loaded:
        driver = self.driver
        module = driver.cuModuleLoadData(cubin)
        self._undo.callback(driver.cuModuleUnload, module)
        handle = driver.cuModuleGetFunction(module, function.name.encode())
        if function.shared_bytes > _SHARED_BYTES_BY_DEFAULT:
            most = driver.types.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.cuFuncSetAttribute(handle, most, function.shared_bytes)
        return Loaded(function, handle)

    def remembered(self, key: tuple[Any, ...]) -> tuple[Graph, int] | None:
        """A stage's graph and the bytes of its arena."""
        if (found := self._graphs.get(key)) is not None:
            self._graphs.move_to_end(key)
        return found

    def remember(
        self,
        key: tuple[Any, ...],
        stage: Stage,
        frame: Frame,
        placed: tuple[Sequence[int], int],
        timed: bool,
    ) -> Graph:
        if len(self._graphs) >= self._most_graphs:
            self._graphs.popitem(last=False)[1][0].close()
        early = self._starts_early and not timed
        graph = Graph(self.driver, self._functions, stage, frame, placed[0], timed, early)
        self._graphs[key] = graph, placed[1]
        return graph

    def close(self) -> None:
        """Frees all but the outputs that the caller still holds. It makes the context current."""
        with contextlib.suppress(TargetError), self.heap.context:
            self.driver.cuCtxSynchronize()
            while self._graphs:
                self._graphs.popitem()[1][0].close()
            on_device = self.arena, self.device_staging
            for memory in (*on_device, self.staging, self.faults, self.reading):
                memory.close()
            self.pool.free_idle()
            self._undo.close()
