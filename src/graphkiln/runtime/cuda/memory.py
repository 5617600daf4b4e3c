"""A model's memory on the device, and the pinned memory through which arrays reach it."""

import ctypes
from collections import deque

import numpy as np

from graphkiln.runtime.cuda.driver import DeviceMemoryError, Driver
from graphkiln.runtime.cuda.program import aligned
from graphkiln.runtime.feeds import Array

_MOST_IDLE_BLOCKS = 256


def _rounded(byte_count: int) -> int:
    """Rounds up by at most an eighth, so that nearly equal requests can share blocks."""
    step = 1 << max(byte_count.bit_length() - 4, 0)
    return aligned(max(-(-byte_count // step) * step, 1))


class Pool:
    """Blocks of device memory. Released ones go on a free list, since allocating is slow.

    All of a model's work is in one order on the device, so a block can be taken again at once.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._sizes: dict[int, int] = {}
        self._idle: list[int] = []
        self._peak = 0
        # Blocks that were lent to other libraries. Any thread may add to it, even during a run.
        self.returned: deque[int] = deque()

    def take(self, byte_count: int) -> int:
        if self.returned:
            # Their last user may still have work under way, on a stream that is unknown here.
            blocks = [self.returned.popleft() for _ in range(len(self.returned))]
            self._idle += blocks
            self._driver.cuCtxSynchronize()
        size = _rounded(byte_count)
        for position in reversed(range(len(self._idle))):
            if self._sizes[self._idle[position]] == size:
                return self._idle.pop(position)
        idle = sum(self._sizes[x] for x in self._idle)
        self._peak = max(self._peak, sum(self._sizes.values()) - idle + size)
        if idle > self._peak or len(self._idle) > _MOST_IDLE_BLOCKS:
            self._free(self._idle)
        try:
            address = self._allocate(size)
        except DeviceMemoryError:
            self._free(self._idle)
            address = self._allocate(size)
        self._sizes[address] = size
        return address

    def give(self, address: int) -> None:
        self._idle.append(address)

    def discard(self, address: int) -> None:
        self._free([address])

    def size_of(self, address: int) -> int:
        return self._sizes[address]

    def free_idle(self) -> None:
        self._free(self._idle)

    def close(self) -> None:
        self._free(list(self._sizes))

    def _allocate(self, size: int) -> int:
        return allocate(self._driver, size, "this run needs another", "Use smaller inputs")

    def _free(self, blocks: list[int]) -> None:
        self._driver.cuCtxSynchronize()
        while blocks:
            del self._sizes[address := blocks.pop()]
            self._driver.cuMemFree(address)


def allocate(driver: Driver, byte_count: int, needs: str, way_out: str) -> int:
    try:
        return int(driver.cuMemAlloc(min(max(byte_count, 1), 2**62)))
    except DeviceMemoryError:
        free, total = driver.cuMemGetInfo()
        raise DeviceMemoryError(
            f"the GPU has too little memory: {needs} {byte_count:,} bytes, and {free:,} of its "
            f"{total:,} are free. {way_out}, or free some."
        ) from None


class Growing:
    """One block that keeps its address until more is asked of it. Its contents are then lost."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._address, self._size = pool, 0, -1

    def reserve(self, byte_count: int) -> int:
        if byte_count > self._size:
            self.close()
            self._address = self._pool.take(byte_count)
            self._size = self._pool.size_of(self._address)
        return self._address

    def close(self) -> None:
        address, self._address, self._size = self._address, 0, -1
        if address:
            self._pool.discard(address)


class Pinned:
    """Page-locked host memory. With unified addressing, kernels can use its address too."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.address = driver, 0
        self.bytes: Array = np.empty(0, np.uint8)

    def reserve(self, byte_count: int) -> None:
        """The caller must make sure that the device is not using the memory."""
        if byte_count > self.bytes.size:
            self.close()
            size, mapped = _rounded(byte_count), self._driver.types.CU_MEMHOSTALLOC_DEVICEMAP
            try:
                self.address = int(self._driver.cuMemHostAlloc(size, mapped))
            except DeviceMemoryError:
                raise DeviceMemoryError(
                    f"the system refuses {size:,} bytes of pinned memory, through which inputs "
                    "and outputs reach the GPU. Use smaller inputs, or pass device tensors."
                ) from None
            self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def close(self) -> None:
        address, self.address, self.bytes = self.address, 0, np.empty(0, np.uint8)
        if address:
            self._driver.cuMemFreeHost(address)
