"""python -m benchmarks.gpu [PART ...]: runs the parts, and reports all that is in the results."""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import results
from benchmarks.suite import CASES, SUITE

ROOT = Path(__file__).parents[2]
TESTS = ("tests/backends/cuda", "tests/runtime/cuda", "tests/test_gpu_adapters.py")
PARTS = ("tests", *SUITE)


def run_tests() -> bool:
    """The tests that otherwise run on the stand-in for the driver, on the GPU itself."""
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses", "4", *TESTS]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"TEST_GPU": "1"}).returncode == 0


def run_case(case: str, folder: Path) -> bool:
    import torch

    from benchmarks.gpu import cases
    from benchmarks.gpu.measure import Trial

    machine = {x: importlib.metadata.version(x) for x in ("torch", "triton", "cuda-bindings")}
    machine["gpu"], faults = torch.cuda.get_device_name(), []
    for batch in results.TARGETS:
        feeds = CASES[case].feeds(batch)
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(cases.module_of(case, feeds), feeds, cases.export, Path(scratch))
            result = trial.measure(case, batch)
        result.save(folder, machine)
        faults += result.faults()
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)}, or report; by default all"
    )
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), help="a folder")
    arguments = parser.parse_args()
    parts = [x for x in arguments.parts or PARTS if x != "report"]
    if unknown := sorted({*parts} - {*PARTS}):
        parser.error(f"unknown part {', '.join(unknown)}")
    # Workers start in other folders, and nothing here may ask the network.
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    arguments.results.mkdir(parents=True, exist_ok=True)
    if parts:
        from graphkiln import TargetError
        from graphkiln.backends.cuda.build import gpus_named

        try:
            print(*gpus_named(["cuda"]), flush=True)
        except TargetError as error:
            parser.exit(1, f"error: {error}\n")
    passed = [run_tests() if x == "tests" else run_case(x, arguments.results) for x in parts]
    print(*results.report(results.load(arguments.results), SUITE), sep="\n")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
