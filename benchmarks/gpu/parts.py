"""Runs the tests, or cases of the suite, in processes of their own."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gpu import results, turns
from benchmarks.suite import CASES

ROOT = Path(__file__).parents[2]
TESTS = ("tests/backends/cuda", "tests/runtime/cuda", "tests/adapters/test_gpu.py")


def run_tests(jobs: int) -> bool:
    """The tests that otherwise run on the stand-in for the driver, on the GPU itself."""
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses", str(jobs), *TESTS]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"TEST_GPU": "1"}).returncode == 0


def run_case(case: str, batch: int, folder: Path) -> bool:
    with turns.sharing(folder / "lock") as be_alone, tempfile.TemporaryDirectory() as scratch:
        import torch

        from benchmarks.gpu import cases
        from benchmarks.gpu.measure import Trial

        machine = {x: importlib.metadata.version(x) for x in ("torch", "triton", "cuda-bindings")}
        feeds = CASES[case].feeds(batch)
        module = cases.module_of(case, feeds)
        trial = Trial(module, feeds, cases.export, Path(scratch), be_alone=be_alone)
        result = trial.measure(case, batch)
        result.save(folder, machine | {"gpu": torch.cuda.get_device_name()})
    return not list(result.faults())


def run_cases(cases: Sequence[str], folder: Path, jobs: int) -> bool:
    """Each case at each batch size has a new process."""
    with ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool:
        runs = [pool.submit(run_case, x, n, folder) for x in cases for n in results.TARGETS]
        passed = [run.result() for run in runs]
    return all(passed)
