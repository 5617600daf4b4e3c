"""Batch inference with Ray Data."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.errors import InputError, OptionError
from graphkiln.runtime import Model
from graphkiln.runtime.feeds import Array
from graphkiln.runtime.format.container import KilnFile

try:
    import ray
except ImportError as error:
    raise OptionError("graphkiln.ray needs Ray. Run: pip install 'graphkiln[ray]'") from error

__all__ = ["Predictor", "ship"]


def ship(path: str | os.PathLike[str]) -> Any:
    """Put a .kiln file into Ray's object store, from which each node fetches it once."""
    return ray.put(bytes(KilnFile.open(path).data))


class Predictor:
    """For `map_batches`, with what `ship` gave as its one argument. Each actor loads the model
    once, as `self.model`, and runs it on the CPUs that the actor has."""

    def __init__(self, shipped: Any) -> None:
        data = ray.get(shipped) if isinstance(shipped, ray.ObjectRef) else shipped
        if not isinstance(data, bytes):
            raise InputError(f"expected what `graphkiln.ray.ship` gives, but got {data!r:.60}.")
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        self.model = Model(KilnFile.from_bytes(data), threads=max(int(cpus), 1))

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """The columns that are named as inputs are replaced by the outputs. Others pass through."""
        names = {spec.name for spec in self.model.inputs}
        outputs = self.model.run({name: _dense(name, batch[name]) for name in names & {*batch}})
        return {name: x for name, x in batch.items() if name not in names} | outputs


def _dense(name: str, column: Array) -> Array:
    """Ray gives a column of lists, as Parquet files have them, as an array of arrays."""
    if np.asarray(column).dtype != object:
        return column
    try:
        return np.array(_nested(column))
    except ValueError:
        raise InputError(f"the rows of column {name!r} differ in shape. Pad them.") from None


def _nested(value: Any) -> Any:
    is_list = isinstance(value, np.ndarray) and value.dtype == object
    return [_nested(x) for x in value] if is_list else value
