"""Moves the big constants that passes computed into a temporary file.

Weights from the source are mapped from their file already. Rescaled, merged and widened ones would
stay in memory beside their packed copies, whereas mapped pages can be dropped and read again.
"""

import gc
import mmap
import tempfile
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.ir.eval.grid import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import Constant
from graphkiln.ir.tensor import Tensor

_SMALLEST_ARRAY = 2**16
# Less than this in all is not worth the writing.
_SMALLEST_TOTAL = 2**28


def spill_constants(graph: Graph, least_bytes: int = _SMALLEST_TOTAL) -> None:
    owners: dict[int, Array] = {}
    views: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in dict.fromkeys(x for part in graph.nested() for x in part.tensors()):
        owner = _owner(tensor.value)
        if owner is not None and owner.nbytes >= _SMALLEST_ARRAY:
            owners[id(owner)] = owner
            views[id(owner)].append(tensor)
    if not owners or sum(owner.nbytes for owner in owners.values()) < least_bytes:
        return
    # The file has no name, and only its owner could read it. Without room on disk, the constants
    # serve just as well where they are.
    with suppress(OSError), tempfile.TemporaryFile() as file:
        starts = {}
        for key, owner in owners.items():
            starts[key] = file.tell()
            file.write(owner.ravel("K").view(np.uint8).data)
            file.write(bytes(-owner.nbytes % mmap.PAGESIZE))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for key, tensors in views.items():
            for tensor in tensors:
                _move(tensor, mapped, starts[key] - owners[key].ctypes.data)
    # Tensors that passes left behind lie in cycles, and share the old arrays.
    gc.collect()


def _owner(array: Any) -> Array | None:
    """The array that allocated a view's memory, unless that is a file's or another object's."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array if isinstance(array, np.ndarray) and array.flags.owndata else None


def _move(tensor: Tensor, mapped: mmap.mmap, shift: int) -> None:
    old = tensor.value
    assert old is not None
    offset = old.ctypes.data + shift
    tensor.op = Constant(np.ndarray(old.shape, old.dtype, mapped, offset, old.strides))
