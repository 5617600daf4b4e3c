"""A compiled model, as its user holds it."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from graphkiln.errors import InputError, TargetError
from graphkiln.host import usable_cores, usable_memory
from graphkiln.runtime.container import KilnFile
from graphkiln.runtime.engine import Engine
from graphkiln.runtime.feeds import Array, listing, wrong_names
from graphkiln.runtime.guard import choose_variant, waste
from graphkiln.runtime.manifest import TensorSpec
from graphkiln.runtime.summary import summarize
from graphkiln.targets import CUDA

if TYPE_CHECKING:
    from graphkiln.runtime.cuda.engine import GpuEngine


class Model:
    """Native code for one model. Any number of threads may run it at once.

    A model that was compiled for another machine can be saved and summarised, but not run.
    """

    def __init__(
        self, file: KilnFile, *, threads: int | None = None, max_memory_bytes: int | None = None
    ) -> None:
        self._manifest = file.manifest
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        self._limits = threads, max_memory_bytes
        self._file: KilnFile | None = file
        self._engine: Engine | GpuEngine | None = None
        self._is_for_gpu = file.manifest.variants[0].arch == CUDA
        try:
            if self._is_for_gpu:
                from graphkiln.runtime.cuda import engine

                self._engine = engine.GpuEngine(file, max_memory_bytes)
                self._variant = self._engine.position
                return
            self._variant = choose_variant(file)
        except TargetError as error:
            self._variant, self._obstacle = 0, str(error)
            return
        if max_memory_bytes is None:
            max_memory_bytes = usable_memory()
        self._engine = Engine(
            file, self._variant, threads or usable_cores(), min(max_memory_bytes, 2**62)
        )
        self._file = self._engine.file

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The source model's metadata."""
        return dict(self._manifest.metadata)

    @property
    def target(self) -> str:
        """The target whose code was chosen for this machine, or else the first."""
        return self._manifest.variants[self._variant].target

    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        out: Mapping[str, Array] | None = None,
        seed: int | None = None,
    ) -> dict[str, Array]:
        """Runs the model, and returns its outputs by name, in the graph's order.

        Args:
            feeds: Each input by name: an array, a list, a number or anything with DLPack. Floats
                round to the input's float type and integers convert with a range check, but a
                float does not become an integer. If a GPU model gets a tensor on its device,
                the outputs stay there too, and offer DLPack.
            out: Arrays of the caller's to write some of the outputs into. The others are new
                arrays, which no later run touches.
            seed: Makes random operators repeatable. Without it they draw afresh.
        """
        engine = self._engine or self._ready()
        outputs = engine.run(self._in_order(feeds), out, seed)
        # Giving zip a keyword would add a tenth to the time of a small model's call.
        return dict(zip(self._output_names, outputs))  # noqa: B905

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs by position. One output comes back bare, several as a tuple."""
        engine = self._engine or self._ready()
        if len(inputs) != len(self._input_names):
            raise InputError(
                f"the model takes {len(self._input_names)} input(s), but got {len(inputs)}. "
                f"{listing('input', self._input_names)}"
            )
        outputs = engine.run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def summary(self) -> dict[str, Any]:
        """What `graphkiln inspect --json` prints."""
        return summarize(self._open_file(), self._variant)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .kiln file. It appears whole or not at all, so it may replace one in use."""
        self._open_file().save(path)

    def close(self) -> None:
        """Frees the code and the memory, as soon as the runs in progress have ended."""
        self._file = None
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (bytes(self._open_file().data), *self._limits)

    def __repr__(self) -> str:
        return f"<graphkiln.Model {self._input_names} -> {self._output_names} for {self.target}>"

    def _in_order(self, feeds: Mapping[str, Any]) -> list[Any]:
        if type(feeds) is dict or isinstance(feeds, Mapping):
            values = [feeds[name] for name in self._input_names if name in feeds]
            if len(values) == len(self._input_names) == len(feeds):
                return values
            # TensorFlow calls a node's first output both "name" and "name:0".
            bare = {str(name).removesuffix(":0"): value for name, value in feeds.items()}
            names = [name.removesuffix(":0") for name in self._input_names]
            if len(feeds) == len(bare) == len(names) and bare.keys() == set(names):
                return [bare[name] for name in names]
        raise wrong_names(feeds, self.inputs)

    def _open_file(self) -> KilnFile:
        if (file := self._file) is None:
            raise InputError("the model is closed. Load or compile it again.")
        return file

    def _runnable(self) -> Engine:
        if not isinstance(engine := self._ready(), Engine):
            raise TargetError(f"this works only on CPU models, but the model is for {self.target}.")
        return engine

    def _ready(self) -> "Engine | GpuEngine":
        engine = self._engine
        self._open_file()
        if engine is None:
            raise TargetError(self._obstacle)
        return engine


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, max_memory_bytes: int | None = None
) -> Model:
    """Verifies a .kiln file and loads the best of its targets that this machine can run."""
    file = KilnFile.open(path)
    model = Model(file, threads=threads, max_memory_bytes=max_memory_bytes)
    model._ready()
    if not model._is_for_gpu and (message := waste(file, model._variant)):
        # The frame above is that of `graphkiln.load`.
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return model


def _unpickle(data: bytes, threads: int | None, max_memory_bytes: int | None) -> Model:
    return Model(KilnFile.from_bytes(data), threads=threads, max_memory_bytes=max_memory_bytes)
