"""python -m benchmarks.gpu [PART ...]: runs the parts, and reports all that is in the results."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.gpu import results
from benchmarks.gpu.parts import run_cases, run_tests
from benchmarks.suite import SUITE

PARTS = ("tests", *SUITE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)}, or report; by default all"
    )
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), help="a folder")
    parser.add_argument("--jobs", type=int, default=4, help="how many compile at a time")
    arguments = parser.parse_args()
    parts = [x for x in arguments.parts or PARTS if x != "report"]
    if unknown := sorted({*parts} - {*PARTS}):
        parser.error(f"unknown part {', '.join(unknown)}")
    # Workers start in other folders, and nothing here may ask the network.
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    # Inductor would otherwise start a worker for each core, in each job.
    threads = max((os.cpu_count() or 1) // arguments.jobs, 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    arguments.results.mkdir(parents=True, exist_ok=True)
    if parts:
        from graphkiln import TargetError
        from graphkiln.backends.cuda.build import gpus_named

        try:
            print(*gpus_named(["cuda"]), flush=True)
        except TargetError as error:
            parser.exit(1, f"error: {error}\n")
    passed = [
        "tests" not in parts or run_tests(arguments.jobs),
        run_cases([x for x in parts if x != "tests"], arguments.results, arguments.jobs),
    ]
    print(*results.report(results.load(arguments.results), SUITE), sep="\n")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
