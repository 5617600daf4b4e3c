"""Triton sources in, cubins out.

Triton runs in worker processes: they use every core, and keep its LLVM out of the user's process.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from graphkiln.backends.cpu.cache import Cache, key_of
from graphkiln.backends.cuda.template import refusal
from graphkiln.errors import TargetError
from graphkiln.runtime.cuda.program import Function
from graphkiln.targets import Gpu, usable_cores

_HERE = Path(__file__).parent
# How a cubin is launched is Triton's private matter. Each CUDA build of PyTorch pins one version.
_TRITONS = ("3.6", "3.7", "3.8", "3.9")
# Starting a worker takes about as long as compiling this many small kernels.
_KERNELS_FOR_A_WORKER = 4


@dataclass(frozen=True)
class Source:
    """A module with one kernel. `types` are those of its parameters, as Triton spells them."""

    name: str
    text: str
    types: tuple[str, ...]
    warps: int
    stages: int
    nodes: tuple[str, ...] = field(compare=False)


def triton_version() -> str:
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version is None or ".".join(version.split(".")[:2]) not in _TRITONS:
        found = f"{version} is installed" if version else "it is not installed"
        raise TargetError(
            f"compiling for a GPU needs Triton {_TRITONS[0]} to {_TRITONS[-1]}, but {found}. "
            "Install graphkiln[cuda]."
        )
    return version


def build_cubins(
    sources: Sequence[Source], gpu: Gpu, progress: Callable[[int, int], None]
) -> list[tuple[Function, bytes]]:
    cache = Cache(Cache.default().folder.with_name("cuda"))
    tools = [(_HERE / name).read_bytes() for name in ("library.py", "worker.py")]
    common = key_of(triton_version(), gpu.name, str(gpu.shared_bytes), *tools)
    keys = {x: key_of(common, x.text, repr((x.types, x.warps, x.stages))) for x in sources}
    built = {source: entry for source, key in keys.items() if (entry := cache.get(key))}
    waiting: SimpleQueue[Source] = SimpleQueue()
    for source in sorted(keys.keys() - built.keys(), key=lambda x: (-x.stages, x.name)):
        waiting.put(source)

    def serve(folder: Path) -> None:
        with _Worker(folder, gpu) as worker:
            while source := _next(waiting):
                built[source] = worker.compile(source)
                cache.put(keys[source], built[source])
                progress(len(built), len(keys))

    if count := min(usable_cores(), -(-waiting.qsize() // _KERNELS_FOR_A_WORKER)):
        with cache.workspace() as folder, ThreadPoolExecutor(count) as pool:
            try:
                list(pool.map(serve, [folder] * count))
            finally:
                while _next(waiting):
                    pass
    return [_described(source, built[source], gpu) for source in sources]


def _next(waiting: SimpleQueue[Source]) -> Source | None:
    try:
        return waiting.get_nowait()
    except Empty:
        return None


def _described(source: Source, entry: bytes, gpu: Gpu) -> tuple[Function, bytes]:
    facts, _, cubin = entry.partition(b"\n")
    function = Function(source.name, **json.loads(facts))
    if function.shared_bytes > gpu.shared_bytes:
        needs = f"it needs {function.shared_bytes:,} bytes of shared memory"
        raise refusal(source.nodes, f"{needs}, and {gpu.name} has {gpu.shared_bytes:,}.")
    return function, cubin


class _Worker:
    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder, self._gpu = folder, gpu

    def __enter__(self) -> "_Worker":
        # Triton's variables could swap the compiler for the interpreter, or change the code.
        environment = {k: x for k, x in os.environ.items() if not k.startswith("TRITON_")}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(self._folder)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphkiln.backends.cuda.worker", str(self._folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            errors="replace",
        )
        return self

    def __exit__(self, *details: object) -> None:
        self._process.kill()
        self._process.communicate()

    def compile(self, source: Source) -> bytes:
        """A line of facts in JSON, and then the cubin."""
        process, path = self._process, self._folder / f"{source.name}.py"
        assert process.stdout is not None
        path.write_text(source.text)
        limits = self._gpu.capability, self._gpu.shared_bytes
        job = [source.name, source.types, source.warps, source.stages, *limits]
        print(json.dumps(job), file=process.stdin, flush=True)
        report = []
        for line in process.stdout:
            if line.strip() == source.name:
                return path.with_suffix(".built").read_bytes()
            report.append(line)
        raise refusal(source.nodes, f"Triton cannot compile it.\n{''.join(report[-30:])}")
