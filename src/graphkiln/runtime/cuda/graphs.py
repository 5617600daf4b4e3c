"""A stage at some sizes, as a CUDA graph whose edges are the plan's dependencies."""

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.errors import InputError
from graphkiln.runtime.cuda.driver import Driver
from graphkiln.runtime.cuda.program import Frame, Function, Launch, Stage, value_of

# Triton ends every signature with the addresses of two scratch areas, which no kernel here uses.
_HIDDEN_PARAMETERS = 2
_MOST_PROGRAMS = 2**31 - 1


@dataclass(frozen=True)
class Loaded:
    function: Function
    handle: Any


class _Node:
    """A launch and its parameters, each of which is 64 bits wide."""

    def __init__(
        self, driver: Driver, loaded: Loaded, programs: int, values: Sequence[int]
    ) -> None:
        count = len(values) + _HIDDEN_PARAMETERS
        self.values = (ctypes.c_int64 * count)(*values)
        first = ctypes.addressof(self.values)
        self._addresses = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.handle: Any = None
        self.settings = settings = driver.types.CUDA_KERNEL_NODE_PARAMS()
        settings.func = loaded.handle
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = programs, 1, 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = loaded.function.threads, 1, 1
        settings.sharedMemBytes = loaded.function.shared_bytes
        settings.kernelParams = ctypes.addressof(self._addresses)


class Graph:
    """When a buffer has moved since the last launch, only the nodes that use it are changed.

    A `timed` graph runs its kernels one at a time, with an event between each two. In an `early`
    one, a kernel that follows just one other starts while that still runs, and waits on the device.
    """

    def __init__(
        self,
        driver: Driver,
        functions: Sequence[Loaded],
        stage: Stage,
        frame: Frame,
        starts: Sequence[int],
        timed: bool,
        early: bool,
    ) -> None:
        self._driver, self._stage = driver, stage
        # For each word, the parameters that are an offset from the address in it.
        self._uses: dict[str, list[tuple[_Node, int, int]]] = defaultdict(list)
        self._events: list[Any] = []
        self._executable = None
        self._graph = driver.cuGraphCreate(0)
        try:
            nodes: list[Any] = []
            last = self._mark([]) if timed else None
            is_kernel = [value_of(launch.programs, frame) > 0 for launch in stage.launches]
            for position, launch in enumerate(stage.launches):
                after = [last] if timed else [nodes[k] for k in launch.after]
                loaded, pair = functions[launch.function], (*launch.after, position)
                if early and len(after) == 1 and all(is_kernel[k] for k in pair):
                    nodes.append(self._add(launch, loaded, [], frame, starts))
                    driver.add_early_edge(self._graph, after[0], nodes[-1])
                else:
                    nodes.append(self._add(launch, loaded, after, frame, starts))
                last = self._mark(nodes[-1:]) if timed else None
            self._executable = driver.cuGraphInstantiate(self._graph, 0)
        except BaseException:
            self.close()
            raise
        self._bases = {word: frame[word] for word in self._uses}

    def launch(self, frame: Frame, stream: Any) -> None:
        if moved := [word for word, base in self._bases.items() if frame[word] != base]:
            self._follow(moved, frame)
        self._driver.cuGraphLaunch(self._executable, stream)

    def seconds(self) -> list[tuple[int, float]]:
        """Each launch's kernel and its time, once a timed graph has finished."""
        pairs = zip(self._stage.launches, itertools.pairwise(self._events), strict=True)
        return [(x.kernel, self._driver.cuEventElapsedTime(*ends) / 1e3) for x, ends in pairs]

    def close(self) -> None:
        """Safe while a launch is in progress: the driver lets it finish."""
        if self._executable is not None:
            self._driver.cuGraphExecDestroy(self._executable)
        self._driver.cuGraphDestroy(self._graph)
        for event in self._events:
            self._driver.cuEventDestroy(event)

    def _add(
        self,
        launch: Launch,
        loaded: Loaded,
        after: Sequence[Any],
        frame: Frame,
        starts: Sequence[int],
    ) -> Any:
        driver, programs = self._driver, value_of(launch.programs, frame)
        if programs <= 0:
            return driver.cuGraphAddEmptyNode(self._graph, after, len(after))
        if programs > _MOST_PROGRAMS:
            raise InputError(
                f"this run needs {programs:,} blocks of threads in one kernel, which no GPU can "
                "launch. Use smaller inputs."
            )
        offsets = [x.offset + (0 if x.slot is None else starts[x.slot]) for x in launch.pointers]
        values = [frame[x.word] + n for x, n in zip(launch.pointers, offsets, strict=True)]
        node = _Node(driver, loaded, programs, values + [value_of(x, frame) for x in launch.sizes])
        for position, (pointer, offset) in enumerate(zip(launch.pointers, offsets, strict=True)):
            self._uses[pointer.word].append((node, position, offset))
        node.handle = driver.cuGraphAddKernelNode(self._graph, after, len(after), node.settings)
        return node.handle

    def _mark(self, after: Sequence[Any]) -> Any:
        self._events.append(event := self._driver.cuEventCreate(0))
        return self._driver.cuGraphAddEventRecordNode(self._graph, after, len(after), event)

    def _follow(self, moved: Sequence[str], frame: Frame) -> None:
        changed: dict[_Node, None] = {}
        for word in moved:
            # Should this be interrupted, the next launch does all of it again.
            self._bases[word] = -1
            for node, position, offset in self._uses[word]:
                node.values[position] = frame[word] + offset
                changed[node] = None
        for node in changed:
            self._driver.cuGraphExecKernelNodeSetParams(
                self._executable, node.handle, node.settings
            )
        self._bases.update((word, frame[word]) for word in moved)
