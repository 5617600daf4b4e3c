"""A stand-in for `ncu`: runs a Python program on the stand-in driver, and reports its launches.

The layout is that of Nsight Compute 2026.1's raw page. Of a launch with n programs, each count is
1000 n, and each rate is 10 + n.
"""

import argparse
import contextlib
import csv
import os
import sys

from tests.cuda import driver


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag, value in {"page": "raw", "print-units": "base", "graph-profiling": "node"}.items():
        parser.add_argument(f"--{flag}", choices=[value], required=True)
    for flag in ("config-file", "clock-control", "metrics"):
        parser.add_argument(f"--{flag}", required=True)
    parser.add_argument("--csv", action="store_true", required=True)
    parser.add_argument("program", nargs=argparse.REMAINDER)
    arguments, launches, interpreting = parser.parse_args(), [], driver.interpreting
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"

    @contextlib.contextmanager
    def observed(check_access):
        def launch(source, programs, values):
            launches.append((source["name"], programs))
            plain(source, programs, values)

        with interpreting(check_access) as plain:
            yield launch

    driver.interpreting = observed
    print("==PROF== Connected to process 1 (python)")
    exec(arguments.program[-1], {})
    assert not driver.machine.violations
    print("==PROF== Disconnected from process 1")

    names = sorted(arguments.metrics.split(","))
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(["ID", "Kernel Name", "Grid Size", *names])
    writer.writerow(["", "", "", *["unit"] * len(names)])
    for k, (kernel, n) in enumerate(launches):
        values = {x: f"{1000 * n:,}" if x.endswith(".sum") else f"{10 + n:.2f}" for x in names}
        values["l1tex__t_sector_hit_rate.pct"] = "n/a"
        writer.writerow([k, kernel, f"({n}, 1, 1)", *map(values.get, names)])


if __name__ == "__main__":
    main()
