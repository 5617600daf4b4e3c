"""A GPU's counters, from Nsight Compute, which runs the model again in a process of its own."""

import csv
import math
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphkiln.cache import Cache
from graphkiln.errors import TargetError
from graphkiln.profiling import gpu
from graphkiln.profiling.counters.source import CounterSource
from graphkiln.profiling.counters.table import METRICS, counters_in
from graphkiln.profiling.runs import Figures, Run
from graphkiln.runtime.cuda.engine import GpuEngine

_DURATION = "gpu__time_duration.sum"
_MISSING = (
    "a GPU's counters need Nsight Compute, and `ncu` is not on the PATH. It comes with the CUDA "
    "toolkit, usually in /usr/local/cuda/bin."
)
_FORBIDDEN = (
    "the GPU's counters are forbidden (ERR_NVGPUCTRPERM). Profile as root, or load the driver with "
    "NVreg_RestrictProfilingToAdminUsers=0."
)
# Timed graphs are chains, so the launches come in the order of those that were timed here.
_REPLAY = """\
import pathlib, pickle, graphkiln
from graphkiln.runtime.model import engine_of
values, seed = pickle.loads(pathlib.Path("job").read_bytes())
engine_of(graphkiln.load("model.kiln")).run(values, seed=seed, timings=[])
"""


def ncu_source() -> CounterSource:
    names = [name for metric in METRICS.values() for name in counters_in(metric.cuda or "")]
    if shutil.which("ncu") is None:
        return CounterSource(
            "Nsight Compute", "measured", {}, _count, dict.fromkeys(names, _MISSING)
        )
    return CounterSource("Nsight Compute", "measured", dict(zip(names, names, strict=True)), _count)


def _count(run: Run, names: Sequence[str]) -> dict[str, Figures]:
    assert isinstance(run.engine, GpuEngine)
    events, functions = run.first.events, gpu.function_names(run.engine)
    rows = _report(run, run.engine.ordinal, [*names, _DURATION]) if len(events) else []
    expected = [name for kernel in run.kernels.tolist() for name in functions[kernel]]
    if [row["Kernel Name"] for row in rows] != expected:
        raise TargetError(
            f"Nsight Compute's {len(rows)} launches are not the model's {len(expected)}, so its "
            "counts cannot be given to kernels. If a size from data is 0, give other inputs."
        )

    def counter(name: str) -> Figures:
        """The counts of a kernel's two launches add up, and their rates are weighed by time."""
        values = _column(rows, name)
        if name.endswith(".sum"):
            return run.by_launch(events, values)
        times = _column(rows, _DURATION)
        return run.by_launch(events, values * times) / run.by_launch(events, times)

    return {name: counter(name) for name in names}


def _column(rows: Sequence[dict[str, str]], name: str) -> Figures:
    def number(text: str) -> float:
        return math.nan if text == "n/a" else float(text.replace(",", ""))

    return np.array([number(row.get(name, "n/a")) for row in rows], np.float64)


def _report(run: Run, ordinal: int, names: Sequence[str]) -> list[dict[str, str]]:
    """A row for each launch."""
    flags = "--config-file off --graph-profiling node --clock-control none --csv --page raw"
    command = ["ncu", *flags.split(), "--print-units", "base", "--metrics", ",".join(names)]
    command += [sys.executable, "-P", "-c", _REPLAY]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[ordinal] if visible else str(ordinal),
        "LC_ALL": "C",
        "PYTHONPATH": os.pathsep.join(str(Path(x).absolute()) for x in sys.path),
    }
    with Cache.default().workspace() as folder:
        run.file.save(folder / "model.kiln")
        (folder / "job").write_bytes(pickle.dumps((run.values, run.seed)))
        result = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    lines = result.stdout.splitlines()
    if "ERR_NVGPUCTRPERM" in result.stdout + result.stderr:
        raise TargetError(_FORBIDDEN)
    if (errors := [x for x in lines if x.startswith("==ERROR==")]) or result.returncode:
        report = "\n".join([*errors[:10], *result.stderr.splitlines()[-10:]])
        raise TargetError(f"cannot count: 'ncu' ended with status {result.returncode}.\n{report}")
    # The row under the header has the units.
    return list(csv.DictReader(x for x in lines if x.startswith('"')))[1:]
